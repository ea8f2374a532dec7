"""Choosing among the true entries of each row of a mask `[*rows, options]`.

Speed trick: a narrow mask is read a column at a time, which fuses into one kernel that runs along
the rows. XLA would give each reduction over a short axis a slow kernel of its own.
"""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.numerics.multiply import top_word

_NARROW = 20


def _columns(mask: Any) -> list[Any]:
    return [mask[..., option] for option in range(mask.shape[-1])]


def count(mask: Any) -> Any:
    """The true entries of each row."""
    if mask.shape[-1] > _NARROW:
        return mask.sum(-1, dtype=np.int32)
    return sum(column.astype(np.int32) for column in _columns(mask))


def rules_out(mask: Any, pick: Any) -> Any:
    """Whether `mask[row, pick[row]]` is false, and another entry of that row true."""
    if mask.shape[-1] > _NARROW:
        options = np.arange(mask.shape[-1], dtype=np.int32)[(None,) * pick.ndim]
        return ~(mask & (pick[..., None] == options)).any(-1) & mask.any(-1)
    hits = (column & (pick == option) for option, column in enumerate(_columns(mask)))
    return ~functools.reduce(operator.or_, hits) & functools.reduce(operator.or_, _columns(mask))


def nth(mask: jax.Array, rank: jax.Array) -> jax.Array:
    """The position of the true entry with `rank` others before it, or 0 if there is none."""
    if mask.shape[-1] > _NARROW:
        passed = (jnp.cumsum(mask, -1, np.int32) <= rank[..., None]).sum(-1, dtype=np.int32)
    else:
        so_far = itertools.accumulate(column.astype(np.int32) for column in _columns(mask))
        passed = functools.reduce(operator.add, ((n <= rank).astype(np.int32) for n in so_far))
    return jnp.where(passed < mask.shape[-1], passed, 0)


def draw(mask: jax.Array, bits: jax.Array) -> jax.Array:
    """The position of a uniformly drawn true entry, from a random word for each row."""
    return nth(mask, top_word(bits, count(mask).astype(np.uint32)).astype(np.int32))
