"""Passing a bad action inwards, so that no hook makes it look good.

It becomes one that is bad for the wrapped batch too. So that batch replaces it and sets the fault,
and every wrapper in between sees the row as faulted.
"""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, Space

from jaxenvs.core import guards, spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.spaces import leaves_of
from jaxenvs.core.trees import PyTree
from jaxenvs.wrappers.arguments import is_continuous


def spoil(wrapper: Any, actions: PyTree, is_bad: jax.Array) -> PyTree:
    """Make the rows `is_bad` of the wrapped batch's actions invalid for it."""
    inner_space = guards.space_of(wrapper.envs)
    if not _can_be_invalid(guards.space_of(wrapper)):
        return actions
    if not _can_be_invalid(inner_space):
        raise UsageError(
            f"{wrapper!r} cannot report a bad action, since any array of integers is valid for "
            f"the Box inside it. Give the env a MultiDiscrete action space, or override step."
        )

    def spoil_leaf(_: str, leaf: Space[Any], value: jax.Array) -> jax.Array:
        if is_continuous(leaf):
            return trees.where(is_bad, jnp.full_like(value, jnp.nan), value)
        if isinstance(leaf, Box):
            return value
        value = value.astype(int)
        return trees.where(is_bad, jnp.full_like(value, jnp.iinfo(value.dtype).min), value)

    actions = guards.conform(wrapper.envs, actions, len(is_bad))
    return spaces.map_space(spoil_leaf, inner_space, actions)


def _can_be_invalid(space: Space[Any]) -> bool:
    return any(is_continuous(leaf) or not isinstance(leaf, Box) for leaf in leaves_of(space))
