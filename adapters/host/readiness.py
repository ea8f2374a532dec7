"""Which envs in flight finish first, in one pool or across those of a mixed batch."""

import contextlib
from collections.abc import Sequence

import numpy as np

from .board import BUSY
from .dispatch import BoardDispatcher, watch
from .session import Arrays, Session


def first_ready(
    parts: Sequence[tuple[Session, np.ndarray]], inputs: Arrays, outputs: Arrays
) -> None:
    """A host function: wait until enough envs have finished, and name the first.

    An env whose worker is lost counts as finished, so that the `recv` that follows deals with it.
    So does one that no worker runs, since only that `recv` can tell when it is done.

    Args:
        parts: each session, with its envs' indices in the whole batch.
        inputs: each env's place in the queue from 1, or 0 if it is idle. Then each part's stamp.
        outputs: the envs' ids.
    """
    places, count = inputs[0], len(outputs[0])
    in_flight = places > 0
    ends = np.full(len(places), np.inf)
    with contextlib.ExitStack() as stack:
        watched: list[tuple[BoardDispatcher, np.ndarray, np.ndarray]] = []
        for (session, rows), stamp in zip(parts, inputs[1:], strict=True):
            stack.enter_context(session.holding(stamp))
            ends[rows] = session.received_at
            if len(rows) and (pool := session.envs._watched()):
                watched.append((pool, in_flight[rows], rows))
        spare = int(np.count_nonzero(in_flight)) - count  # If it is negative, `recv` refuses.

        def busy(pool: BoardDispatcher, sent: np.ndarray) -> np.ndarray:
            marked = sent & (pool.board.status == BUSY)
            return marked & ~pool.lost_rows(sent) if pool.lost(sent) else marked

        def is_over() -> bool:
            return sum(int(busy(pool, sent).sum()) for pool, sent, _ in watched) <= spare

        if watched and spare >= 0:
            watch([(pool, sent, spare) for pool, sent, _ in watched], is_over)
        for pool, sent, rows in watched:
            is_busy = busy(pool, sent)  # First, since a worker writes the time before the flag.
            ends[rows] = np.where(is_busy, np.inf, np.maximum(ends[rows], pool.board.ends))
    outputs[0][:] = np.lexsort((places, ends, ~in_flight))[:count]
