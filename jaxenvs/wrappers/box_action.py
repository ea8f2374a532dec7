"""What `ClipAction` and `RescaleAction` share."""

import functools
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Space
from jaxtyping import ArrayLike, PyTree

from jaxenvs.core import spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.spaces import leaves_of, map_leaves
from jaxenvs.core.vec_env import AS_ONE, VecEnv
from jaxenvs.vector.guards import bounds_of, shape_of, space_of
from jaxenvs.wrappers.arguments import is_continuous
from jaxenvs.wrappers.protocol import Memory, Transformation
from jaxenvs.wrappers.wrapper import Wrapper


class BoxAction(Wrapper):
    """Offers each continuous action with new bounds, and maps it to each env's own."""

    per_agent = True

    def __init__(self, envs: VecEnv, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(envs)
        self._low, self._high = low, high
        leaves = leaves_of(space_of(envs))
        if not any(map(is_continuous, leaves)):
            raise UsageError(
                f"{type(self).__name__} needs continuous actions (a Box of floats), but {envs!r} "
                f"has {space_of(envs)}. Leave the wrapper out."
            )
        if envs.agents is not None and not all(
            map(_has_bounds, leaves_of(envs.action_space), leaves)
        ):
            raise UsageError(
                f"{type(self).__name__} needs one set of bounds, but the agents of {envs!r} "
                f"differ in theirs. {AS_ONE}"
            )
        if envs.single_action_space is not None or all(map(is_continuous, leaves)):
            self.single_action_space = map_leaves(
                lambda leaf: self._offer(leaf, shape_of(envs, leaf)), space_of(envs)
            )

    @functools.cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        return map_leaves(lambda leaf: self._offer(leaf, leaf.shape), self.envs.action_space)

    def _offer(self, leaf: Any, shape: tuple[int, ...]) -> Space[Any]:
        if not is_continuous(leaf):
            return leaf
        low, high = (np.full(shape, bound, leaf.dtype) for bound in (self._low, self._high))
        return Box(low, high, dtype=leaf.dtype)

    def _transformation(self) -> Transformation:
        return Transformation(on_actions=self._act)

    def _act(
        self, memory: Memory, actions: PyTree, env_ids: jax.Array | None
    ) -> tuple[Memory, PyTree]:
        def convert(_: str, leaf: Space[Any], action: jax.Array) -> jax.Array:
            if not is_continuous(leaf):
                return action
            return self._convert(action, *bounds_of(self.envs, leaf, action, env_ids))

        return memory, spaces.map_space(convert, space_of(self.envs), actions)

    def _convert(self, action: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        raise NotImplementedError


def _has_bounds(whole: Any, single: Any) -> bool:
    """Whether every agent's continuous actions, but for padding, have these bounds."""
    if not is_continuous(single):
        return True
    is_same = (whole.low == single.low) & (whole.high == single.high)
    return bool((is_same | (whole.low == whole.high)).all())
