"""Choosing among the true entries of each row of a mask `[*rows, options]`.

Speed trick: a narrow mask is read as a word for each row. XLA would give each reduction over a
short axis a slow kernel of its own.
"""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.numerics import bit_rows
from jaxenvs.numerics.multiply import top_word


def count(mask: Any) -> Any:
    """The true entries of each row."""
    if bit_rows.fits(mask):
        return jax.lax.population_count(bit_rows.pack(mask)).astype(np.int32)
    return mask.sum(-1, dtype=np.int32)


def rules_out(mask: Any, pick: Any) -> Any:
    """Whether `mask[row, pick[row]]` is false, and another entry of that row true."""
    if bit_rows.fits(mask):
        word = bit_rows.pack(mask)
        return ((word >> pick.astype(np.uint32)) & 1 == 0) & (word != 0)
    options = np.arange(mask.shape[-1], dtype=np.int32)[(None,) * pick.ndim]
    return ~(mask & (pick[..., None] == options)).any(-1) & mask.any(-1)


def first(mask: jax.Array) -> jax.Array:
    """The position of the first true entry, or 0 if there is none."""
    if not bit_rows.fits(mask):
        return mask.argmax(-1).astype(np.int32)
    word = bit_rows.pack(mask)
    return (jax.lax.population_count(~word & (word - 1)) & 31).astype(np.int32)


def nth(mask: jax.Array, rank: jax.Array) -> jax.Array:
    """The position of the true entry with `rank` others before it, or 0 if there is none."""
    if bit_rows.fits(mask):
        word = bit_rows.pack(mask)
        so_far = itertools.accumulate((word >> place) & 1 for place in range(mask.shape[-1]))
        passed = functools.reduce(
            operator.add, ((n.astype(np.int32) <= rank).astype(np.int32) for n in so_far)
        )
    else:
        passed = (jnp.cumsum(mask, -1, np.int32) <= rank[..., None]).sum(-1, dtype=np.int32)
    return jnp.where(passed < mask.shape[-1], passed, 0)


def draw(mask: jax.Array, bits: jax.Array) -> jax.Array:
    """The position of a uniformly drawn true entry, from a random word for each row."""
    rank = top_word(bits, count(mask).astype(np.uint32)).astype(np.int32)
    return bit_rows.stored_word(nth(mask, rank))
