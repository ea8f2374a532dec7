"""Dealing episodes out to the envs' rings, for offline data and for a checkpoint of another size.

The plan is made on the host, from the episodes' lengths alone. The rows then go through the ring's
own `append`, a few megabytes at a time.
"""

import bisect
import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxenvs.core.timestep import Transition
from jaxenvs.numerics import placement
from jaxenvs.replay.ring import BufferState, Ring

# In a queue, where there is no row.
NOTHING, CUT = -1, -2
_CHUNK_BYTES = 2**21


class Spans(NamedTuple):
    """Episodes, or parts of them. The rows of each have consecutive numbers."""

    end: Int[np.ndarray, " spans"]  # One past the number of its last row.
    length: Int[np.ndarray, " spans"]
    age: Int[np.ndarray, " spans"]  # How many steps ago its last row was.

    def pick(self, index: np.ndarray) -> "Spans":
        """Some of them."""
        return Spans(*(values[index] for values in self))

    def younger_than(self, age: int | np.ndarray) -> "Spans":
        """With only the rows of fewer than `age` steps ago. A span may be left empty."""
        return self._replace(length=np.clip(age - self.age, 0, self.length))


def deal(ring: Ring, stored: BufferState, episodes: Spans) -> tuple[np.ndarray, Spans]:
    """The newest rows that fit, as spans, and the env of each.

    Each episode goes to the emptiest ring. One is split only where that ring has no room for it.
    """
    extra, slots = ring.rows_to_open, ring.slots

    def costs(age: int) -> np.ndarray:
        lengths = episodes.younger_than(age).length
        return lengths + extra * (lengths > 0)

    ages = range(int((episodes.age + episodes.length).max(initial=0)) + 1)
    limit = bisect.bisect(ages, ring.capacity, key=lambda age: costs(age).sum()) - 1
    # Of the rows of that very age, only some fit.
    room, more = ring.capacity - costs(limit).sum(), costs(limit + 1) - costs(limit)
    episodes = episodes.younger_than(limit + (np.cumsum(more) <= room))
    episodes = episodes.pick(np.argsort(episodes.age, kind="stable"))

    used = np.asarray(placement.gather(ring.used(stored), ring.mesh)).tolist()
    levels, dealt = sorted(zip(used, range(ring.num_envs), strict=True)), []
    for end, length, age in zip(*(values.tolist() for values in episodes), strict=True):
        while length and levels:
            level, env = heapq.heappop(levels)
            # Stored rows are overwritten only once even the emptiest ring is full.
            ceiling = slots if level + extra < slots else used[env] + slots
            if (count := min(length, ceiling - level - extra)) > 0:
                dealt.append((env, end, count, age))
                heapq.heappush(levels, (level + count + extra, env))
                end, length, age = end - count, length - count, age + count
    envs, *spans = np.array(dealt, int).reshape(-1, 4).T
    return envs, Spans(*spans)


def queue(
    envs: np.ndarray, spans: Spans, closes: Bool[np.ndarray, " envs"]
) -> Int[np.ndarray, "steps envs"]:
    """Each env's rows, oldest first, with a cut before each span, and a last one if `closes`."""
    order = np.lexsort((-spans.age, envs))
    order = order[spans.length[order] > 0]
    envs, spans, sizes = envs[order], spans.pick(order), spans.length[order] + 1
    totals = np.bincount(envs, sizes, len(closes)).astype(int)
    ends = np.cumsum(sizes)
    rows = np.repeat((spans.end - ends).astype(np.int32), sizes)
    rows += np.arange(len(rows), dtype=np.int32)
    rows[ends - sizes] = CUT
    table = np.full((len(closes), totals.max() + 1), NOTHING, np.int32)
    table[np.arange(table.shape[1]) < totals[:, None]] = rows
    table[np.arange(len(closes)), totals] = np.where(closes & (totals > 0), CUT, NOTHING)
    return table.T


def marked(rows: Transition, numbers: jax.Array) -> Transition:
    """Traced: the rows that were read for a part of a queue. A buffer takes a fault for a cut."""
    return rows.replace(valid=numbers >= 0, fault=(numbers == CUT).astype(jnp.int32))


def write(
    ring: Ring,
    stored: BufferState,
    table: Int[np.ndarray, "steps envs"],
    append: Callable[[Any, np.ndarray], Any],
    row_bytes: int,
) -> Any:
    """Pass a queue through `append`, which donates the state."""
    steps = max(_CHUNK_BYTES // (row_bytes * ring.num_envs), 1)
    steps = min(steps, 1 << len(table).bit_length())  # Few lengths, since each is compiled.
    for start in range(0, len(table), steps):
        part = table[start : start + steps]
        part = np.pad(part, ((0, steps - len(part)), (0, 0)), constant_values=NOTHING)
        # Or the chunks that wait for the device would pile up.
        stored = jax.block_until_ready(append(stored, part))
    return stored
