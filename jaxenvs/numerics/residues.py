"""Sums that stay accurate in float32, with no array added to a saved state.

Kahan's summation carries what rounding dropped from a total into the next term. The top 23 bits of
that residue are enough, so it shares an int32 word with 8 bits of flags and one more.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLAG_BITS = np.int32(0xFF)
SPARE_BIT = np.int32(0x100)
RESIDUE_BITS = ~(FLAG_BITS | SPARE_BIT)
_HALF = np.int32(0x100)


def add(total: jax.Array, word: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`total + term`, and the word with its next residue and no flags."""
    term += lax.bitcast_convert_type(word & RESIDUE_BITS, jnp.float32)
    new_total = total + term
    residue = lax.stop_gradient(jnp.where(jnp.isfinite(new_total), term - (new_total - total), 0))
    return new_total, (lax.bitcast_convert_type(residue, jnp.int32) + _HALF) & RESIDUE_BITS
