"""The one wait for steps in workers. It looks after the workers meanwhile."""

import select
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from .interrupts import listener
from .worker_process import CHECK_SECONDS, WorkerRunner, live_workers


class Watched(Protocol):
    """A pool's workers."""

    runners: list[WorkerRunner]
    timeout: float | None

    def check(self, limit: float | None) -> None:
        """Look for dead workers among those that are awaited, and kill the hung."""


class Watch:
    """Sleeps on the sockets of some pools' workers. Keep it, since making one costs more.

    Attributes:
        has_lost: some of the workers are lost.
    """

    def __init__(self, pools: Sequence[Watched]) -> None:
        self._pools, self._next_check = pools, 0.0
        self._period = min([CHECK_SECONDS, *(pool.timeout for pool in pools if pool.timeout)])
        self._count()

    def _count(self) -> None:
        self._changes = live_workers.changes
        runners = [runner for pool in self._pools for runner in pool.runners]
        self._live = {runner.descriptor: runner for runner in runners if not runner.is_lost}
        self.has_lost, self._poller = len(self._live) < len(runners), select.poll()
        for descriptor in self._live:
            self._poller.register(descriptor, select.POLLIN)

    def until(self, is_over: Callable[[], object], limit: float | None = None) -> None:
        """Wait. `limit` is the seconds that one env may take, in place of its pool's timeout."""
        while True:
            if self._changes != live_workers.changes:
                self._count()
            # The check comes first, so that a hung worker is found even if others always finish.
            if (seconds := self._next_check - time.monotonic()) > 0 and is_over():
                return
            for descriptor, _ in self._poller.poll(1000 * seconds if seconds > 0 else 0):
                self._live[descriptor].listen()
            if seconds <= 0:
                listener.check()
                for pool in self._pools:
                    pool.check(limit)
                self._count()
                self._next_check = time.monotonic() + self._period
                if is_over():
                    return
