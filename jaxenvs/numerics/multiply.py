"""Scaling random words to a range, with no division."""

import jax
import numpy as np

_HALF, _LOW_HALF = np.uint32(16), np.uint32(0xFFFF)


def top_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """The high 32 bits of a product of uint32s. `lax.mulhi` fails to compile over a mesh."""
    a_high, a_low, b_high, b_low = a >> _HALF, a & _LOW_HALF, b >> _HALF, b & _LOW_HALF
    first = a_high * b_low + (a_low * b_low >> _HALF)
    second = a_low * b_high + (first & _LOW_HALF)
    return a_high * b_high + (first >> _HALF) + (second >> _HALF)
