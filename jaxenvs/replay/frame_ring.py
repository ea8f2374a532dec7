"""`FrameRing`: the ring of transitions, with their observations apart, and their priorities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.state_dicts import Settings
from jaxenvs.core.timestep import Transition
from jaxenvs.numerics import placement
from jaxenvs.numerics.fusion import once, true_after
from jaxenvs.replay import devices
from jaxenvs.replay.cuts import usable_rows
from jaxenvs.replay.frames import Frames, FrameStore
from jaxenvs.replay.priorities import Priorities, mass_of
from jaxenvs.replay.ring import BufferState, Ring
from jaxenvs.replay.source import Source

_MOST_ROWS = 2**28  # An index has 31 bits, and must tell a row from those that took its slot.


class ReplayState(BufferState):
    """What a buffer stores: plain arrays, whose first axis runs over envs. Treat it as opaque."""

    frames: Frames  # type: ignore[misc]
    priorities: Priorities | None  # type: ignore[misc]


class FrameRing(Ring):
    """A row's *age* is the count of its env's later rows. It is live while its frames are kept.

    Args:
        like: one transition, with the infos and the aux to keep.
        depth: the frames in an observation.
        alpha: the exponent of the priorities, or 0 for none.
    """

    rows_to_open = 1

    def __init__(
        self, source: Source, capacity: int, like: Transition, depth: int, alpha: float
    ) -> None:
        self._depth, self.alpha = depth, alpha
        super().__init__(source, capacity, like)

    @property
    def _clock_bits(self) -> int:
        return 31 - (self.num_envs - 1).bit_length()

    @property
    def frames(self) -> FrameStore:
        """The store of the observations."""
        return FrameStore(self.like.obs, self._depth, self.slots)

    def _row_like(self) -> PyTree:
        return self.like.replace(obs=self.frames.place_like(), next_obs=None)

    def _check_fits(self) -> None:
        super()._check_fits()
        if self.capacity > _MOST_ROWS:
            raise UsageError(f"capacity can be at most {_MOST_ROWS:_}. Lower it.")

    def _empty(self, count: int) -> ReplayState:
        ring = super()._empty(count)
        priorities = Priorities.empty(count, self.slots) if self.alpha else None
        return ReplayState(**vars(ring), frames=self.frames.empty(count), priorities=priorities)

    def live(self, stored: ReplayState) -> jax.Array:
        return stored.frames.live

    def used(self, stored: ReplayState) -> jax.Array:
        # The first frame goes in slot 1, so slot 0 has a writer only once the ring has wrapped.
        is_full = (stored.frames.writers[..., 0] != 0) | (stored.episodes.cursor.size == self.slots)
        return jnp.where(is_full, self.slots, jnp.minimum(stored.frames.last.newest, self.slots))

    def _append(self, stored: ReplayState, rows: Transition) -> ReplayState:  # type: ignore[override]
        # Every write then follows any draw that the actions came from, so XLA copies nothing.
        rows = rows.replace(valid=rows.valid & true_after(rows.action))
        # The ring must be read before it is written, or XLA would copy it.
        is_gap, follows = once(self._find_gaps(stored, rows))
        usable, clock = usable_rows(rows), stored.episodes.cursor.clock
        frames, place = self.frames.append(
            stored.frames, rows.obs, rows.next_obs, usable, follows, clock
        )
        episodes, slot, episode = stored.episodes.record(rows, is_gap)
        matrices = self._written(stored, rows.replace(obs=place, next_obs=None), slot, episode)
        after = stored.replace(matrices=matrices, episodes=episodes, frames=frames)
        return self._with_new_priorities(stored, after, len(usable)) if self.alpha else after

    def _end_of(self, stored: Any, env: jax.Array, slot: jax.Array) -> tuple[PyTree, jax.Array]:
        length = self.read_part(stored, env, slot, lambda row: row.episode_length)
        return self.frames.read(stored.frames, env, stored.frames.last), length

    def _with_new_priorities(
        self, before: ReplayState, after: ReplayState, steps: int
    ) -> ReplayState:
        """The rows that have just died lose their mass, and the new ones get the highest."""
        assert after.priorities is not None
        added = after.episodes.cursor.clock - before.episodes.cursor.clock
        was_live, live = before.frames.live[None], after.frames.live[None]

        def grid(length: int) -> tuple[jax.Array, ...]:
            shape = min(length, self.slots), len(added)
            return tuple(lax.broadcasted_iota(np.uint32, shape, axis) for axis in (0, 1))

        count, new_env = grid(steps)
        is_new = count < jnp.minimum(added[None], live)
        new = new_env, after.episodes.mirror(new_env, count), is_new, is_new
        count, env = grid(steps * self.frames.most_added)
        age = was_live - 1 - count + added[None]
        # A slot that a new row has taken is set once. It had the age of that row, plus a turn.
        is_dead = (count < was_live) & (age >= live) & (age % np.uint32(self.slots) >= live)
        dead = (
            env,
            before.episodes.mirror(env, was_live - 1 - count),
            is_dead,
            jnp.zeros_like(is_dead),
        )
        env, slot, is_meant, is_new = (
            jnp.concatenate(parts).ravel() for parts in zip(new, dead, strict=True)
        )
        highest = devices.of_all_envs(self.mesh, after.priorities.highest).max()
        masses = jnp.where(is_new, highest, 0)
        return after.replace(priorities=after.priorities.with_masses(env, slot, masses, is_meant))

    def index_of(self, stored: ReplayState, env: jax.Array, age: jax.Array) -> jax.Array:
        """On one device: a number for each of these rows, made of its env and its clock."""
        clock = stored.episodes.cursor.clock.at[env].get(mode="clip") - 1 - age
        env += devices.first_env(self.mesh, len(stored.frames.live))
        return (env << self._clock_bits | clock & (2**self._clock_bits - 1)).astype(np.int32)

    def _find(self, stored: ReplayState, index: jax.Array) -> tuple[jax.Array, ...]:
        """On one device: the env and the slot of each row, and whether it is here and live."""
        count, index = len(stored.frames.live), index.astype(np.uint32)
        env = (index >> self._clock_bits) - devices.first_env(self.mesh, count)
        clock, live = trees.rows(
            (stored.episodes.cursor.clock, stored.frames.live), jnp.minimum(env, count - 1)
        )
        age = (clock - 1 - index) & (2**self._clock_bits - 1)
        return env, stored.episodes.mirror(env, age), (env < count) & (age < live)

    def reprioritize(
        self, stored: ReplayState, index: jax.Array, priority: jax.Array
    ) -> Priorities:
        """On one device: give new priorities to those of these rows that are its own, and live."""
        assert stored.priorities is not None
        env, slot, is_live = self._find(stored, index)
        is_meant = is_live & jnp.isfinite(priority)
        return stored.priorities.updated(env, slot, mass_of(priority, self.alpha), is_meant)

    def with_aux(self, stored: ReplayState, index: jax.Array, aux: PyTree) -> dict[str, jax.Array]:
        """On one device: the matrices, with a new aux in those of these rows that are live."""
        env, slot, is_live = self._find(stored, index)
        # The last of a row's values is written alone. A GPU could mix the numbers of several.
        order = jnp.argsort(index, stable=True)
        is_last = jnp.append(index[order][:-1] != index[order][1:], True)
        slot = jnp.where(is_live & jnp.zeros_like(is_last).at[order].set(is_last), slot, self.slots)
        rows, episode = once(self.read(stored, env, slot))
        return self._written(stored, rows.replace(aux=aux), slot, episode, env)

    def taken_out(
        self, stored: ReplayState, env: jax.Array, age: jax.Array
    ) -> tuple[Transition, Any]:
        slot = stored.episodes.mirror(env, age)
        rows, _ = self.read(stored, env, slot)
        windows = {"obs": rows.obs.obs, "next_obs": self.frames.after(rows.obs)}
        obs = {name: self.frames.read(stored.frames, env, one) for name, one in windows.items()}
        return rows.replace(**obs), stored.priorities and stored.priorities.masses(env, slot)

    def with_masses(self, stored: ReplayState, is_added: jax.Array, masses: Any) -> ReplayState:
        def update(stored: ReplayState, is_added: jax.Array, masses: jax.Array) -> Priorities:
            assert stored.priorities is not None
            env = lax.broadcasted_iota(np.uint32, is_added.shape, 1)
            age = lax.cumsum(is_added.astype(np.uint32), reverse=True) - 1
            is_live = is_added & (age < stored.frames.live[None])
            rows = env, stored.episodes.mirror(env, age), masses, is_live
            return stored.priorities.updated(*(values.ravel() for values in rows))

        if masses is None:
            return stored
        update = placement.on_each_device(self.mesh, update, (0, 1, 1), 0)
        return stored.replace(priorities=update(stored, is_added, masses))

    def settings(self) -> Settings:
        own = {"alpha": f"{self.alpha:g}", "stacked_frames": str(self._depth)}
        return super().settings() | own
