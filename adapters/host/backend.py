"""`CallbackBackend`: any `HostEnvs` as a backend, with one callback for each call."""

import contextlib
import copy
import functools
import sys
import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.core import spaces, trees
from jaxenvs.core.backend import Command, HostBackend, Outcome, SpilledInfo, Task, View
from jaxenvs.core.trees import PyTree

from .bridge import Bridge, HostFunction
from .link import STAMP, Link
from .packing import Packing
from .protocol import HostEnvs


class CallbackBackend(HostBackend):
    """Runs `envs` from compiled code, and closes them on `close`, on collection or at exit.

    The state is a stamp that each callback checks and renews. That orders the calls, and shows
    when a state is stale. Attributes that are set on a backend carry over to the one from `take`.

    Args:
        name: the backend's, such as "ale".
        task: what the envs are.
        envs: now owned by the backend, even if making it fails.
    """

    def __init__(self, name: str, task: Task, envs: HostEnvs) -> None:
        self.name, self.tasks = name, (task,)
        self.info_template = envs.board.info_template
        self.has_lives = envs.board.life_lost is not None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(envs.close)
            self._bridge = Bridge()
            self._adopt(envs)
            on_failure.pop_all()

    def _adopt(self, envs: HostEnvs) -> None:
        count, task = envs.board.num_envs, self.tasks[0]
        actions = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype),
            spaces.layout(task.action_space, "action_space"),
        )
        flags = jax.ShapeDtypeStruct((count,), np.bool_)
        self._commands, self._results = Packing((actions, flags, flags)), envs.board.packing
        self._link = Link(envs, task.name, self._commands)
        super().__init__(count)
        self._finalizer = weakref.finalize(self, self._link.close)

    @property
    def rows(self) -> np.ndarray:
        """Each env's index in the whole batch. The envs hold it, for their messages."""
        return self._link.envs.rows

    @rows.setter
    def rows(self, rows: np.ndarray) -> None:
        self._link.envs.rows = rows

    def reset(self, seeds: jax.Array, constants: PyTree) -> tuple[jax.Array, View]:
        # With no env there is no seed, and a callback takes no empty array.
        seeds = seeds.ravel() if self.num_envs else jnp.zeros(2, jnp.uint32)
        state, board = self._call(self._link.reset, seeds)
        return state, _view(board)

    def reset_where(self, state: jax.Array, mask: jax.Array) -> tuple[jax.Array, View]:
        state, board = self._call(self._link.reset_where, state, *_blocks_of(mask))
        return state, _view(board)

    def step(self, state: jax.Array, command: Command) -> tuple[jax.Array, Outcome]:
        step = functools.partial(self._link.step, command.autoreset)
        state, board = self._call(step, state, *self._pack(command))
        return state, _outcome(board)

    def send(self, state: jax.Array, command: Command) -> jax.Array:
        send = functools.partial(self._link.send, command.autoreset)
        return self._bridge.call(send, [state, *self._pack(command)], [STAMP])[0]

    def recv(self, state: jax.Array, mask: jax.Array) -> tuple[jax.Array, Outcome]:
        state, board = self._call(self._link.recv, state, *_blocks_of(mask))
        return state, _outcome(board)

    def refuse(self, state: jax.Array, condition: jax.Array, message: str) -> jax.Array:
        bridge, refuse = self._bridge, self._link.refuse(message)
        return jax.lax.cond(
            condition, lambda state: bridge.call(refuse, [state], [STAMP])[0], lambda x: x, state
        )

    def _pack(self, command: Command) -> list[jax.Array]:
        return self._commands.pack((command.action, command.active, command.at_limit))

    def _call(self, fn: HostFunction, *inputs: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        state, *blocks = self._bridge.call(fn, inputs, [STAMP, *self._results.blocks])
        return state, self._results.unpack(blocks)

    def take(self, state: jax.Array, indices: np.ndarray) -> tuple[Self, jax.Array]:
        with self._link.idle(np.asarray(state), "take") as envs:
            kept = envs.take(np.asarray(indices, np.intp))
            self._link.retire()
        heir = copy.copy(self)
        heir._adopt(kept)
        return heir, jnp.asarray(heir._link.begin())

    def render(self, state: jax.Array, index: int) -> np.ndarray:
        with self._link.idle(np.asarray(state), "render") as envs:
            return envs.render(index)

    def latest_run(self) -> tuple[int, list[SpilledInfo]]:
        _finish_dispatched_calls()
        return self._link.envs.latest_run()

    def spilled_infos(self) -> list[SpilledInfo]:
        _finish_dispatched_calls()
        return self._link.envs.spilled_infos()

    def close(self) -> None:
        # On the way out of an error or a Ctrl-C, nobody wants to wait for a long run's results.
        if self._finalizer.alive and sys.exception() is None:
            _finish_dispatched_calls()
        self._finalizer()


def _finish_dispatched_calls() -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # It shows when its result is read.
        jax.effects_barrier()


def _blocks_of(mask: jax.Array) -> list[jax.Array]:
    return [mask.astype(jnp.uint8)] if len(mask) else []


def _view(board: dict[str, Any]) -> View:
    def spread(given: jax.Array, leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(trees.expand_like(given, leaf), leaf.shape)

    mask = jax.tree.map(spread, board["obs_mask"], board["obs"]) if "obs_mask" in board else None
    return View(board["obs"], board["reset_info"], mask, board.get("restarted"))


def _outcome(board: dict[str, Any]) -> Outcome:
    done = board["terminated"] | board["truncated"]
    return Outcome(
        view=_view(board),
        next_obs=trees.where(done, board["final_obs"], board["obs"]),
        reward=board["reward"],
        terminated=board["terminated"],
        truncated=board["truncated"],
        info=board["info"],
        score=board.get("score"),
        life_lost=board.get("life_lost"),
    )
