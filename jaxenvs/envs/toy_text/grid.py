"""Moving on a grid."""

import jax
import jax.numpy as jnp


def move(position: jax.Array, back: jax.Array, forward: jax.Array, size: int) -> jax.Array:
    """Go one tile along an axis, or stay at its end."""
    return jnp.clip(position + forward.astype(jnp.int32) - back.astype(jnp.int32), 0, size - 1)
