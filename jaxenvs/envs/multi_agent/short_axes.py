"""Speed trick: reduce over a few agents one slice at a time, which fuses into one kernel.

On CPU, XLA hands each reduction to a library kernel of its own, which is slow on a short axis.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

_LONGEST = 8


def fold(operation: Any, values: jax.Array, axis: int = 0) -> jax.Array:
    """`operation.reduce(values, axis)`, for `jnp.add` or `jnp.minimum`."""
    if not 0 < values.shape[axis] <= _LONGEST:
        return operation.reduce(values, axis=axis)
    return functools.reduce(operation, jnp.unstack(values, axis=axis))
