"""A batch of several tasks, on any backends. Each part steps its own envs and no others."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from jaxenvs.core import info_padding, spaces, trees
from jaxenvs.core.backend import Backend, Command, HostBackend, Outcome, SpilledInfo, View
from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import PyTree
from jaxenvs.vector import joined_spaces


def mix(parts: Sequence[Backend]) -> Backend:
    """One backend that holds the parts' envs, in order."""
    if len(parts) == 1:
        return parts[0]
    task_ids = np.repeat(np.arange(len(parts), dtype=np.int32), [part.num_envs for part in parts])
    is_host = all(isinstance(part, HostBackend) for part in parts)
    return (MixedHostBackend if is_host else MixedBackend)(parts, task_ids)


class MixedBackend(Backend):
    """Its state is a tuple of the parts' states."""

    def __init__(self, parts: Sequence[Any], task_ids: np.ndarray) -> None:
        super().__init__(len(task_ids))
        self.parts, self.task_ids = parts, task_ids
        self.name = "+".join(dict.fromkeys(part.name for part in parts))
        self.tasks = tuple(part.tasks[0] for part in parts)
        self.constants = tuple(part.constants for part in parts)
        self.has_lives = any(part.has_lives for part in parts)
        joined_spaces.check_joinable(self.tasks)
        self._observation_space = joined_spaces.padded_observation_space(self.tasks)
        self._obs_layout = spaces.layout(self._observation_space)
        self._pads = any(
            spaces.layout(task.observation_space) != self._obs_layout for task in self.tasks
        )
        self.info_template = self._unite_infos()
        for task, part in enumerate(parts):
            part.rows = np.flatnonzero(task_ids == task)
        # Rows come grouped by part, and only `take` can ask for another order.
        self._order = np.argsort(np.concatenate([part.rows for part in parts]))

    def _unite_infos(self) -> Any:
        for index, part in enumerate(self.parts):
            for other in self.parts[:index]:
                try:
                    info_padding.unite([other.info_template, part.info_template])
                except UsageError as error:
                    names = f"{other.tasks[0].name} and {part.tasks[0].name}"
                    raise UsageError(f"{names} cannot share a batch: {error}") from None
        return info_padding.unite([part.info_template for part in self.parts])

    @property
    def observation_space(self) -> Space[Any]:
        return self._observation_space

    def _share(self, part: Backend, tree: PyTree) -> PyTree:
        """One part's rows of `tree`. A slice is far cheaper than a gather."""
        rows = part.rows
        is_run = len(rows) > 0 and rows[-1] - rows[0] + 1 == len(rows)
        return trees.rows(tree, slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows)

    def _share_command(self, part: Backend, command: Command) -> Command:
        command = self._share(part, command)
        layout = spaces.layout(part.tasks[0].action_space)
        action = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), command.action, layout)
        return command.replace(action=action)

    def _join(self, results: Sequence[PyTree]) -> PyTree:
        joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *results)
        is_grouped = (self._order == np.arange(self.num_envs)).all()
        return joined if is_grouped else trees.rows(joined, self._order)

    def _pad_obs(self, obs: PyTree) -> PyTree:
        return jax.tree.map(lambda x, like: trees.pad_to(x, like.shape), obs, self._obs_layout)

    def _join_views(self, views: Sequence[View]) -> View:
        needs_mask = self._pads or any(view.obs_mask is not None for view in views)

        def pad(view: View) -> View:
            mask = view.obs_mask
            if mask is None:
                mask = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), view.obs)
            info = info_padding.pad(view.reset_info, self.info_template)
            restarted = view.restarted
            if restarted is None and any(other.restarted is not None for other in views):
                restarted = jnp.zeros(info.shape, bool)
            mask = self._pad_obs(mask) if needs_mask else None
            return View(self._pad_obs(view.obs), info, mask, restarted)

        return self._join([pad(view) for view in views])

    def _join_outcomes(self, outcomes: Sequence[Outcome]) -> Outcome:
        def pad(outcome: Outcome) -> Outcome:
            no = jnp.zeros_like(outcome.terminated)
            defaults = {"score": outcome.reward, "life_lost": no}
            filled = {
                name: default
                for name, default in defaults.items()
                if getattr(outcome, name) is None
                and any(getattr(other, name) is not None for other in outcomes)
            }
            info = info_padding.pad(outcome.info, self.info_template)
            return outcome.replace(
                view=None, next_obs=self._pad_obs(outcome.next_obs), info=info, **filled
            )

        view = self._join_views([outcome.view for outcome in outcomes])
        return self._join([pad(outcome) for outcome in outcomes]).replace(view=view)

    def _call(self, method: str, states: Sequence[PyTree], mask: jax.Array) -> Any:
        """Call each part with its state and its rows of `mask`: the new states, and the results."""
        results = [
            getattr(part, method)(state, self._share(part, mask))
            for part, state in zip(self.parts, states, strict=True)
        ]
        return tuple(zip(*results, strict=True))

    def reset(self, seeds: jax.Array, constants: PyTree) -> tuple[PyTree, View]:
        results = [
            part.reset(self._share(part, seeds), own)
            for part, own in zip(self.parts, constants, strict=True)
        ]
        states, views = zip(*results, strict=True)
        return states, self._join_views(views)

    def reset_where(self, state: PyTree, mask: jax.Array) -> tuple[PyTree, View]:
        states, views = self._call("reset_where", state, mask)
        return states, self._join_views(views)

    def step(self, state: PyTree, command: Command) -> tuple[PyTree, Outcome]:
        results = [
            part.step(own, self._share_command(part, command))
            for part, own in zip(self.parts, state, strict=True)
        ]
        states, outcomes = zip(*results, strict=True)
        return states, self._join_outcomes(outcomes)

    def take(self, state: PyTree, indices: np.ndarray) -> tuple[Self, PyTree]:
        task_ids = self.task_ids[indices]
        results = [
            part.take(own, np.searchsorted(part.rows, indices[task_ids == task]))
            for task, (part, own) in enumerate(zip(self.parts, state, strict=True))
        ]
        parts, states = zip(*results, strict=True)
        return type(self)(parts, task_ids), states

    def render(self, state: PyTree, index: int) -> np.ndarray:
        task = self.task_ids[index]
        part = self.parts[task]
        return part.render(state[task], int(np.searchsorted(part.rows, index)))

    def bind(self, state: PyTree) -> PyTree:
        return tuple(part.bind(own) for part, own in zip(self.parts, state, strict=True))

    def latest_run(self) -> tuple[int, list[SpilledInfo]]:
        numbers, logs = zip(*(part.latest_run() for part in self.parts), strict=True)
        return sum(numbers), [spilled for log in logs for spilled in log]

    def spilled_infos(self) -> list[SpilledInfo]:
        return [spilled for part in self.parts for spilled in part.spilled_infos()]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes them all, even if one raises.
            for part in self.parts:
                stack.callback(part.close)


