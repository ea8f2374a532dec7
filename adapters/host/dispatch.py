"""The parent's side of a step: starting it in some rows, and waiting for them."""

import abc
import os
import select
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .board import BUSY, DONE, FAILED, REPORTED, Board
from .cores import usable_cores
from .interrupts import listener
from .runners import LocalRunner, Runner
from .stepping import Event
from .worker_runner import (
    CHECK_SECONDS,
    FLIGHT_SECONDS,
    WorkerLostError,
    WorkerRunner,
    running_workers,
)


class Dispatcher(abc.ABC):
    """Has a pool's runners step. Rows are given as masks."""

    @abc.abstractmethod
    def post(self, rows: np.ndarray, autoreset: bool) -> None:
        """Start a step of these rows."""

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

    def post(self, rows: np.ndarray, autoreset: bool) -> None:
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
    """For envs in workers. `bell` is the eventfd that wakes them all, if the system has such."""

    def __init__(
        self, runners: list[WorkerRunner], board: Board, bell: int | None, timeout: float | None
    ) -> None:
        self.runners, self.board = runners, board
        self._bell, self._timeout, self._cores = bell, timeout, usable_cores()
        self._owners = np.zeros(len(board.status), np.intp)
        for index, runner in enumerate(runners):
            self._owners[runner.rows] = index
        self._next_check = 0.0

    def post(self, rows: np.ndarray, autoreset: bool) -> None:
        self.board.order(rows, autoreset, may_spin=running_workers() <= self._cores)
        wanted = set(self._owners[rows].tolist())
        # The bell would also wake those that have nothing to do.
        if self._bell is not None and 2 * len(wanted) > len(self.runners):
            os.eventfd_write(self._bell, 1)
        else:
            for index in wanted:
                self.runners[index].ring()

    def wait(self, rows: np.ndarray) -> Sequence[Runner]:
        board, awaited = self.board, int.from_bytes(rows.tobytes())

        def is_over() -> bool:
            statuses = board.statuses()
            return bool(
                not statuses & awaited * BUSY or statuses & awaited * FAILED or self.lost(rows)
            )

        watch([(self, rows, 0)], is_over)
        statuses = board.statuses()
        if not statuses & awaited * (BUSY | REPORTED | FAILED):
            return ()
        # Reports wait until all are there, so that their order does not depend on chance.
        kinds = FAILED if statuses & awaited * BUSY else REPORTED | FAILED
        return self._owners_of(rows & (board.status & kinds > 0) | self.lost_rows(rows))

    def lost(self, rows: np.ndarray) -> bool:
        """Whether the step of any of these rows will never end."""
        return any(one.is_lost for one in self.runners) and bool(self.lost_rows(rows).any())

    def lost_rows(self, rows: np.ndarray) -> np.ndarray:
        """Those of these rows whose steps will never end."""
        is_lost = np.array([runner.is_lost for runner in self.runners], bool)
        return rows & (self.board.status == BUSY) & is_lost[self._owners]

    def _owners_of(self, rows: np.ndarray) -> list[WorkerRunner]:
        return [self.runners[index] for index in sorted(set(self._owners[rows].tolist()))]

    def collect(self, runner: WorkerRunner) -> list[Event]:
        try:
            rows, events = runner.collect_report()
        except WorkerLostError:
            self.board.status[runner.rows] = DONE
            raise
        self.board.status[rows] = DONE
        return events

    def drain(self) -> None:
        # A short wait for steps in flight is cheaper than new workers. They may be hung, though.
        status, everyone = self.board.status, np.ones(len(self._owners), bool)

        def is_over() -> bool:
            return not ((status == BUSY) & ~self.lost_rows(everyone)).any()

        watch([(self, everyone, len(everyone))], is_over, FLIGHT_SECONDS)
        status[:] = DONE

    def check(self, rows: np.ndarray, limit: float | None) -> None:
        """Look for dead workers among those that owe these rows, and kill the hung."""
        self._next_check = time.monotonic() + min(CHECK_SECONDS, self._timeout or CHECK_SECONDS)
        for runner in self._owners_of(rows & (self.board.status == BUSY)):
            runner.check(self.board.ends[runner.rows].max(), limit or self._timeout)

    @property
    def seconds_to_check(self) -> float:
        """Until `check` is due. That may be past."""
        return self._next_check - time.monotonic()


def watch(
    pools: Sequence[tuple[BoardDispatcher, np.ndarray, int]],
    is_over: Callable[[], bool],
    limit: float | None = None,
) -> None:
    """The one wait for steps: sleep until `is_over`, and look after the workers meanwhile.

    Args:
        pools: each with the rows to watch, and how many may still be busy when it wakes us.
        is_over: is asked at each waking.
        limit: the seconds that one env may take, in place of the pool's timeout.
    """
    try:
        for pool, rows, spare in pools:
            pool.board.expect(rows, spare)
        while True:
            seconds = min(pool.seconds_to_check for pool, _, _ in pools)
            if seconds > 0 and is_over():
                return
            _listen([runner for pool, _, _ in pools for runner in pool.runners], max(seconds, 0))
            if seconds <= 0:  # Even if others always finish first, a hung worker is found.
                listener.check()
                for pool, rows, _ in pools:
                    pool.check(rows, limit)
                if is_over():
                    return
    finally:
        for pool, _, _ in pools:
            pool.board.expect(False)


def _listen(runners: list[WorkerRunner], seconds: float) -> None:
    live = {runner.descriptor: runner for runner in runners if not runner.is_lost}
    poller = select.poll()
    for descriptor in live:
        poller.register(descriptor, select.POLLIN)
    for descriptor, _ in poller.poll(seconds * 1000):
        live[descriptor].listen()
