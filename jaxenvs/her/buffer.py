"""`Buffer`: a replay buffer that relabels goals as it samples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxenvs.core import placement, threefry, trees
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.goal import PairFunction
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.her import conform, devices
from jaxenvs.her.episodes import Episodes, check_strategy
from jaxenvs.her.fusion import once
from jaxenvs.her.hindsight import Hindsight
from jaxenvs.her.multiply import top_word
from jaxenvs.her.packing import Packing, unpack

_EPISODE = jax.ShapeDtypeStruct((), np.uint32)
_COIN_SIDES = 2**24


class BufferState(struct.PyTreeNode):
    """What a `Buffer` stores: plain arrays, whose first axis runs over envs. Treat it as opaque."""

    matrices: dict[str, jax.Array]
    episodes: Episodes


class Buffer:
    """Hindsight replay for a batch. Like the batch, it is an object that jitted code closes over.

    Args:
        envs: a batch whose observations have `achieved_goal` and `desired_goal`.
        capacity: the transitions kept over all envs. Each env has an equal share, rounded down,
            and overwrites its own oldest.
        strategy: where a transition's new goal comes from. "future" takes what it or a later
            transition of its episode achieved, "final" what the last one did, and "episode" what
            any did. Only stored transitions count.
        relabel_ratio: the chance that a sampled row gets a new goal.
        reward_fn: `(achieved_goal, desired_goal, info) -> reward` for one pair, in JAX. It
            replaces the env's `compute_reward`.
        terminated_fn: the same for `compute_terminated`.

    Attributes:
        capacity: the transitions that it can hold, after rounding.
        nbytes: the memory that `init` will allocate.

    >>> import jaxenvs
    >>> envs, key = jaxenvs.make_vec("BitFlip-v0", 2), jax.random.key(0)
    >>> _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, 5)
    >>> buffer = Buffer(envs, capacity=100)
    >>> buffer.sample(buffer.add(buffer.init(), traj), key, 8).obs["desired_goal"].shape
    (8, 20)
    """

    def __init__(
        self,
        envs: VecEnv,
        capacity: int,
        strategy: str = "future",
        relabel_ratio: float = 0.8,
        *,
        reward_fn: PairFunction | None = None,
        terminated_fn: PairFunction | None = None,
    ) -> None:
        check_strategy(strategy)
        if not isinstance(relabel_ratio, int | float | np.number) or not 0 <= relabel_ratio <= 1:
            raise UsageError(
                f"relabel_ratio must be a number from 0 to 1, not {relabel_ratio!r}. "
                "For k new goals to each real one, use k / (k + 1)."
            )
        self._hindsight = Hindsight(envs, reward_fn, terminated_fn)
        if not 0 < envs.num_envs <= whole_number("capacity", capacity):
            raise UsageError(
                f"capacity={capacity} cannot be shared by {envs.num_envs} envs. It counts the "
                "transitions of all the envs, and each needs room for one at least."
            )
        self._num_envs, self._mesh = envs.num_envs, envs.mesh
        self._slots = int(capacity) // envs.num_envs
        self.capacity = self._slots * envs.num_envs
        self.strategy, self.relabel_ratio = strategy, float(relabel_ratio)

        self._like = conform.row_layout(envs)
        self._check_functions(self._like.info)
        self._packing = Packing(_stored_part(self._like, _EPISODE))
        self._layout = jax.eval_shape(lambda: self._empty(self._num_envs))
        self.nbytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self._layout))

        self._jit_init, self._jit_add = jax.jit(self._init), jax.jit(self._add)
        self._jit_sample = jax.jit(self._sample, static_argnums=2)

    def __repr__(self) -> str:
        return (
            f"Buffer(capacity={self.capacity:_}, strategy={self.strategy!r}, "
            f"relabel_ratio={self.relabel_ratio}, nbytes={self.nbytes:_})"
        )

    def init(self) -> BufferState:
        """Allocate an empty buffer, sharded as the batch is."""
        memory = devices.memory_bytes(self._mesh)
        if self.nbytes > memory:
            raise UsageError(
                f"capacity={self.capacity:_} needs {self.nbytes / 1e9:,.1f} GB, but there are "
                f"{memory / 1e9:,.1f} GB in all. A row takes {self.nbytes // self.capacity:,} "
                "bytes: lower the capacity, or shrink the observations or infos."
            )
        return self._jit_init()

    def _init(self) -> BufferState:
        count = self._num_envs // (1 if self._mesh is None else self._mesh.size)
        return placement.on_each_device(self._mesh, lambda: self._empty(count), (), 0)()

    def _empty(self, count: int) -> BufferState:
        widths = self._packing.widths
        matrices = {name: jnp.zeros((count, self._slots, widths[name]), name) for name in widths}
        return BufferState(matrices, Episodes.empty(count, self._slots))

    def add(self, stored: BufferState, traj: Transition) -> BufferState:
        """Append `[T, N]` or `[N]` transitions, leaving out invalid and faulted rows, and `aux`.

        Add every step, in order. It works in place inside a compiled loop, or if `stored` is
        donated: `jax.jit(buffer.add, donate_argnums=0)`.
        """
        self._check_state(stored)
        axes = conform.leading_axes(traj)
        if axes[-1] != self._num_envs:
            raise UsageError(
                f"The transitions have the leading axes {axes}, but the last must be the buffer's "
                f"{self._num_envs} envs, each in its own column. To add only some, set valid to "
                "false in the other columns."
            )
        conform.check_ranges(traj, self._like)
        return self._jit_add(stored, traj.replace(aux=None))

    def _add(self, stored: BufferState, traj: Transition) -> BufferState:
        rows = conform.conform(traj, self._like)
        if not trees.same_structure(traj.info, rows.info):
            # Padding would turn a key that the reward needs into zeros.
            self._check_functions(conform.without_axes(traj.info, rows.valid.ndim))
        in_axes = (0, rows.valid.ndim - 1)
        return placement.on_each_device(self._mesh, self._append, in_axes, 0)(stored, rows)

    def _append(self, stored: BufferState, rows: Transition) -> BufferState:
        rows = trees.rows(rows, None) if rows.valid.ndim == 1 else rows
        episodes, slot, episode = stored.episodes.record(rows)
        env = lax.broadcasted_iota(jnp.uint32, slot.shape, 1)
        packed = self._packing.pack(_stored_part(rows, episode), slot.shape)
        matrices = {
            name: matrix.at[env, slot].set(packed[name], mode="drop")
            for name, matrix in stored.matrices.items()
        }
        return BufferState(matrices, episodes)

    def size(self, stored: BufferState) -> jax.Array:
        """How many transitions there are to sample."""
        self._check_state(stored)
        return jnp.sum(stored.episodes.cursor.size, dtype=jnp.int32)

    def can_sample(self, stored: BufferState) -> jax.Array:
        """Whether any transition is stored. Until one is, no sampled row is `valid`."""
        return self.size(stored) > 0

    def sample(self, stored: BufferState, key: jax.Array, batch_size: int) -> Transition:
        """Draw stored transitions uniformly, with replacement, and relabel some.

        The rows marked `relabeled` have a new desired goal in `obs` and `next_obs`, and their
        `reward` and `terminated` recomputed. Over a mesh, every device gets the whole batch.
        """
        self._check_state(stored)
        return self._jit_sample(stored, as_key(key), whole_number("batch_size", batch_size))

    def _sample(self, stored: BufferState, key: jax.Array, batch_size: int) -> Transition:
        def draw(stored: BufferState, key: jax.Array) -> Transition:
            counter = lax.iota(jnp.uint32, batch_size)
            key_words = threefry.words(key)
            bits = [threefry.block(*key_words, np.uint32(lane), counter) for lane in (0, 1)]
            row_bits, (goal_bits, coin) = once(bits)

            sizes = stored.episodes.cursor.size
            all_sizes = devices.of_all_envs(self._mesh, sizes)
            env, slot = once(_choose_rows(all_sizes, *row_bits))
            env -= devices.first_env(self._mesh, len(sizes))
            found = self._read(stored, env, slot, goal_bits)
            rows, goals = devices.pool(self._mesh, env < len(sizes), found)

            valid = jnp.broadcast_to(all_sizes.any(), (batch_size,))
            chosen = valid & (coin % _COIN_SIDES < round(self.relabel_ratio * _COIN_SIDES))
            rows = rows.replace(valid=valid, fault=jnp.zeros(batch_size, jnp.int32))
            if not self.relabel_ratio:
                return rows.replace(relabeled=chosen)
            return self._hindsight.apply(rows, goals, chosen)

        return placement.on_each_device(self._mesh, draw, (0, None), None)(stored, key)

    def _read(self, stored: BufferState, env: Any, slot: Any, goal_bits: Any) -> Any:
        """These rows, and a new goal for each."""
        columns, count = self._packing.columns, len(env)
        whole = {name: x.at[env, slot].get(mode="clip") for name, x in stored.matrices.items()}
        rows, episode = unpack(columns, lambda name, a, b: whole[name][:, a:b], count)
        source = once(stored.episodes.choose_goals(self.strategy, env, slot, episode, goal_bits))

        def read_source(name: str, start: int, stop: int) -> jax.Array:
            return stored.matrices[name].at[env, source, start:stop].get(mode="clip")

        return rows, unpack(columns[0].next_obs["achieved_goal"], read_source, count)

    def _check_functions(self, info: Any) -> None:
        """Trace the goal functions, so that they fail here and not at the first sample."""
        goal, needed = self._like.obs["achieved_goal"], self._like.valid
        jax.eval_shape(lambda *args: self._hindsight.compute(*args), goal, goal, info, needed)

    def _check_state(self, stored: Any) -> None:
        if not isinstance(stored, BufferState):
            raise UsageError(
                f"Expected the state from buffer.init() or buffer.add(), not a "
                f"{type(stored).__name__}. It comes first: stored = buffer.add(stored, traj)."
            )
        found, wanted = (jax.tree.map(trees.describe, x.matrices) for x in (stored, self._layout))
        if found != wanted:
            raise UsageError(
                f"This state holds {list(found.values())}, but that of {self!r} holds "
                f"{list(wanted.values())}. Use the batch and capacity that it was made with; for "
                "a stack of states, use jax.vmap."
            )


def _stored_part(rows: Transition, episode: Any) -> tuple[Transition, Any]:
    """Every stored row is valid and has no fault, so those fields take no room."""
    return rows.replace(valid=None, fault=None), episode


def _choose_rows(sizes: jax.Array, high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The envs and slots of uniformly drawn rows, from two random words for each."""
    ends = jnp.cumsum(sizes, dtype=jnp.uint32)
    total = jnp.broadcast_to(ends[-1], high.shape)
    # The top word of (high, low) * total. One word alone would favour some rows of a large buffer.
    middle = high * total
    index = top_word(high, total) + (middle + top_word(low, total) < middle).astype(jnp.uint32)
    env = jnp.searchsorted(ends, index, side="right", method="scan_unrolled").astype(jnp.uint32)
    return env, index - (ends - sizes).at[env].get(mode="clip")
