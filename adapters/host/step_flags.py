"""Speed trick: steps are ordered and reported by flags in shared memory, with no message.

The parent marks some rows busy, gives them a ticket and wakes all workers with one write. A worker
clears each row's mark once its results are written. Whoever clears the last that the parent awaits
wakes it. So a step costs the parent the same system calls, however many workers there are.
"""

import threading
import time
from types import EllipsisType
from typing import Any

import numpy as np

# A row's status. With the last two its step is over, and a report of its events is on the socket.
DONE, BUSY, REPORTED, FAILED = 0, 1, 2, 4
_LATEST, _MAY_STAY_BUSY, _MAY_SPIN = range(3)
# A ticket's low bits. `_BY_ROW`: each row is wanted as soon as it is done, and not all at once.
_AUTORESET, _BY_ROW = 1, 2

Cells = dict[str, np.ndarray]

_lock = threading.Lock()


def _fence() -> None:
    """Keep earlier reads and writes ahead of later ones. Python has no other atomic instruction."""
    with _lock:
        pass
    with _lock:
        pass


def layout(num_envs: int) -> dict[str, tuple[tuple[int], type]]:
    """The shape and dtype of each of the flags' arrays. All start as zeros."""
    by_row = {"status": np.uint8, "awaited": np.uint8, "tickets": np.int64, "ends": np.float64}
    return {name: ((num_envs,), dtype) for name, dtype in by_row.items()} | {
        "header": ((3,), np.int64)
    }


class StepFlags:
    """One process's view of a pool's flags.

    Attributes:
        status: of each row.
        awaited: 1 for each row that the parent is waiting for.
        ends: when each row's latest step ended, by `time.monotonic`.
    """

    def __init__(self, cells: Cells) -> None:
        self.status, self.awaited, self.ends = cells["status"], cells["awaited"], cells["ends"]
        self._ticket_array, self._nobody = cells["tickets"], bytes(len(self.status))
        self._ends: Any
        # A memoryview reads and writes one number several times faster than an array.
        self._status, self._ends, self._awaited, self._tickets, self._header = (
            cells[name].data for name in ("status", "ends", "awaited", "tickets", "header")
        )
        self._cells, self._seen = cells, self._header[_LATEST]

    def copy(self) -> "StepFlags":
        """The same flags, in memory of their own."""
        return StepFlags({name: array.copy() for name, array in self._cells.items()})

    def order(
        self, rows: np.ndarray | EllipsisType, autoreset: bool, by_row: bool, may_spin: bool
    ) -> None:
        """For the parent: ask for a step of the rows in this mask."""
        ticket = (self._header[_LATEST] | 3) + 1 + _AUTORESET * autoreset + _BY_ROW * by_row
        self._ticket_array[rows], self.status[rows] = ticket, BUSY
        self._header[_MAY_SPIN] = may_spin
        _fence()
        self._header[_LATEST] = ticket

    def expect(self, mask: bytes, may_stay_busy: int = 0) -> None:
        """For the parent: ask to be woken once at most `may_stay_busy` of these rows are busy."""
        self._header[_MAY_STAY_BUSY] = may_stay_busy
        self._awaited[:] = mask
        _fence()

    def expect_nothing(self) -> None:
        """For the parent: rings that nobody waits for would fill the sockets."""
        self._awaited[:] = self._nobody

    def statuses(self) -> int:
        """Every row's status, as the bytes of one number, which masks faster than an array."""
        statuses = int.from_bytes(self._status)
        _fence()
        return statuses

    @property
    def may_spin(self) -> bool:
        """Whether each worker has a core to itself."""
        return bool(self._header[_MAY_SPIN])

    def new_orders(self, rows: list[int]) -> list[tuple[list[int], bool, bool]]:
        """For a worker: its rows in each order since it last asked, and that order's flags."""
        seen, latest = self._seen, self._header[_LATEST]
        if seen == latest:
            return []
        _fence()
        self._seen, tickets = latest, self._tickets
        orders: dict[int, list[int]] = {}
        for row in rows:
            if seen < (ticket := tickets[row]) <= latest:
                orders.setdefault(ticket, []).append(row)
        return [(orders[one], one & _AUTORESET > 0, one & _BY_ROW > 0) for one in sorted(orders)]

    def finish(self, rows: list[int], status: int, then: int | None = None) -> bool:
        """For a worker that goes on to the row `then`: say whether it must wake the parent."""
        now = time.monotonic()
        for row in rows:
            self._ends[row] = now
        _fence()
        for row in rows:
            self._status[row] = status
        _fence()
        may_stay_busy = self._header[_MAY_STAY_BUSY]
        if then is not None and not may_stay_busy and self._awaited[then]:
            return False
        awaited = int.from_bytes(self._awaited)
        return (
            bool(awaited) and (int.from_bytes(self._status) & awaited).bit_count() <= may_stay_busy
        )
