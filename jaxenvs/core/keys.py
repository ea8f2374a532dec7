"""Random keys: accepting both kinds, deriving each env's seed, and replacing an env's keys."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import Tree, describe, flatten
from jaxenvs.numerics.threefry import is_key


def as_key(key: Any) -> PRNGKeyArray:
    """One typed key, from a typed or a legacy one."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.shape in ((2,), (4,)):
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape != ():
        raise UsageError(
            f"Expected one random key, such as jax.random.key(0), not {describe(key)}. "
            "A batch derives its envs' keys from one; for several runs at once, use jax.vmap."
        )
    return key


def rekey(state: Tree, key: PRNGKeyArray) -> Tree:
    """Replace the keys in one env's state, so that a planner cannot see the real future.

    Args:
        state: a native env's state, with no batch axis.
        key: the new keys are derived from it.

    Raises:
        UsageError: if the state holds no typed key.

    Examples:
        >>> state = {"position": 3, "key": jax.random.key(0)}
        >>> imagined = rekey(state, jax.random.key(1))
        >>> imagined["position"], bool(imagined["key"] == state["key"])
        (3, False)
    """
    key = as_key(key)
    leaves, structure = flatten(state)
    if not any(map(is_key, leaves)):
        raise UsageError(
            "This state holds no typed key, so rekey would change nothing. A deterministic env "
            "needs no rekey; a stochastic one must keep a jax.random.key in its state."
        )

    def redraw(position: int, old: jax.Array) -> jax.Array:
        shape = jax.random.key_data(old).shape
        data = jax.random.bits(jax.random.fold_in(key, position), shape, jnp.uint32)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))

    return structure.unflatten(
        [redraw(position, leaf) if is_key(leaf) else leaf for position, leaf in enumerate(leaves)]
    )
