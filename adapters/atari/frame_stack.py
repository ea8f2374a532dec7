"""Speed trick: only an env's newest frame crosses from the host, and its stack is kept here."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.spaces import Box
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.backend import Command, Outcome, Task, View
from jaxenvs.core.errors import UsageError

from ..host.backend import CallbackBackend
from ..host.protocol import HostEnvs

_PAUSED, _STEPS, _STEPS_AND_RESETS = range(3)


class Stacks(struct.PyTreeNode):
    """The state: a host's stamp, each env's observation, and what its latest step was to do."""

    stamp: Any
    frames: jax.Array
    orders: jax.Array


class StackingBackend(CallbackBackend):
    """Host envs that show one frame, as envs that show their last `depth`, oldest first.

    A game's first stack is zeros, and then its first frame. A lost life does not clear it.
    """

    def __init__(self, task: Task, envs: HostEnvs, depth: int) -> None:
        super().__init__(task, envs)
        self._shape = depth, *(task.observation_space.shape or ())[1:]
        stacked = Box(0, 255, self._shape, np.uint8)
        self.tasks = (dataclasses.replace(task, observation_space=stacked),)

    def reset(self, seeds: jax.Array, constants: PyTree) -> tuple[Stacks, View]:
        stamp, view = super().reset(seeds, constants)
        frames = self._first(view.obs)
        return self._blank(stamp).replace(frames=frames), view.replace(obs=frames)

    def reset_where(self, state: Stacks, mask: jax.Array) -> tuple[Stacks, View]:
        stamp, view = super().reset_where(state.stamp, mask)
        frames = trees.where(mask, self._first(view.obs), state.frames)
        return state.replace(stamp=stamp, frames=frames), view.replace(obs=frames)

    def step(self, state: Stacks, command: Command) -> tuple[Stacks, Outcome]:
        stamp, outcome = super().step(state.stamp, command)
        outcome = _stacked(outcome, state.frames, _orders(command))
        return state.replace(stamp=stamp, frames=outcome.view.obs), outcome

    def send(self, state: Stacks, command: Command) -> Stacks:
        orders = jnp.where(command.active, _orders(command), state.orders)
        return state.replace(stamp=super().send(state.stamp, command), orders=orders)

    def recv(self, state: Stacks, mask: jax.Array) -> tuple[Stacks, Outcome]:
        stamp, outcome = super().recv(state.stamp, mask)
        outcome = _stacked(outcome, state.frames, jnp.where(mask, state.orders, _PAUSED))
        return Stacks(stamp, outcome.view.obs, jnp.where(mask, _PAUSED, state.orders)), outcome

    def recv_rows(self, state: Stacks, env_ids: jax.Array) -> tuple[Stacks, Outcome]:
        stamp, outcome = super().recv_rows(state.stamp, env_ids)
        outcome = _stacked(outcome, state.frames[env_ids], state.orders[env_ids])
        frames = state.frames.at[env_ids].set(outcome.view.obs, unique_indices=True)
        return Stacks(stamp, frames, state.orders.at[env_ids].set(_PAUSED)), outcome

    def refuse(self, state: Stacks, culprits: jax.Array, why: Callable[[int], str]) -> Stacks:
        return state.replace(stamp=super().refuse(self._stamp_of(state), culprits, why))

    def load(self, saved: dict[str, jax.Array]) -> Stacks:
        return self._blank(super().load(saved))

    def take(self, state: Stacks, indices: np.ndarray) -> tuple[Self, Stacks]:
        heir, stamp = super().take(state, indices)
        return heir, Stacks(stamp, state.frames[indices], state.orders[indices])

    def _stamp_of(self, state: Stacks) -> jax.Array:
        if not isinstance(state, Stacks):
            raise UsageError(
                f"This state is stale, or of another batch: it lacks the frames of "
                f"{self.tasks[0].name}. Call reset, or load_state_dict to resume a run."
            )
        return state.stamp

    def _blank(self, stamp: jax.Array) -> Stacks:
        frames = jnp.zeros((self.num_envs, *self._shape), np.uint8)
        return Stacks(stamp, frames, jnp.full(self.num_envs, _PAUSED, np.int8))

    def _first(self, frame: jax.Array) -> jax.Array:
        return _pushed(jnp.zeros((len(frame), *self._shape), frame.dtype), frame)


def _orders(command: Command) -> jax.Array:
    return command.active.astype(np.int8) * (_STEPS_AND_RESETS if command.autoreset else _STEPS)


def _pushed(frames: jax.Array, frame: jax.Array) -> jax.Array:
    return jnp.concatenate([frames[:, 1:], frame], axis=1)


def _stacked(outcome: Outcome, frames: jax.Array, orders: jax.Array) -> Outcome:
    is_new_game = (orders == _STEPS_AND_RESETS) & (outcome.terminated | outcome.truncated)
    if outcome.life_lost is not None:
        is_new_game &= ~outcome.life_lost
    obs = _pushed(trees.zero_unless(~is_new_game, frames), outcome.view.obs)
    view = outcome.view.replace(obs=trees.where(orders == _PAUSED, frames, obs))
    return outcome.replace(view=view, next_obs=_pushed(frames, outcome.next_obs))
