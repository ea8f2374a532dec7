"""`CallbackBackend`: any `HostEnvs` as a backend, with one callback for each call."""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import (
    Command,
    HostSnapshots,
    Observed,
    Outcome,
    Overlap,
    ResetArguments,
    Spill,
    Task,
)
from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import spill_ids_of
from jaxenvs.numerics import threefry
from jaxenvs.vector.snapshots import FORMAT

from .callback import Bridge, HostFunction, finish_dispatched_calls
from .packing import Packing
from .protocol import HostEnvs
from .saved_episodes import EpisodeFormat, can_save
from .session import STAMP, FirstReady, Session

_RESUMED = np.uint32(1)  # Parts the seeds of a resumed run from those of a native env's episodes.


class _PendingCheck(NamedTuple):
    """A stamp, and what the callback must check first. A branch in XLA would wait for a GPU."""

    stamp: jax.Array
    bad_row: jax.Array  # One more than an index, or 0 if the call may go ahead.
    message: Callable[[int], str]


class CallbackBackend(Overlap, HostSnapshots):
    """Runs host envs from compiled code, and closes them on `close`, on collection or at exit.

    The state is a stamp that each callback checks and renews, which shows when a state is stale.
    Return one from the function given to `jaxenvs.register_backend`.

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
                is_on_host=True,
                can_overlap=True,
                can_snapshot=can_save(envs),
                can_spill=spill_ids_of(self.info_template) is not None,
                has_lives=envs.results.life_lost is not None,
            )
            if self.capabilities.can_snapshot:
                self._format = EpisodeFormat(envs)
            self._bridge, self._action_space = Bridge(), task.action_space
            self._adopt(envs)
            on_failure.pop_all()

    def _adopt(self, envs: HostEnvs) -> None:
        count, task = envs.results.num_envs, self.tasks[0]
        action = spaces.layout(self._action_space, "action_space")
        flag = jax.ShapeDtypeStruct((), bool)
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

    def reset(
        self, seeds: jax.Array, asked: ResetArguments | None = None
    ) -> tuple[PyTree, Observed]:
        reporter, (packing, options) = self._session.reporter, self._pack_options(asked)
        reset, like = functools.partial(self._session.reset, packing), [STAMP, *reporter.like()]
        inputs = [_as_block(seeds), *options]
        stamp, *blocks = self._bridge.call(reset, inputs, like, reporter.rare, is_reset=True)
        return stamp, self._decode(self._results.unpack(blocks)).observed

    def reset_where(
        self, state: PyTree, mask: jax.Array, asked: ResetArguments | None = None
    ) -> tuple[PyTree, Observed]:
        packing, options = self._pack_options(asked)
        reset = functools.partial(self._session.reset_where, packing)
        stamp, outcome = self._fetch(reset, state, [*_blocks_of(mask), *options], is_reset=True)
        return stamp, outcome.observed

    def _pack_options(self, asked: ResetArguments | None) -> tuple[Packing | None, list[jax.Array]]:
        if asked is None or asked.options is None or "options" not in self.reset_keywords:
            return None, []
        packing = Packing(trees.without_axes(asked.options, 0))
        return packing, packing.pack(asked.options)

    def step(self, state: PyTree, command: Command) -> tuple[PyTree, Outcome]:
        step = functools.partial(self._session.step, command.autoreset)
        return self._fetch(step, state, self._encode(command))

    def send(self, state: PyTree, command: Command) -> PyTree:
        send = functools.partial(self._session.send, command.autoreset)
        return self._call(send, state, self._encode(command))[0]

    def recv(self, state: PyTree, mask: jax.Array) -> tuple[PyTree, Outcome]:
        return self._fetch(self._session.recv, state, _blocks_of(mask))

    def recv_rows(self, state: PyTree, env_ids: jax.Array) -> tuple[PyTree, Outcome]:
        blocks = [env_ids.astype(jnp.uint32)]
        return self._fetch(self._session.recv_rows, state, blocks, env_ids)

    def first_ready(
        self,
        state: PyTree,
        places: jax.Array,
        count: int,
        others: Sequence[tuple[Overlap, PyTree]] = (),
    ) -> jax.Array:
        parts = [
            (one, own) for one, own in ((self, state), *others) if isinstance(one, CallbackBackend)
        ]
        if len(parts) <= len(others):
            return super().first_ready(state, places, count)
        wait = FirstReady([(one._session, one.rows) for one, _ in parts])
        inputs = [places.astype(jnp.uint32), *(one._stamp_of(own) for one, own in parts)]
        (env_ids,) = self._bridge.call(wait, inputs, [jax.ShapeDtypeStruct((count,), np.uint32)])
        return env_ids.astype(jnp.int32)

    def _stamp_of(self, state: PyTree) -> jax.Array:
        return state

    def refuse(self, state: PyTree, bad_rows: jax.Array, message: Callable[[int], str]) -> PyTree:
        numbers = jnp.arange(1, len(bad_rows) + 1, dtype=jnp.uint32)
        return _PendingCheck(state, numbers.max(where=bad_rows, initial=0), message)

    def save(self, state: PyTree) -> dict[str, jax.Array]:
        stamp = self._stamp_of(state)
        like = jax.ShapeDtypeStruct((2 * self.num_envs + 1,), np.uint32)
        (words,) = self._bridge.call(self._session.save, [stamp], [like])
        return {"seed": words[:-1].reshape(-1, 2), "calls": stamp[1]}

    def load(self, saved: dict[str, jax.Array]) -> PyTree:
        words = threefry.block(*saved["seed"].T, _RESUMED, saved["calls"])
        return self._open(jnp.stack(words, -1), jnp.uint32(0))

    def _open(self, seeds: jax.Array, calls: jax.Array) -> PyTree:
        """The state of a new run, whose first call must reset or restore every env."""
        inputs = [jnp.append(seeds.ravel(), calls)]
        return self._bridge.call(self._session.load, inputs, [STAMP], is_reset=True)[0]

    def snapshot(self, state: PyTree) -> dict[str, PyTree]:
        packing = self._format.packing(self.num_envs)
        save = functools.partial(self._format.save, packing)
        snapshot = functools.partial(self._session.snapshot, save)
        _, *blocks = self._call(snapshot, state, [], packing.blocks, only_reads=True)
        return self._format.to_snapshot(packing.unpack(blocks))

    def is_damaged(self, saved: dict[str, PyTree]) -> jax.Array:
        return self._format.is_damaged(saved["env"])

    def restore(
        self, state: PyTree, saved: dict[str, PyTree], mask: jax.Array, with_seed: bool = False
    ) -> tuple[PyTree, Observed]:
        packing = self._format.packing(self.num_envs)
        load = functools.partial(self._format.load, packing, with_seed)
        blocks = [*_blocks_of(mask), *packing.pack(self._format.from_snapshot(saved))]
        restore = functools.partial(self._session.restore, load)
        stamp, outcome = self._fetch(restore, state, blocks, is_reset=True)
        return stamp, outcome.observed

    def resume(self, saved: dict[str, jax.Array], running: dict[str, PyTree]) -> PyTree:
        state = self._open(saved["seed"], saved["calls"] - 1)  # The restore counts as a call.
        return self.restore(state, running, jnp.ones(self.num_envs, bool), with_seed=True)[0]

    def is_live(self, state: PyTree) -> bool:
        stamp = np.asarray(self._stamp_of(state))
        finish_dispatched_calls()
        return self._session.is_live(stamp)

    def settings(self, *, shared_only: bool = False) -> dict[str, str]:
        envs = self._session.envs
        if not shared_only:
            return super().settings() | envs._shared_settings() | envs._settings()
        form = envs._snapshot_in_words()  # It names the env, however the user spelt that.
        return ({FORMAT: form} if form else super().settings()) | envs._shared_settings()

    def _encode(self, command: Command) -> list[jax.Array]:
        """The blocks that carry a step's orders to the host."""
        return self._commands.pack((command.action, command.active, command.at_limit))

    def _decode(self, results: dict[str, Any]) -> Outcome:
        """What the host's results mean. After a reset, only `observed` is read."""

        def spread(given: jax.Array, leaf: jax.Array) -> jax.Array:
            return jnp.broadcast_to(trees.expand_like(given, leaf), leaf.shape)

        obs, done = results["obs"], results["terminated"] | results["truncated"]
        mask = jax.tree.map(spread, results["obs_mask"], obs) if "obs_mask" in results else None
        return Outcome(
            observed=Observed(obs, results["reset_info"], mask, results.get("restarted")),
            next_obs=trees.where(done, results["final_obs"], obs),
            reward=results["reward"],
            terminated=results["terminated"],
            truncated=results["truncated"],
            info=results["info"],
            score=results.get("score"),
            life_lost=results.get("life_lost"),
        )

    def _fetch(
        self,
        fn: HostFunction,
        state: PyTree,
        blocks: list[jax.Array],
        env_ids: Any = None,
        *,
        is_reset: bool = False,
    ) -> tuple[jax.Array, Outcome]:
        """The next stamp, and the results of all envs, or of some."""
        reporter = self._session.reporter
        like = reporter.like(None if env_ids is None else len(env_ids))
        stamp, *blocks = self._call(fn, state, blocks, like, reporter.rare, is_reset)
        return stamp, self._decode(self._results.unpack(blocks, env_ids))

    def _call(
        self,
        fn: HostFunction,
        state: jax.Array | _PendingCheck,
        blocks: list[jax.Array],
        like: Sequence[jax.ShapeDtypeStruct] = (),
        rare: Sequence[int] = (),
        is_reset: bool = False,
        only_reads: bool = False,
    ) -> list[jax.Array]:
        """The next stamp, and the results' blocks.

        No later call takes the stamp of one that `only_reads`, so it is ordered as a reset is.
        """
        stamp, bad_row, message = (
            state if isinstance(state, _PendingCheck) else (state, jnp.uint32(0), str)
        )
        checked = functools.partial(self._session.check_and_run, fn, message, is_reset)
        with jax.named_scope(self.tasks[0].name):
            inputs = [jnp.append(stamp, bad_row), *blocks]
            like, is_unchained = [STAMP, *like], is_reset or only_reads
            return self._bridge.call(checked, inputs, like, rare, is_reset=is_unchained)

    def take(self, state: PyTree, indices: np.ndarray) -> tuple[Self, PyTree]:
        stamp = np.asarray(self._stamp_of(state))
        kept, seeds = self._session.take(stamp, np.asarray(indices, np.intp))
        smaller = copy.copy(self)
        smaller._adopt(kept)
        return smaller, jnp.asarray(smaller._session.adopt(seeds))

    def render(self, state: PyTree, index: int) -> np.ndarray:
        return self._session.render(np.asarray(self._stamp_of(state)), index)

    def access(self, accesses: Mapping[int, Access]) -> dict[int, Any]:
        finish_dispatched_calls()
        return self._session.access(accesses)

    def spills(self) -> list[Spill]:
        finish_dispatched_calls()
        return self._session.envs._spills()

    def close(self) -> None:
        # On the way out of an error or a Ctrl-C, nobody wants to wait for a long run's results.
        try:
            if self._finalizer.alive and sys.exception() is None:
                finish_dispatched_calls()
        finally:
            self._finalizer()


def _as_block(seeds: jax.Array) -> jax.Array:
    """With a word to spare, since a callback takes no empty array and there may be no env."""
    return jnp.pad(seeds.ravel(), (0, 1))


def _blocks_of(mask: jax.Array) -> list[jax.Array]:
    return [mask.astype(jnp.uint8)] if len(mask) else []
