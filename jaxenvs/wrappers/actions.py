"""Wrappers that change actions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.spaces import Box, Space

from jaxenvs.core import spaces, threefry, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.guards import bounds_of, shape_of, space_of
from jaxenvs.core.spaces import leaves_of
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.arguments import is_continuous, map_leaves, real_number
from jaxenvs.wrappers.passes import Rows
from jaxenvs.wrappers.wrapper import Wrapper


class _BoxAction(Wrapper):
    """Offers each continuous action with new bounds, and maps it to each env's own."""

    def __init__(self, envs: VecEnv, low: Any, high: Any) -> None:
        super().__init__(envs)
        self._low, self._high = low, high
        leaves = leaves_of(space_of(envs))
        if not any(map(is_continuous, leaves)):
            raise UsageError(
                f"{type(self).__name__} needs continuous actions (a Box of floats), but {envs!r} "
                f"has {space_of(envs)}. Leave the wrapper out."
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

    def _act(self, memory: PyTree, actions: PyTree, env_ids: Any) -> tuple[PyTree, PyTree]:
        def convert(_: str, leaf: Space[Any], action: jax.Array) -> jax.Array:
            if not is_continuous(leaf):
                return action
            return self._convert(action, *bounds_of(self.envs, leaf, action, env_ids))

        return memory, spaces.map_space(convert, space_of(self.envs), actions)

    def _convert(self, action: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        raise NotImplementedError


class ClipAction(_BoxAction):
    """Clips continuous actions to each env's bounds. Its own action space is unbounded.

    An infinite action is not clipped: like NaN, it is a fault.
    """

    def __init__(self, envs: VecEnv) -> None:
        super().__init__(envs, -np.inf, np.inf)

    def _convert(self, action: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        return jnp.clip(action, low, high)


class RescaleAction(_BoxAction):
    """Maps continuous actions linearly from `[min_action, max_action]` to each env's bounds.

    An action outside that range lands outside the env's. To prevent it, add `ClipAction`.

    Args:
        envs: a batch whose continuous actions are bounded.
        min_action: a number, or an array that broadcasts to one env's action.
        max_action: likewise.
    """

    def __init__(self, envs: VecEnv, min_action: Any = -1.0, max_action: Any = 1.0) -> None:
        try:
            low, high = np.asarray(min_action, float), np.asarray(max_action, float)
            if not (np.isfinite(low) & np.isfinite(high) & (low < high)).all():
                raise ValueError("each minimum must be finite and below its maximum")
            super().__init__(envs, low, high)
            for leaf in filter(is_continuous, leaves_of(space_of(envs))):
                np.broadcast_to(low + high, shape_of(envs, leaf))
                if not leaf.is_bounded():
                    raise UsageError(
                        f"RescaleAction needs bounded actions, but {envs!r} has {leaf}. If "
                        "ClipAction is inside it, swap the two."
                    )
        except UsageError:
            raise
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"RescaleAction cannot use min_action={min_action!r} and max_action="
                f"{max_action!r}: {error}. Give numbers, or arrays shaped like one env's action."
            ) from None

    def _convert(self, action: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        start, end = (
            jnp.broadcast_to(bound.astype(action.dtype), action.shape)
            for bound in (self._low, self._high)
        )
        fraction = (action - start) / (end - start)
        value = low * (1 - fraction) + high * fraction
        # Rounding must not carry an action that is in range out of it.
        inside = (action >= start) & (action <= end)
        value = jnp.where(inside & (value < low), low, value)
        return jnp.where(inside & (value > high), high, value)


class _Stickiness(struct.PyTreeNode):
    seed: tuple[jax.Array, jax.Array]
    steps: jax.Array
    action: PyTree  # The last one that the env took.
    can_repeat: jax.Array


class StickyAction(Wrapper):
    """With some probability, an env takes its previous action again instead of the new one.

    The first action of an episode is never replaced. An env's draws depend only on the reset key,
    its index and the number of its own steps.
    """

    def __init__(self, envs: VecEnv, repeat_action_probability: float = 0.25) -> None:
        super().__init__(envs)
        self._probability = real_number(
            "repeat_action_probability", repeat_action_probability, 0, 1
        )

    def init_memory(self, key: jax.Array, ts: VecTimeStep) -> _Stickiness:
        action = spaces.map_space(
            lambda _, leaf: jnp.zeros(shape_of(self, leaf), spaces.dtype_of(leaf)), space_of(self)
        )
        return _Stickiness(threefry.words(key), jnp.uint32(0), action, jnp.asarray(False))

    def on_action(self, memory: _Stickiness, action: PyTree) -> tuple[_Stickiness, PyTree]:
        draw = threefry.uniform(threefry.wrap(*threefry.fold_in(*memory.seed, memory.steps)), ())
        sticks = memory.can_repeat & (draw < jnp.asarray(self._probability, draw.dtype))
        action = trees.where(sticks, memory.action, action)
        return memory.replace(steps=memory.steps + 1, action=action), action

    def _observe(
        self, rows: Rows, shared: PyTree, ts: VecTimeStep, moved: jax.Array
    ) -> tuple[PyTree, PyTree, VecTimeStep]:
        was_taken = (ts.fault & int(Fault.INVALID_ACTION)) == 0
        return rows.memory.replace(can_repeat=was_taken & ~ts.first), shared, ts
