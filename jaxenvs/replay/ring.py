"""`Ring`: stored transitions, with a ring of slots for each env. Buffers are views of it."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxenvs.core import memory, trees
from jaxenvs.core.compiles import Compiles, jit_for
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.records import Record, optional
from jaxenvs.core.state_dicts import Settings
from jaxenvs.core.timestep import Transition
from jaxenvs.numerics import placement
from jaxenvs.numerics.multiply import top_word
from jaxenvs.replay import cuts, transitions
from jaxenvs.replay.episodes import Episodes
from jaxenvs.replay.rows import RowLayout, unpack
from jaxenvs.replay.source import Source

_EPISODE = jax.ShapeDtypeStruct((), "uint32")
_FEW_ENVS = 32


class BufferState(Record):
    """What a buffer stores: plain arrays, whose first axis runs over envs. Treat it as opaque."""

    matrices: dict[str, jax.Array]
    episodes: Episodes
    # Under a learning normaliser. It tells the state from one of scaled rows, as 0.2 stored them.
    is_raw: jax.Array | None = optional()


class Ring(Compiles):
    """The storage for one batch's transitions.

    Attributes:
        source: where its rows come from.
        like: the shapes and dtypes of one transition.
        capacity: the rows that it can hold, which the envs share equally.
        slots: the rows of each env.
        layout: the shapes and dtypes of its state.
        nbytes: the memory that `init` will allocate.
    """

    rows_to_open = 0  # What an episode takes besides its transitions.
    _depth = 1  # The frames in an observation.

    def __init__(self, source: Source, capacity: int, like: Transition) -> None:
        if not 0 < source.num_envs <= whole_number("capacity", capacity):
            raise UsageError(
                f"capacity={capacity} cannot be shared by {source.num_envs} envs. It counts the "
                "transitions of all the envs, and each needs room for one at least."
            )
        self.source, self.num_envs, self.mesh = source, source.num_envs, source.mesh
        self.slots = int(capacity) // self.num_envs
        self.capacity, self.like = self.slots * self.num_envs, like
        self._row = RowLayout(_stored_part(self._row_like(), _EPISODE))
        self.layout = jax.eval_shape(lambda: self._empty(self.num_envs))
        self.nbytes = memory.size_of(self.layout)
        self._make_jits()

    def resized(self, num_envs: int, capacity: int) -> Self:
        """A ring of the same rows, on one device and for no batch."""
        other = copy.copy(self)
        Ring.__init__(other, Source(None, num_envs), capacity, self.like)
        return other

    def _row_like(self) -> Transition:
        return self.like

    def _make_jits(self) -> None:
        count = self.num_envs // (1 if self.mesh is None else self.mesh.size)
        empty = placement.on_each_device(self.mesh, lambda: self._empty(count), (), 0)
        self._jit_init = jax.jit(empty)

    def init(self) -> Any:
        """Allocate an empty ring, sharded as the batch is."""
        self._check_fits()
        return self._jit_init()

    def copied(self, stored: BufferState, runs: int = 0) -> Any:
        """A state, or a stack of them, in new arrays that are sharded as the batch is."""
        return jax.block_until_ready(jit_for(self, _copy, "runs")(stored, runs=runs))

    def _check_fits(self) -> None:
        remedy = (
            f"A row takes {self.nbytes // self.capacity:,} bytes: lower the capacity, or shrink "
            "the observations or infos."
        )
        memory.check_fits(f"capacity={self.capacity:_}", self.nbytes, remedy, mesh=self.mesh)

    def _empty(self, count: int) -> BufferState:
        widths = self._row.widths
        matrices = {name: jnp.zeros((count, self.slots, widths[name]), name) for name in widths}
        is_raw = jnp.ones(count, bool) if self.source.normalizers else None
        return BufferState(matrices, Episodes.empty(count, self.slots), is_raw=is_raw)

    def live(self, stored: Any) -> jax.Array:
        """How many of each env's latest rows can be drawn."""
        return stored.episodes.cursor.size

    def count(self, stored: Any) -> int:
        """All the live rows of a concrete state."""
        return int(placement.gather(self.live(stored), self.mesh).sum())

    def used(self, stored: Any) -> jax.Array:
        """How many of each env's slots have been written. They are the first ones."""
        return stored.episodes.cursor.size

    def append(self, stored: BufferState, rows: Transition) -> BufferState:
        """Traced: add `[T, N]` or `[N]` transitions, which have been fitted to `like`."""
        if not rows.valid.size:
            return stored

        def append(stored: BufferState, rows: Transition) -> BufferState:
            return self._append(stored, trees.rows(rows, None) if rows.valid.ndim == 1 else rows)

        in_axes = (0, rows.valid.ndim - 1)
        return placement.on_each_device(self.mesh, append, in_axes, 0)(stored, rows)

    def _append(self, stored: BufferState, rows: Transition) -> BufferState:
        episodes, slot, episode = stored.episodes.record(rows, self._find_gaps(stored, rows)[0])
        return stored.replace(
            matrices=self._written(stored, rows, slot, episode), episodes=episodes
        )

    def _find_gaps(self, stored: BufferState, rows: Transition) -> tuple[jax.Array, jax.Array]:
        head, size = stored.episodes.cursor.head, stored.episodes.cursor.size
        env, slot = jnp.arange(len(size), dtype=jnp.uint32), jnp.where(head > 0, head, size) - 1
        latest = cuts.Latest(*self._end_of(stored, env, slot), size > 0)
        return cuts.find_gaps(rows, self.source.stride, latest, self._depth)

    def _end_of(self, stored: Any, env: jax.Array, slot: jax.Array) -> tuple[PyTree, jax.Array]:
        """The `next_obs` and `episode_length` of each env's latest row, which lies in `slot`."""
        row, _ = self.read(stored, env, slot)
        return row.next_obs, row.episode_length

    def _written(
        self, stored: BufferState, rows: Transition, slot: jax.Array, episode: Any, env: Any = None
    ) -> dict[str, jax.Array]:
        env = lax.broadcasted_iota(jnp.uint32, slot.shape, 1) if env is None else env
        packed = self._row.pack(_stored_part(rows, episode), slot.shape)
        return {
            name: matrix.at[env, slot].set(packed[name], mode="drop")
            for name, matrix in stored.matrices.items()
        }

    def read(
        self, stored: BufferState, env: jax.Array, slot: jax.Array
    ) -> tuple[Transition, jax.Array]:
        """On one device: these rows, less `valid` and `fault`, and the episode of each."""
        whole = {name: x.at[env, slot].get(mode="clip") for name, x in stored.matrices.items()}
        return unpack(self._row.columns, lambda name, a, b: whole[name][:, a:b], len(env))

    def read_part(
        self, stored: BufferState, env: jax.Array, slot: jax.Array, part: Callable[[Any], PyTree]
    ) -> PyTree:
        """On one device: the `part` of each of these rows, with no other column read."""

        def read(name: str, start: int, stop: int) -> jax.Array:
            return stored.matrices[name].at[env, slot, start:stop].get(mode="clip")

        return unpack(part(self._row.columns[0]), read, len(env))

    def taken_out(self, stored: Any, env: jax.Array, age: jax.Array) -> tuple[Transition, Any]:
        """On one device: these rows as they were added, and what `with_masses` takes for them."""
        return self.read(stored, env, stored.episodes.mirror(env, age))[0], None

    def with_masses(self, stored: Any, is_added: jax.Array, masses: Any) -> Any:
        """Traced: give the `[T, N]` rows that were just added the priorities that they had."""
        return stored

    def settings(self) -> Settings:
        """The columns are named, so the matrices can be read with no other knowledge."""
        leaves = jax.tree.leaves_with_path(_stored_part(self.like, None)[0])
        row = {f"traj{jax.tree_util.keystr(path)}": trees.describe(leaf) for path, leaf in leaves}
        return {"num_envs": str(self.num_envs), "capacity": str(self.capacity), **row}

    def check(self, stored: object) -> None:
        """Refuse anything but a state of this ring."""
        if type(stored) is not type(self.layout):
            raise UsageError(
                f"Expected the state from buffer.init() or buffer.add(), not a "
                f"{type(stored).__name__}. It comes first: stored = buffer.add(stored, traj)."
            )
        if self.layout.is_raw is not None and stored.is_raw is None:  # type: ignore[attr-defined]
            raise UsageError(
                "This state's rows are not the raw ones that a buffer holds under a learning "
                "normaliser. If an earlier release stored them, use a buffer of the batch with its "
                "normalisers frozen, by stats=jaxenvs.wrappers.statistics(state)."
            )
        forms = [
            [(x.shape, x.dtype) for x in jax.tree.leaves(one)] for one in (stored, self.layout)
        ]
        if forms[0] != forms[1]:
            found, wanted = (
                [trees.describe(x) for x in jax.tree.leaves(one) if x.ndim > 2]
                for one in (stored, self.layout)
            )
            raise UsageError(
                f"This state holds {found}, but this buffer's holds {wanted}. Use the batch, "
                "settings and capacity that it was made with; for a stack of states, use "
                "jax.vmap."
            )

    def to_add(self, stored: object, traj: Transition) -> Transition:
        """The raw rows of `traj`. It refuses what `append` must not get and `fitted` lets pass."""
        self.check(stored)
        axes = transitions.leading_axes(traj)
        if axes[-1] != self.num_envs:
            raise UsageError(
                f"The transitions have the leading axes {axes}, but the last must be the buffer's "
                f"{self.num_envs} envs, each in its own column. To add only some, set valid "
                "to false in the other columns. For offline data, use extend."
            )
        traj = self.source.raw_rows(traj)
        transitions.check_ranges(traj, self.like)
        return traj


