"""`CallbackBackend`: any `HostEnvs` as a backend, with one callback for each call."""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import Backend, Command, Outcome, Spill, Task, View
from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import spill_ids_of
from jaxenvs.numerics import threefry

from .bridge import Bridge, HostFunction
from .packing import Packing
from .protocol import HostEnvs
from .session import STAMP, Session

_RESUMED = np.uint32(1)  # Parts the seeds of a resumed run from those of a native env's episodes.


class _Vetted(NamedTuple):
    """A stamp, and what the callback must check first. A branch in XLA would wait for a GPU."""

    stamp: jax.Array
    culprit: jax.Array  # One more than an index, or 0 if the call may go ahead.
    why: Callable[[int], str]


class CallbackBackend(Backend):
    """Runs host envs from compiled code, and closes them on `close`, on collection or at exit.

    The state is a stamp that each callback checks and renews. That orders the calls, and shows
    when a state is stale. Return one from the function given to `jaxenvs.register_backend`.

    Args:
        task: what the envs are.
        envs: now owned by the backend, even if making it fails.
    """

    def __init__(self, task: Task, envs: HostEnvs) -> None:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(envs.close)
            self.tasks, self.info_template = (task,), envs.results.info_template
            if spaces.layout(task.observation_space) != trees.without_axes(envs.results.obs, 1):
                raise UsageError(f"The HostResults of {task.name} need its observation_space.")
            self.capabilities = Capabilities(
                can_overlap=True,
                can_spill=spill_ids_of(self.info_template) is not None,
                has_lives=envs.results.life_lost is not None,
            )
            self._bridge = Bridge()
            self._adopt(envs)
            on_failure.pop_all()

    def _adopt(self, envs: HostEnvs) -> None:
        count, task = envs.results.num_envs, self.tasks[0]
        action, flag = (
            spaces.layout(task.action_space, "action_space"),
            jax.ShapeDtypeStruct((), bool),
        )
        self._commands = Packing(trees.with_axes((action, flag, flag), count))
        self._results = envs.results.packing
        self._session = Session(envs, task.name, self._commands)
        super().__init__(count)
        self._finalizer = weakref.finalize(self, self._session.close)

    @property
    def rows(self) -> np.ndarray:
        return self._session.envs.rows  # The envs hold it, for their messages.

    @rows.setter
    def rows(self, rows: np.ndarray) -> None:
        self._session.envs.rows = rows

    def reset(self, seeds: jax.Array, constants: PyTree) -> tuple[jax.Array, View]:
        inputs, like = [_as_block(seeds)], [STAMP, *self._results.blocks]
        stamp, *blocks = self._bridge.call(self._session.reset, inputs, like)
        return stamp, _view(self._results.unpack(blocks))

    def reset_where(self, state: jax.Array | _Vetted, mask: jax.Array) -> tuple[jax.Array, View]:
        stamp, *blocks = self._call(self._session.reset_where, state, _blocks_of(mask))
        return stamp, _view(self._results.unpack(blocks))

    def step(self, state: jax.Array | _Vetted, command: Command) -> tuple[jax.Array, Outcome]:
        step = functools.partial(self._session.step, command.autoreset)
        stamp, *blocks = self._call(step, state, self._pack(command))
        return stamp, _outcome(self._results.unpack(blocks))

    def send(self, state: jax.Array | _Vetted, command: Command) -> jax.Array:
        send = functools.partial(self._session.send, command.autoreset)
        return self._call(send, state, self._pack(command), has_results=False)[0]

    def recv(self, state: jax.Array | _Vetted, mask: jax.Array) -> tuple[jax.Array, Outcome]:
        stamp, *blocks = self._call(self._session.recv, state, _blocks_of(mask))
        return stamp, _outcome(self._results.unpack(blocks))

    def refuse(self, state: jax.Array, culprits: jax.Array, why: Callable[[int], str]) -> _Vetted:
        numbers = jnp.arange(1, len(culprits) + 1, dtype=jnp.uint32)
        return _Vetted(state, numbers.max(where=culprits, initial=0), why)

    def save(self, state: jax.Array) -> dict[str, jax.Array]:
        like = jax.ShapeDtypeStruct((2 * self.num_envs + 1,), np.uint32)
        (words,) = self._bridge.call(self._session.save, [state], [like])
        return {"seed": words[:-1].reshape(-1, 2), "calls": state[1]}

    def load(self, saved: dict[str, jax.Array]) -> jax.Array:
        words = threefry.block(*saved["seed"].T, _RESUMED, saved["calls"])
        return self._bridge.call(self._session.load, [_as_block(jnp.stack(words, -1))], [STAMP])[0]

    def _pack(self, command: Command) -> list[jax.Array]:
        return self._commands.pack((command.action, command.active, command.at_limit))

    def _call(
        self,
        fn: HostFunction,
        state: jax.Array | _Vetted,
        blocks: list[jax.Array],
        has_results: bool = True,
    ) -> list[jax.Array]:
        """The next stamp, and the results' blocks."""
        stamp, culprit, why = state if isinstance(state, _Vetted) else (state, jnp.uint32(0), str)
        admitted = functools.partial(self._session.admit, fn, why)
        like = [STAMP, *self._results.blocks] if has_results else [STAMP]
        with jax.named_scope(self.tasks[0].name):
            return self._bridge.call(admitted, [jnp.append(stamp, culprit), *blocks], like)

    def take(self, state: jax.Array, indices: np.ndarray) -> tuple[Self, jax.Array]:
        kept, seeds = self._session.take(np.asarray(state), np.asarray(indices, np.intp))
        heir = copy.copy(self)
        heir._adopt(kept)
        return heir, jnp.asarray(heir._session.adopt(seeds))

    def render(self, state: jax.Array, index: int) -> np.ndarray:
        return self._session.render(np.asarray(state), index)

    def access(self, accesses: Mapping[int, Access]) -> dict[int, Any]:
        _finish_dispatched_calls()
        return self._session.access(accesses)

    def spills(self) -> list[Spill]:
        _finish_dispatched_calls()
        return self._session.envs._spills()

    def close(self) -> None:
        # On the way out of an error or a Ctrl-C, nobody wants to wait for a long run's results.
        try:
            if self._finalizer.alive and sys.exception() is None:
                _finish_dispatched_calls()
        finally:
            self._finalizer()


def _finish_dispatched_calls() -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # It shows when its result is read.
        jax.effects_barrier()


def _as_block(seeds: jax.Array) -> jax.Array:
    """With a word to spare, since a callback takes no empty array and there may be no env."""
    return jnp.pad(seeds.ravel(), (0, 1))


def _blocks_of(mask: jax.Array) -> list[jax.Array]:
    return [mask.astype(jnp.uint8)] if len(mask) else []


def _view(results: dict[str, Any]) -> View:
    def spread(given: jax.Array, leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(trees.expand_like(given, leaf), leaf.shape)

    mask = (
        jax.tree.map(spread, results["obs_mask"], results["obs"]) if "obs_mask" in results else None
    )
    return View(results["obs"], results["reset_info"], mask, results.get("restarted"))


def _outcome(results: dict[str, Any]) -> Outcome:
    done = results["terminated"] | results["truncated"]
    return Outcome(
        view=_view(results),
        next_obs=trees.where(done, results["final_obs"], results["obs"]),
        reward=results["reward"],
        terminated=results["terminated"],
        truncated=results["truncated"],
        info=results["info"],
        score=results.get("score"),
        life_lost=results.get("life_lost"),
    )
