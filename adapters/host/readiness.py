"""Which envs in flight finish first, in one pool or across those of a mixed batch."""

import contextlib
import weakref
from collections.abc import Sequence

import numpy as np

from .board import BUSY
from .dispatch import BoardDispatcher
from .session import Arrays, Session
from .watch import Watch


class FirstReady:
    """A host function that waits until enough envs have finished, and names the first.

    An env whose worker is lost counts as finished, so that the `recv` that follows deals with it.
    So does one that no worker runs, since only that `recv` can tell when it is done.

    Args:
        parts: each session, with its envs' indices in the whole batch.
    """

    def __init__(self, parts: Sequence[tuple[Session, np.ndarray]]) -> None:
        self._parts = parts
        self._watch: Watch | None = None

    def __call__(self, inputs: Arrays, outputs: Arrays) -> None:
        """From each env's place in the queue (0 if it is idle) and each part's stamp, to ids."""
        places, count = inputs[0], len(outputs[0])
        in_flight, ends = places > 0, np.full(len(places), np.inf)
        spare = int(np.count_nonzero(in_flight)) - count  # If it is negative, `recv` refuses.
        with contextlib.ExitStack() as stack:
            pools: list[tuple[BoardDispatcher, np.ndarray, np.ndarray]] = []
            for (session, rows), stamp in zip(self._parts, inputs[1:], strict=True):
                stack.enter_context(session.holding(stamp))
                ends[rows] = session.queued_at
                if pool := session.envs._watched():
                    pools.append((pool, in_flight[rows], rows))
                    stack.callback(pool.board.expect_nothing)
                    pool.board.expect(in_flight[rows].tobytes(), spare)
            # Compiled code keeps this object, and must not keep a closed pool's memory.
            watch = self._watch = self._watch or Watch([weakref.proxy(one[0]) for one in pools])

            def busy(pool: BoardDispatcher, sent: np.ndarray) -> np.ndarray:
                marked = sent & (pool.board.status == BUSY)
                return marked & ~pool.lost_rows(sent) if watch.has_lost else marked

            if spare >= 0:
                watch.until(lambda: sum(np.count_nonzero(busy(*one[:2])) for one in pools) <= spare)
            for pool, sent, rows in pools:
                is_busy = busy(pool, sent)  # First, since a worker writes the time before the flag.
                ends[rows] = np.where(is_busy, np.inf, np.maximum(ends[rows], pool.board.ends))
        outputs[0][:] = np.lexsort((places, ends, ~in_flight))[:count]
