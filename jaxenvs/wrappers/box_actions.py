"""`ClipAction` and `RescaleAction`: other bounds for continuous actions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Box, Space
from jaxtyping import ArrayLike, PyTree

from jaxenvs.core import spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.spaces import leaves_of, map_leaves
from jaxenvs.core.vec_env import AS_ONE, VecEnv
from jaxenvs.vector.guards import bounds_of, shape_of, space_of
from jaxenvs.wrappers.hooks import Memory, Transformation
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


def is_continuous(leaf: Space[Any]) -> bool:
    return isinstance(leaf, Box) and leaf.dtype.kind == "f"


def _has_bounds(whole: Any, single: Any) -> bool:
    """Whether every agent's continuous actions, but for padding, have these bounds."""
    if not is_continuous(single):
        return True
    is_same = (whole.low == single.low) & (whole.high == single.high)
    return bool((is_same | (whole.low == whole.high)).all())


class ClipAction(BoxAction):
    """Clips continuous actions to each env's bounds. Its own action space is unbounded.

    An infinite action is not clipped: like NaN, it is a fault.

    Args:
        envs: a batch with a `Box` of floats among its actions.

    Examples:
        >>> import jaxenvs
        >>> ClipAction(jaxenvs.make_vec("Pendulum-v1")).single_action_space
        Box(-inf, inf, (1,), float32)
    """

    def __init__(self, envs: VecEnv) -> None:
        super().__init__(envs, -np.inf, np.inf)

    def _convert(self, action: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        return jnp.clip(action, low, high)


class RescaleAction(BoxAction):
    """Maps continuous actions linearly from `[min_action, max_action]` to each env's bounds.

    An action outside that range lands outside the env's. To prevent it, add `ClipAction`.

    Args:
        envs: a batch whose continuous actions are bounded.
        min_action: a number, or an array that broadcasts to one env's action.
        max_action: likewise.

    Examples:
        >>> import jaxenvs
        >>> RescaleAction(jaxenvs.make_vec("Pendulum-v1"), 0, 1).single_action_space
        Box(0.0, 1.0, (1,), float32)
    """

    def __init__(
        self, envs: VecEnv, min_action: npt.ArrayLike = -1.0, max_action: npt.ArrayLike = 1.0
    ) -> None:
        try:
            low, high = np.array(min_action, float), np.array(max_action, float)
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
            jnp.broadcast_to(np.asarray(bound, action.dtype), action.shape)
            for bound in (self._low, self._high)
        )
        fraction = (action - start) / (end - start)
        value = low * (1 - fraction) + high * fraction
        # Rounding must not carry an action that is in range out of it.
        inside = (action >= start) & (action <= end)
        value = jnp.where(inside & (value < low), low, value)
        return jnp.where(inside & (value > high), high, value)