class MixedHostBackend(MixedBackend, HostBackend):
    """Host parts only. All are started before any is waited for, so that they share the cores."""

    def step(self, state: PyTree, command: Command) -> tuple[PyTree, Outcome]:
        return self.recv(self.send(state, command), jnp.ones(self.num_envs, bool))

    def send(self, state: PyTree, command: Command) -> PyTree:
        return tuple(
            part.send(own, self._share_command(part, command))
            for part, own in zip(self.parts, state, strict=True)
        )

    def recv(self, state: PyTree, mask: jax.Array) -> tuple[PyTree, Outcome]:
        states, outcomes = self._call("recv", state, mask & _true_after(state))
        return states, self._join_outcomes(outcomes)

    def refuse(self, state: PyTree, condition: jax.Array, message: str) -> PyTree:
        return tuple(
            part.refuse(own, condition, message)
            for part, own in zip(self.parts, state, strict=True)
        )


def _true_after(tree: PyTree) -> jax.Array:
    """True, but known to XLA only once all of `tree` is computed.

    `optimization_barrier` would not do: on CPU it is gone before the calls are put in order.
    """
    total = sum((leaf.astype(jnp.uint32).sum() for leaf in jax.tree.leaves(tree)), jnp.uint32(0))
    return (total | 1) != 0
