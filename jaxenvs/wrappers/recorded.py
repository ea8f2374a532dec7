"""What a batch's wrappers would have made of steps that were recorded without them.

The rows come as a window, `[times, rows]`. Its last time holds the steps to convert, and the
earlier ones hold the steps before those. Before an episode's start, its first step repeats.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from jaxenvs.core import spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import Transition, VecTimeStep
from jaxenvs.core.vec_env import VecEnv, layers
from jaxenvs.wrappers import agent_axis, overrides
from jaxenvs.wrappers.box_actions import BoxAction, RescaleAction, is_continuous
from jaxenvs.wrappers.flatten_observation import FlattenObservation
from jaxenvs.wrappers.frame_stack import FrameStack
from jaxenvs.wrappers.hooks import Memory
from jaxenvs.wrappers.normalize import NormalizeObservation, NormalizeReward
from jaxenvs.wrappers.previous_step import PreviousStep
from jaxenvs.wrappers.transform import TransformObservation, TransformReward
from jaxenvs.wrappers.wrapper import Wrapper

_BEHAVIOUR = (*overrides.CALLS, "init_memory", "on_action", "on_timestep", "_transformation")


class Rewrapping:
    """The wrappers around a batch, for recorded steps. Any normaliser among them is frozen.

    Attributes:
        bare: the batch inside them. Of several agents, it is the view that shows one.
        history: how many earlier steps they need.
    """

    def __init__(self, envs: VecEnv) -> None:
        self.bare = envs
        self._stack: list[tuple[Any, VecEnv]] = []
        for wrapper, inner in zip(layers(envs), layers(envs)[1:], strict=False):
            if inner.agents is not None:
                break
            # A subclass counts as its base until it changes what that does.
            convert = _CONVERSIONS.get(overrides.unmatched(wrapper, _BEHAVIOUR, ()))
            if convert is None or (convert is _rescaled and inner.single_action_space is None):
                raise UsageError(
                    f"{type(wrapper).__name__} cannot be applied to steps that were recorded "
                    "without it. Convert the data yourself, or record it through the wrappers, and "
                    "pass apply_wrappers=False."
                )
            self.bare, self._stack = inner, [(convert, wrapper), *self._stack]
        self.history = sum(_history(wrapper) for _, wrapper in self._stack)

    def apply(self, window: Transition) -> Transition:
        """Traced: the last time of a window of `history + 1`."""
        for convert, wrapper in self._stack:
            window = convert(wrapper, window)
        return trees.rows(window, -1)


def _history(wrapper: VecEnv) -> int:
    return wrapper._n - 1 if isinstance(wrapper, FrameStack) else isinstance(wrapper, PreviousStep)


def _row_by_row(wrapper: Wrapper, window: Transition) -> Transition:
    rows, own = agent_axis.merge(window), wrapper._runner.transformation
    names = (field.name for field in dataclasses.fields(VecTimeStep))
    ts = VecTimeStep(**{name: getattr(rows, name, None) for name in names})  # type: ignore[arg-type]
    assert own.on_timesteps is not None
    _, ts = own.on_timesteps(own.init(ts.valid, ts) if own.init else Memory(), ts, ts.valid)
    changed = {name: getattr(ts, name) for name in ("obs", "next_obs", "obs_mask", "reward")}
    return window.replace(**agent_axis.split(changed, window.valid.shape[1]))


def _stacked(wrapper: FrameStack, window: Transition) -> Transition:
    count, now = wrapper._n, trees.rows(window, np.s_[wrapper._n - 1 :])

    def stack(frames: jax.Array) -> jax.Array:
        return jnp.stack([frames[at : at + len(now.valid)] for at in range(count)], 2)

    def extend(frames: jax.Array, newest: jax.Array) -> jax.Array:
        return jnp.concatenate([frames[:, :, 1:], newest[:, :, None]], 2)

    obs, mask = jax.tree.map(stack, (window.obs, window.obs_mask))
    return now.replace(obs=obs, obs_mask=mask, next_obs=jax.tree.map(extend, obs, now.next_obs))


def _with_previous(wrapper: PreviousStep, window: Transition) -> Transition:
    now, done = trees.rows(window, np.s_[1:]), {"action": window.action, "reward": window.reward}
    before, after = trees.rows(done, np.s_[:-1]), trees.rows(done, np.s_[1:])
    real = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), after)
    return now.replace(
        obs={"obs": now.obs, **trees.zero_unless(~now.first, before)},
        next_obs={"obs": now.next_obs, **after},
        obs_mask=None if now.obs_mask is None else {"obs": now.obs_mask, **real},
    )


def _rescaled(wrapper: Any, window: Transition) -> Transition:
    """The actions that would have become those. `ClipAction` leaves a legal one as it is."""

    def undo(_: str, leaf: Space[Any], action: jax.Array) -> jax.Array:
        if not is_continuous(leaf) or not isinstance(wrapper, RescaleAction):
            return action
        low, high, start, end = (
            jnp.broadcast_to(np.asarray(bound, action.dtype), action.shape)
            for bound in (*spaces.bounds(leaf), wrapper._low, wrapper._high)
        )
        return start + (end - start) * (action - low) / jnp.where(high > low, high - low, 1)

    space = wrapper.envs.single_action_space
    return window.replace(action=spaces.map_space(undo, space, window.action))


_CONVERSIONS: dict[type | None, Any] = {
    Wrapper: lambda wrapper, window: window,
    BoxAction: _rescaled,
    FlattenObservation: _row_by_row,
    FrameStack: _stacked,
    NormalizeObservation: _row_by_row,
    NormalizeReward: _row_by_row,
    PreviousStep: _with_previous,
    TransformObservation: _row_by_row,
    TransformReward: _row_by_row,
}
