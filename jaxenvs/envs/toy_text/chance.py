"""Speed trick: one fused Threefry block gives both a draw and the next key."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import is_traced
from jaxenvs.numerics import threefry


def _word(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Output feedback: later draws come from encrypting under the new key, so this one tells
    # nothing about them.
    left, right = threefry.block(*threefry.words(key), np.uint32(0), np.uint32(0))
    return threefry.wrap(left, right), left ^ right


def fraction(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next key, and a float32 uniform in `[0, 1)`."""
    key, word = _word(key)
    return key, (word >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def below(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The next key, and an int32 uniform in `[0, count)`, to within `count / 2**32`."""
    key, word = _word(key)
    return key, (word % np.uint32(count)).astype(jnp.int32)


def slip(key: jax.Array, success: Float[ArrayLike, ""]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The next key, a turn, and its probability: 0 with `success`, or else -1 or 1 evenly."""
    key, draw = fraction(key)
    success = jnp.asarray(success, jnp.float32)
    sideways = (1 - success) / 2
    turn = jnp.where(draw < success, 0, jnp.where(draw < success + sideways, -1, 1))
    return key, turn.astype(jnp.int32), jnp.where(draw < success, success, sideways)


def check_probability(name: str, value: object) -> None:
    """Refuse a concrete value that is no probability."""
    if not is_traced(value):
        array = np.asarray(value)
        if array.shape or array.dtype.kind not in "iuf" or not 0 <= array <= 1:
            raise UsageError(f"{name} must be a probability, from 0 to 1, not {value!r}.")
