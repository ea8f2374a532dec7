"""The episode index: which stored rows share an episode.

Each env has a ring of slots, which holds only usable rows, with no gaps. A row keeps the number
of its episode, and a table gives each episode's bounds. So an episode that grows or ends changes
one entry of the table, and none of its rows.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, UInt32

from jaxenvs.core.timestep import Transition
from jaxenvs.numerics import varying
from jaxenvs.numerics.columns import all_finite


def usable_rows(traj: Transition) -> Bool[Array, "*batch"]:
    """The real transitions with no fault."""
    # A non-finite observation is flagged on the step that gave it, not on the one that follows.
    return traj.valid & (traj.fault == 0) & all_finite(traj.obs, traj.valid.ndim)


class Cursor(struct.PyTreeNode):
    """Where each env's ring stands."""

    clock: UInt32[Array, " envs"]  # Rows ever written. It may wrap: only differences are read.
    head: UInt32[Array, " envs"]  # The next slot.
    size: UInt32[Array, " envs"]  # The slots in use, which are the first ones.
    episode: UInt32[Array, " envs"]  # The latest row's.
    is_over: Bool[Array, " envs"]  # That episode takes no more rows.


class Episodes(struct.PyTreeNode):
    """Episode `e` of an env spans the clock from `bounds[env, e]` to just before the next entry.

    A ring holds at most as many episodes as slots. So the table is a ring too, one entry longer.
    """

    cursor: Cursor
    bounds: UInt32[Array, "envs entries"]

    @classmethod
    def empty(cls, num_envs: int, slots: int) -> "Episodes":
        """Rings with nothing in them."""
        zero = jnp.zeros(num_envs, jnp.uint32)
        cursor = Cursor(zero, zero, zero, zero, is_over=jnp.ones(num_envs, bool))
        return cls(cursor, jnp.zeros((num_envs, slots + 1), jnp.uint32))

    @property
    def slots(self) -> np.uint32:
        """The length of each ring."""
        return np.uint32(self.bounds.shape[-1] - 1)

    def mirror(self, env: jax.Array, value: jax.Array) -> jax.Array:
        """From a slot to the count of later rows in its ring, and back."""
        head = self.cursor.head.at[env].get(mode="clip")
        return jnp.where(head > value, head, head + self.slots) - 1 - value

    def rows_since(self, env: jax.Array, episode: jax.Array) -> jax.Array:
        """How many rows were written from an episode's start on. Not all may be kept."""
        clock = self.cursor.clock.at[env].get(mode="clip")
        return clock - self.bounds.at[env, episode].get(mode="clip")

    def rows_after(self, env: jax.Array, episode: jax.Array) -> jax.Array:
        """How many rows follow an episode's last."""
        return self.rows_since(env, following(episode, self.slots + 1))

    def record(
        self, traj: Transition, cut_before: Any = False, cut_after: Any = False
    ) -> tuple["Episodes", jax.Array, jax.Array]:
        """Append `[T, N]` transitions: the new state, and each row's slot and episode.

        A row that is not kept has the slot `slots`, just out of range. The two masks end
        episodes where the flags of `traj` do not.
        """
        slots = self.slots

        def advance(cursor: Cursor, row: Sequence[jax.Array]) -> tuple[Cursor, Any]:
            usable, opens, closes = row
            is_over = cursor.is_over | opens
            starts, count = usable & is_over, usable.astype(jnp.uint32)
            episode = jnp.where(starts, following(cursor.episode, slots + 1), cursor.episode)
            after = Cursor(
                clock=cursor.clock + count,
                head=jnp.where(usable, following(cursor.head, slots), cursor.head),
                size=jnp.minimum(cursor.size + count, slots),
                episode=episode,
                is_over=(is_over & ~usable) | closes,  # A skipped row still ends its episode.
            )
            return after, (cursor.clock, cursor.head, episode, starts)

        usable = usable_rows(traj)
        flags = usable, traj.valid & traj.first | cut_before, traj.valid & traj.done | cut_after
        cursor = varying.alike(self.cursor, flags)
        cursor, (clock, slot, episode, starts) = lax.scan(advance, cursor, flags)

        # A long chunk overwrites its own start. What is left of that episode starts later.
        age = cursor.clock[None] - clock
        kept = usable & (age <= slots)
        entry = jnp.where(kept & (starts | (age == slots)), episode, slots + 1)
        envs = jnp.arange(len(self.bounds), dtype=jnp.uint32)
        bounds = self.bounds.at[envs[None], entry].set(clock, mode="drop")
        bounds = bounds.at[envs, following(cursor.episode, slots + 1)].set(cursor.clock)
        return Episodes(cursor, bounds), jnp.where(kept, slot, slots), episode


def following(position: jax.Array, length: np.uint32) -> jax.Array:
    """The next position in a ring."""
    return jnp.where(position + 1 == length, 0, position + 1)
