"""`WorkerPool`: envs, spread over runners, and what happens when one of them fails."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import Spill
from jaxenvs.core.errors import EnvError, EnvWarning, UsageError
from jaxenvs.core.faults import name_envs
from jaxenvs.core.trees import describe

from .dispatch import BoardDispatcher
from .infos import Spills
from .protocol import HostEnvs
from .remote_attributes import RemoteAttributes
from .runners import LocalRunner, Runner, stop_all
from .shared_buffers import SharedBuffers
from .stepper import PROBE_ROW, Event
from .worker_process import WorkerLostError
from .workers import Workers

_TRIES = 3
_MOST_FAILED_EPISODES = 50


class WorkerPool(HostEnvs):
    """Envs that are already built. If the results have `restarted`, failed ones are replaced."""

    def __init__(self, workers: Workers, buffers: SharedBuffers, spills: Spills) -> None:
        super().__init__(buffers.results)
        self._workers, self._buffers, self._spilled = workers, buffers, spills
        self._action_columns = jax.tree.leaves(buffers.actions)
        self._seeds = np.zeros(self.results.num_envs, np.uint32)
        self._streaks: dict[int, tuple[int, int]] = {}  # A row's last failed episode, and run.
        self._notices = spills.notices
        self._limit_was_noted = False
        self._attributes = RemoteAttributes()
        self._dispatcher = workers.dispatcher(buffers)
        self._local = next((one for one in workers.runners if isinstance(one, LocalRunner)), None)
        self._everyone = np.ones(self.results.num_envs, bool)
        for slot, runner in enumerate(workers.runners):
            runner.attach(buffers, slot, workers.own_limit)
        for runner in workers.runners:
            self._collect_all(runner)

    def _warn(self) -> None:
        """Give the warnings that are due. A call ends with this, since a filter may raise one."""
        if self._workers.notices:
            self._workers.warn()
        while self._notices:
            warnings.warn(self._notices.pop(0), EnvWarning, stacklevel=1)

    def reset(self, seeds: np.ndarray, options: PyTree = None) -> None:
        # 31 bits, since envs hand seeds on to `np.random.seed` and to C code.
        self._seeds[:] = seeds[:, 0] >> 1
        self._dispatcher.drain()
        for runner in self._workers.runners:
            self._post_repairs(runner)
        for runner in self._workers.runners:
            self._raise_any(self._collect_all(runner))
        self._buffers.episodes[:] = -1
        self._streaks.clear()
        for runner in self._workers.runners:
            own = self._seeds[runner.rows].tolist()
            runner.post("reset", runner.rows, own, *_options_for(runner.rows, options))
        self._settle_all()
        self._warn()

    def _post_repairs(self, runner: Runner) -> None:
        """Bring a runner back, with an env for each of its rows."""
        runner.revive()
        self._workers.prepare(runner)
        runner.post("build", runner.rows, self._attributes.set_on(runner.rows))
        runner.attach(self._buffers, self._workers.runners.index(runner), self._workers.own_limit)

    def reset_where(self, mask: np.ndarray, options: PyTree = None) -> None:
        for runner in self._workers.runners:
            if rows := [row for row in runner.rows if mask[row]]:
                runner.post("reset", rows, [None] * len(rows), *_options_for(rows, options))
        self._settle_all()
        self._warn()

    def send(
        self, actions: PyTree, active: np.ndarray, at_limit: np.ndarray, autoreset: bool
    ) -> None:
        active = self._write_orders(actions, active, at_limit, active)
        self._dispatcher.post(active, autoreset, by_row=True)
        self._warn()

    def recv(self, mask: np.ndarray) -> None:
        self._finish_steps(mask)
        self._warn()

    def _step(
        self, actions: PyTree, active: np.ndarray, at_limit: np.ndarray, autoreset: bool
    ) -> None:
        active = self._write_orders(actions, active, at_limit, ...)
        if self._local is None:
            self._dispatcher.post(active, autoreset, by_row=False)
            self._finish_steps(active)
        # With no queue, since a cheap env's whole step takes microseconds.
        elif (rows := active.nonzero()[0].tolist()) and (
            events := self._local.step(rows, autoreset)
        ):
            self._replace(self._local, self._take_in(self._local, events))
        self._warn()

    def _write_orders(
        self, actions: PyTree, active: np.ndarray, at_limit: np.ndarray, idle: Any
    ) -> np.ndarray:
        """Put the orders for the `idle` rows in memory, and give the mask of those to step."""
        leaves = [actions] if type(actions) is np.ndarray else jax.tree.leaves(actions)
        for column, leaf in zip(self._action_columns, leaves, strict=True):
            column[idle] = leaf[idle]
        self._buffers.at_limit[idle] = at_limit[idle]
        # An action that comes before a restart is reported was meant for the env that failed.
        return active if self.results.restarted is None else active & ~self.results.restarted

    def _watched(self) -> BoardDispatcher | None:
        return self._dispatcher if isinstance(self._dispatcher, BoardDispatcher) else None

    def _finish_steps(self, mask: np.ndarray) -> None:
        dispatcher = self._dispatcher
        while runners := dispatcher.wait(mask):
            for runner in runners:
                self._replace(runner, self._collect(runner, dispatcher.collect))

    def _settle_all(self) -> None:
        """Collect every runner's calls, and replace the envs that they show to have failed."""
        for runner in self._workers.runners:
            self._replace(runner, self._collect_all(runner))

    def _replace(self, runner: Runner, failed: dict[int, str]) -> None:
        if not failed:
            return
        if self.results.restarted is None:
            self._raise_any(failed)
        own, dispatcher = np.isin(np.arange(self.results.num_envs), runner.rows), self._dispatcher
        while dispatcher.wait(own):
            failed |= self._collect(runner, dispatcher.collect)
        self._count_failures(failed)
        causes = dict(failed)
        for _ in range(_TRIES):
            rows = sorted(failed)
            self.results.restarted[rows] = True
            self._seeds[rows] = [_next_seed(seed) for seed in self._seeds[rows].tolist()]
            self._post_repairs(runner)
            if trouble := self._collect_all(runner):
                failed |= trouble
            else:
                runner.post("reset", rows, self._seeds[rows].tolist())
                failed = self._collect_all(runner)
            causes = failed | causes
            if not failed:
                restarted = name_envs(self.rows[sorted(causes)])
                self._notices.append(f"Restarted {restarted}, since {_summary(causes)}")
                return
        raise EnvError(f"{_TRIES} restarts in a row failed. In the last, {_summary(failed)}")

    def _count_failures(self, failed: dict[int, str]) -> None:
        """Give up on an env that never finishes an episode: a loop might wait for one for ever."""
        for row, cause in failed.items():
            episode = int(self._buffers.episodes[row])
            last, streak = self._streaks.get(row, (episode, 0))
            self._streaks[row] = episode, streak + 1 if episode <= last + 1 else 1
            if self._streaks[row][1] >= _MOST_FAILED_EPISODES:
                raise EnvError(f"{_MOST_FAILED_EPISODES} episodes in a row failed. Now {cause}")

    def _raise_any(self, failed: dict[int, str]) -> None:
        if failed:
            raise EnvError(f"{_summary(failed)}\nCall reset to go on.{self._advice()}")

    def _advice(self) -> str:
        advice = ""
        if self.results.restarted is None:
            advice += " To replace an env that fails, pass on_error='restart' to make_vec."
        if self._workers.descriptor is None:
            advice += " If the env must stay on one thread, pass workers=1."
        return advice

    def _collect_all(self, runner: Runner) -> dict[int, str]:
        failed: dict[int, str] = {}
        while runner.pending:
            failed |= self._collect(runner, lambda runner: runner.collect()[1])
        return failed

    def _collect(self, runner: Runner, collect: Callable[[Runner], list[Event]]) -> dict[int, str]:
        """Take in one call's events: the rows whose envs are lost, each with the cause."""
        try:
            events = collect(runner)
        except WorkerLostError as lost:
            return dict.fromkeys(runner.rows, self._describe_loss(runner, lost))
        return self._take_in(runner, events)

    def _take_in(self, runner: Runner, events: list[Event]) -> dict[int, str]:
        failed: dict[int, str] = {}
        for kind, row, *rest in events and self._workers.hear(events):
            if kind in ("text", "spill"):
                episode, step, name, *value = rest
                keep = self._spilled.write_text if kind == "text" else self._spilled.add
                keep(getattr(self.results, name), (row, episode, step), *value)
            elif kind == "limit":
                self._note_limit()
            else:
                rows = runner.rows if row == PROBE_ROW else [row]
                failed |= dict.fromkeys(rows, f"{self._name(rows)} failed:\n{rest[1]}")
        return failed

    def _name(self, rows: list[int]) -> str:
        return f"{name_envs(self.rows[rows])} of {self._workers.name}"

    def _describe_loss(self, runner: Runner, lost: WorkerLostError) -> str:
        rows = runner.rows if lost.row is None else [lost.row]
        others = [row for row in runner.rows if row not in rows]
        also = f" It also ran {name_envs(self.rows[others])}." if others else ""
        return f"the worker of {self._name(rows)} {lost}.{also}"

    def _note_limit(self) -> None:
        if not self._limit_was_noted:
            self._limit_was_noted = True
            self._notices.append(
                f"{self._workers.name} has a TimeLimit of its own, which ends episodes after "
                f"{self._workers.own_limit} steps, before max_episode_steps. Raise that one in the "
                "factory, or pass an id to make_vec."
            )

    def take(self, indices: np.ndarray) -> Self:
        new_rows = {old: new for new, old in enumerate(indices.tolist())}
        kept = [one for one in self._workers.runners if any(row in new_rows for row in one.rows)]
        stop_all([runner for runner in self._workers.runners if runner not in kept])
        for runner in kept:
            runner.post("renumber", {row: new_rows[row] for row in runner.rows if row in new_rows})
        for runner in kept:
            self._collect_all(runner)  # A worker that is lost here is reported at its next step.
            runner.rows = [new_rows[row] for row in runner.rows if row in new_rows]
        workers = dataclasses.replace(self._workers, runners=kept)
        heir = type(self)(
            workers, self._buffers.take(indices, len(kept)), self._spilled.take(new_rows)
        )
        heir._seeds[:], heir._attributes = self._seeds[indices], self._attributes.take(new_rows)
        self._workers = Workers(workers.name)
        self._release_buffers()
        return heir

    def render(self, index: int) -> np.ndarray:
        runner = next(runner for runner in self._workers.runners if index in runner.rows)
        frame, failures = self._call("render", runner, "render", index)
        if failures:
            raise EnvError(f"{self._name([index])} could not render:\n{failures[0][-1]}")
        frame = self._instead_of_picture(index) if frame is None else frame
        if frame is None or frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
            raise UsageError(
                f"{self._name([index])} rendered {describe(frame)}, not a uint8 RGB image. "
                "Make the env with render_mode='rgb_array'."
            )
        self._warn()
        return frame

    def _instead_of_picture(self, index: int) -> np.ndarray | None:
        return None

    def _call(self, doing: str, runner: Runner, *call: Any) -> tuple[Any, list[Event]]:
        """The result and the failures of a call that is outside any callback."""
        try:
            if call[0] == "render":  # The user may have set MUJOCO_GL since the last reset.
                self._workers.prepare(runner)
                runner.collect()
            result, events = runner.call(*call)
        except WorkerLostError as lost:
            raise EnvError(f"In {doing}, {self._describe_loss(runner, lost)}") from None
        return result, self._workers.hear(events)

    def _access(self, task: str, accesses: Mapping[int, Access]) -> dict[int, Any]:
        self._finish_steps(self._everyone)
        results: dict[int, Any] = {}
        for runner in self._workers.runners:
            own = {row: accesses[row] for row in runner.rows if row in accesses}
            call = functools.partial(self._call, "a call", runner, "access")
            results |= self._attributes.access(
                call, own, isinstance(runner, LocalRunner), self._name
            )
        self._warn()
        return results

    def _spills(self) -> list[Spill]:
        return self._spilled.read(self.rows)

    def close(self) -> None:
        self._workers.close()
        self._release_buffers()

    def _release_buffers(self) -> None:
        """A mapping goes with its last view, and compiled code may hold this pool for long."""
        self.results = self.results.take(np.zeros(0, np.intp))
        del self._buffers, self._action_columns, self._dispatcher, self._local


def _options_for(rows: list[int], options: PyTree) -> list[dict[int, PyTree]]:
    """A stepper's further argument, if there are options: each row's, with numbers as Python's."""

    def own(row: int) -> PyTree:
        return jax.tree.map(lambda x: x[row].copy() if x.ndim > 1 else x[row].item(), options)

    return [] if options is None else [{row: own(row) for row in rows}]


def _next_seed(seed: int) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1)


def _summary(failed: dict[int, str], most: int = 3) -> str:
    causes = list(dict.fromkeys(failed.values()))
    rest = [f"and {len(causes) - most} more failed."] if len(causes) > most else []
    return "\n".join(causes[:most] + rest)
