"""Speed trick: a short row of flags goes through one word.

On CPU, XLA fuses all that a `stack` of flags depends on into one kernel, which works it out again
for each flag and does not vectorise. A word is computed along the batch, and cheap to spread out.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.numerics.threads import is_for_threads

WIDEST = 31


def fits(mask: object) -> bool:
    """Whether the last axis of this array of flags is best read as a word."""
    return isinstance(mask, jax.Array) and 0 < mask.shape[-1] <= WIDEST


def _word(flags: Sequence[jax.Array]) -> jax.Array:
    bits = (flag.astype(np.uint32) << np.uint32(place) for place, flag in enumerate(flags))
    return stored_word(functools.reduce(operator.or_, bits))


def stored_word(word: jax.Array) -> jax.Array:
    """As `fusion.stored`, for integers."""
    return word if is_for_threads() else jax.lax.div(word, (word | 1) & 1)


def pack(mask: jax.Array) -> jax.Array:
    """A uint32 for each row, with the first flag in its lowest bit."""
    return _word([mask[..., place] for place in range(mask.shape[-1])])


def unpack(word: jax.Array, width: int) -> jax.Array:
    """Undo `pack`."""
    places = (1 << np.arange(width)).astype(np.uint32)[(None,) * word.ndim]
    return word[..., None] & places != 0


def stack(flags: Sequence[jax.Array]) -> jax.Array:
    """`jnp.stack(flags, -1)`, for at most `WIDEST` arrays of bools."""
    return jnp.stack(flags, -1) if is_for_threads() else unpack(_word(flags), len(flags))
