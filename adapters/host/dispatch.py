"""The parent's side of a step: starting it in some rows, and waiting for them."""

import abc
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .cores import usable_cores
from .runners import LocalRunner, Runner
from .step_flags import BUSY, DONE, FAILED, REPORTED, StepFlags
from .stepper import Event
from .watch import Watch
from .worker_process import FLIGHT_SECONDS, WorkerLostError, WorkerRunner, live_workers


class Dispatcher(abc.ABC):
    """Has a pool's runners step. Rows are given as masks."""

    @abc.abstractmethod
    def post(self, rows: np.ndarray, autoreset: bool, by_row: bool) -> None:
        """Start a step of these rows. Unless `by_row`, they will be waited for together."""

    @abc.abstractmethod
    def wait(self, rows: np.ndarray) -> Sequence[Runner]:
        """The runners to `collect` from before asking again. None, once these rows are done."""

    @abc.abstractmethod
    def collect(self, runner: Any) -> list[Event]:
        """The events of a runner's oldest step, or a `WorkerLostError`."""

    def drain(self) -> None:  # noqa: B027 (a local runner forgets its steps as it revives)
        """Be rid of the steps in flight. The runners must be revived next."""


class LocalDispatcher(Dispatcher):
    """For envs in this process."""

    def __init__(self, runner: LocalRunner) -> None:
        self._runner = runner

    def post(self, rows: np.ndarray, autoreset: bool, by_row: bool) -> None:
        if chosen := rows.nonzero()[0].tolist():
            self._runner.post_step(chosen, autoreset)

    def wait(self, rows: np.ndarray) -> Sequence[Runner]:
        for _, (posted, _) in self._runner.pending:
            if rows[posted[0]] or rows[posted].any():
                return (self._runner,)
        return ()

    def collect(self, runner: LocalRunner) -> list[Event]:
        return runner.collect()[1]


class BoardDispatcher(Dispatcher):
    """For envs in workers. `wake_fd` is the eventfd that wakes them all, if the system has such."""

    def __init__(
        self,
        runners: list[WorkerRunner],
        flags: StepFlags,
        wake_fd: int | None,
        timeout: float | None,
    ) -> None:
        self.runners, self.flags, self.timeout = runners, flags, timeout
        self._wake_fd, self._cores = wake_fd, usable_cores()
        self._owners = np.zeros(len(flags.status), np.intp)
        for index, runner in enumerate(runners):
            self._owners[runner.rows] = index
        self._watch = Watch([weakref.proxy(self)])  # A cycle would keep the memory mapped.

    def post(self, rows: np.ndarray, autoreset: bool, by_row: bool) -> None:
        is_everyone = 0 not in rows.tobytes()
        may_spin = len(live_workers.running) <= self._cores
        self.flags.order(... if is_everyone else rows, autoreset, by_row, may_spin)
        wanted = self.runners if is_everyone else self._owners_of(rows)
        # The wake_fd would also wake those that have nothing to do.
        if self._wake_fd is not None and 2 * len(wanted) > len(self.runners):
            os.eventfd_write(self._wake_fd, 1)
        else:
            for runner in wanted:
                runner.ring()

    def wait(self, rows: np.ndarray) -> Sequence[Runner]:
        flags, watch, mask = self.flags, self._watch, rows.tobytes()
        awaited = int.from_bytes(mask)

        def is_over() -> object:
            statuses = flags.statuses()
            if not statuses & awaited * BUSY or statuses & awaited * FAILED:
                return True
            return watch.has_lost and self.lost_rows(rows).any()

        self._wait_for(mask, is_over)
        statuses = flags.statuses()
        if not statuses & awaited * (BUSY | REPORTED | FAILED):
            return ()
        # Reports wait until all are there, so that their order does not depend on chance.
        kinds = FAILED if statuses & awaited * BUSY else REPORTED | FAILED
        return self._owners_of(rows & (flags.status & kinds > 0) | self.lost_rows(rows))

    def _wait_for(
        self,
        mask: bytes,
        is_over: Callable[[], object],
        may_stay_busy: int = 0,
        limit: float | None = None,
    ) -> None:
        self.flags.expect(mask, may_stay_busy)
        try:
            self._watch.until(is_over, limit)
        finally:
            self.flags.expect_nothing()

    def lost_rows(self, rows: np.ndarray) -> np.ndarray:
        """Those of these rows whose steps will never end."""
        is_lost = np.array([runner.is_lost for runner in self.runners], bool)
        return rows & (self.flags.status == BUSY) & is_lost[self._owners]

    def _owners_of(self, rows: np.ndarray) -> list[WorkerRunner]:
        return [self.runners[index] for index in sorted(set(self._owners[rows].tolist()))]

    def collect(self, runner: WorkerRunner) -> list[Event]:
        try:
            rows, events = runner.collect_report()
        except WorkerLostError:
            self.flags.status[runner.rows] = DONE
            raise
        status = self.flags.status
        if BUSY in status[rows]:  # The worker is still marking them, and would mark them again.
            own = np.isin(np.arange(len(status)), rows)
            self._wait_for(own.tobytes(), lambda: runner.is_lost or BUSY not in status[rows])
        status[rows] = DONE
        return events

    def drain(self) -> None:
        # A short wait for steps in flight is cheaper than new workers. They may be hung, though.
        status, everyone = self.flags.status, np.ones(len(self._owners), bool)

        def is_over() -> bool:
            return not ((status == BUSY) & ~self.lost_rows(everyone)).any()

        self._wait_for(everyone.tobytes(), is_over, len(everyone), FLIGHT_SECONDS)
        status[:] = DONE

    def check(self, limit: float | None) -> None:
        """As `Watched.check`."""
        for runner in self._owners_of(self.flags.awaited & self.flags.status > 0):
            runner.check(self.flags.ends[runner.rows].max(), limit or self.timeout)