def _copy(ring: Ring, stored: BufferState, runs: int) -> BufferState:
    shard = placement.on_each_device(ring.mesh, lambda x: jax.tree.map(jnp.copy, x), (0,), 0)
    return placement.vmap_over(shard, runs)(stored)


def _stored_part(rows: Transition, episode: object) -> tuple[Transition, object]:
    """Every stored row is valid and has no fault, so those fields take no room."""
    return rows.replace(valid=None, fault=None), episode


def choose_rows(sizes: jax.Array, high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The envs and slots of uniformly drawn rows, from two random words for each."""
    ends = jnp.cumsum(sizes, dtype=jnp.uint32)
    total = jnp.broadcast_to(sizes.sum(dtype=jnp.uint32), high.shape)
    # The top word of (high, low) * total. One word alone would favour some rows of a large buffer.
    middle = high * total
    index = top_word(high, total) + (middle + top_word(low, total) < middle).astype(jnp.uint32)
    if len(sizes) <= _FEW_ENVS:  # Two kernels, where a search has one for each halving.
        env, start = jnp.zeros_like(index), jnp.zeros_like(index)
        for end in ends[:-1]:
            env, start = (
                env + (end <= index).astype(jnp.uint32),
                jnp.where(end <= index, end, start),
            )
        return env, index - start
    env = jnp.searchsorted(ends, index, side="right", method="scan_unrolled").astype(jnp.uint32)
    return env, index - (ends - sizes).at[env].get(mode="clip")
