"""Speed trick: choose between boards as flat rows.

On CPU, XLA does not vectorise a choice over several short axes, and would undo a plain reshape.
"""

import math

import jax
import jax.numpy as jnp

from jaxenvs.numerics import fusion
from jaxenvs.numerics.threads import is_for_threads

_SHORT = 8


def is_board(leaf: jax.Array) -> bool:
    """Whether each row is bytes over three or more axes, the last of them short."""
    has_shape = leaf.ndim > 3 and leaf.shape[-1] < _SHORT and leaf.dtype.itemsize == 1
    return has_shape and jax.default_backend() == "cpu" and not is_for_threads()


def where(mask: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
    """Whole rows of one or the other."""
    flat = (x.reshape(len(x), math.prod(x.shape[1:])) for x in (if_true, if_false))
    arguments = mask[:, None], *flat
    return fusion.together(lambda: jnp.where(*arguments)).reshape(if_true.shape)
