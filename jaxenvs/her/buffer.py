"""`Buffer`: a replay buffer that relabels goals as it samples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from jaxenvs.core import memory, trees
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.goal import PairFunction
from jaxenvs.core.info import Info
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv, check_one_agent
from jaxenvs.her.audit import audit_rows
from jaxenvs.her.hindsight import Hindsight
from jaxenvs.her.strategies import Strategy, as_gamma, check_strategy, choose_goals
from jaxenvs.numerics import placement
from jaxenvs.numerics.fusion import once
from jaxenvs.replay import devices, transitions
from jaxenvs.replay.ring import BufferState, Ring, choose_rows
from jaxenvs.replay.sampling import Sample, random_words
from jaxenvs.replay.source import Source
from jaxenvs.replay.view import View
from jaxenvs.wrappers.moments import Statistics

_COIN_SIDES = 2**24


class Buffer(View[BufferState]):
    """Hindsight replay for a batch. Like the batch, it is an object that jitted code closes over.

    Args:
        envs: a batch whose observations have `achieved_goal` and `desired_goal`.
        capacity: the transitions kept over all envs. Each env has an equal share, rounded down,
            and overwrites its own oldest.
        strategy: where a transition's new goal comes from. "future" takes what it or a later
            transition of its episode achieved, "final" what the last one did, and "episode" what
            any did. "geometric" is "future", with each further step `gamma` times as likely. Or a
            function `(key, step, length) -> step` of one row, which counts from its episode's
            oldest stored row. Only stored transitions count.
        relabel_ratio: the chance that a sampled row gets a new goal.
        reward_fn: `(achieved_goal, desired_goal, info) -> reward` for one pair, in JAX. It
            replaces the env's `compute_reward`. It works inside any learning normaliser: it gets
            raw goals, and its result is scaled.
        terminated_fn: the same for `compute_terminated`.
        gamma: a draw's `discount`, and the ratio for "geometric". It may be traced.

    Attributes:
        capacity: the transitions that it can hold, after rounding.
        nbytes: the memory that `init` will allocate.

    Examples:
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
        strategy: Strategy = "future",
        relabel_ratio: float = 0.8,
        *,
        reward_fn: PairFunction | None = None,
        terminated_fn: PairFunction | None = None,
        gamma: ArrayLike | None = 0.99,
    ) -> None:
        check_strategy(strategy)
        self.gamma = as_gamma(gamma)
        if not isinstance(relabel_ratio, int | float | np.number) or not 0 <= relabel_ratio <= 1:
            raise UsageError(
                f"relabel_ratio must be a number from 0 to 1, not {relabel_ratio!r}. "
                "For k new goals to each real one, use k / (k + 1)."
            )
        check_one_agent(envs, "jaxenvs.her needs")
        source = Source(envs)
        assert source.envs is not None
        self._hindsight = Hindsight(source.envs, reward_fn, terminated_fn)
        self._ring = Ring(source, capacity, transitions.row_layout(source.envs))
        self.capacity, self.nbytes = self._ring.capacity, self._ring.nbytes
        self.strategy, self.relabel_ratio = strategy, float(relabel_ratio)
        self._check_functions(self._ring.like.info)
        self._make_jits()

    def _make_jits(self) -> None:
        like = self._ring.like
        self._jit_add = jax.jit(self._add)
        self._jit_audit_rows = jax.jit(lambda traj: audit_rows(transitions.fitted(traj, like)))
        self._jit_sample = jax.jit(self._sample, static_argnums=3)

    def __repr__(self) -> str:
        return (
            f"Buffer(capacity={self.capacity:_}, strategy={self.strategy!r}, "
            f"relabel_ratio={self.relabel_ratio}, nbytes={self.nbytes:_})"
        )

    def add(self, stored: BufferState, traj: Transition) -> BufferState:
        """Append transitions, leaving out invalid and faulted rows, and `aux`.

        It works in place inside a compiled loop, or if `stored` is donated:
        `jax.jit(buffer.add, donate_argnums=0)`.

        Args:
            stored: what `init` or `add` last returned.
            traj: `[T, N]` or `[N]` transitions. Add them in order. A missing step cuts the episode.

        Raises:
            UsageError: if the env's own functions do not give the rewards or endings in `traj`.
                Under `jit` that is an `EnvWarning`.
        """
        traj = self._ring.to_add(stored, traj)
        stored, traj = trees.detached((stored, traj.replace(aux=None)))
        stored = self._jit_add(stored, traj)
        if self.relabel_ratio and self._hindsight.audit.fields and traj.valid.size:
            self._hindsight.audit.check(self._jit_audit_rows(traj), self._ring.mesh)
        return stored

    def _add(self, stored: BufferState, traj: Transition) -> BufferState:
        rows = transitions.fitted(traj, self._ring.like)
        if not trees.same_structure(traj.info, rows.info):
            # Padding would turn a key that the reward needs into zeros.
            self._check_functions(trees.without_axes(traj.info, rows.valid.ndim))
        return self._ring.append(stored, rows)

    def _check_data(self, data: Transition) -> None:
        if self.relabel_ratio and self._hindsight.audit.fields:
            self._check_functions(trees.without_axes(data.info, 2))
            self._hindsight.audit.check(audit_rows(data), None)

    def can_sample(self, stored: BufferState) -> Bool[Array, ""]:
        """Whether any transition is stored. Until one is, no sampled row is `valid`.

        Args:
            stored: what `init` or `add` last returned.
        """
        return self.size(stored) > 0

    def sample(
        self,
        stored: BufferState,
        key: PRNGKeyArray,
        batch_size: int,
        *,
        stats: Statistics | None = None,
    ) -> Sample:
        """Draw stored transitions uniformly, with replacement, and relabel some.

        Args:
            stored: what `add` last returned.
            key: a random key.
            batch_size: the rows to draw. Over a mesh, every device gets them all.
            stats: under a learning normaliser, `wrappers.statistics(state)`, to scale the rows by.

        Returns:
            `[batch_size]` rows. Those marked `relabeled` have a new desired goal in `obs`
                and `next_obs`, and their `reward` and `terminated` recomputed.
        """
        self._ring.check(stored)
        batch_size = whole_number("batch_size", batch_size)
        return self._jit_sample(*self._given(stored, key, stats), batch_size)

    def _sample(self, stored: BufferState, key: jax.Array, stats: Any, batch_size: int) -> Sample:
        ring = self._ring
        nbytes = batch_size * memory.size_of(ring.like)
        memory.check_fits(f"batch_size={batch_size:_}", nbytes, "Draw fewer rows at a time.")

        def draw(stored: BufferState, key: jax.Array, stats: Any, traced: Any) -> Sample:
            gamma = self.gamma if traced is None else traced
            high, low, goal_bits, coin = random_words(key, batch_size, 4)
            sizes = stored.episodes.cursor.size
            all_sizes = devices.of_all_envs(ring.mesh, sizes)
            env, slot = once(choose_rows(all_sizes, high, low))
            env -= devices.first_env(ring.mesh, len(sizes))
            rows, episode = ring.read(stored, env, slot)
            source = once(
                choose_goals(stored.episodes, self.strategy, gamma, env, slot, episode, goal_bits)
            )
            goals = ring.read_part(stored, env, source, lambda row: row.next_obs["achieved_goal"])
            rows, goals = devices.pool(ring.mesh, env < len(sizes), (rows, goals))

            valid = jnp.broadcast_to(all_sizes.any(), (batch_size,))
            chosen = valid & (coin % _COIN_SIDES < round(self.relabel_ratio * _COIN_SIDES))
            rows = rows.replace(valid=valid, fault=jnp.zeros(batch_size, jnp.int32))
            rows = rows.replace(relabeled=chosen)
            rows = self._hindsight.apply(rows, goals, chosen) if self.relabel_ratio else rows
            scale = ring.source.scale(stats)
            rows = scale.observations(rows).replace(reward=scale.reward(rows.reward))
            discount = jnp.where(rows.terminated, 0, jnp.asarray(gamma, np.float32))
            return Sample(**vars(rows), discount=discount, weight=valid.astype(np.float32))

        traced = self.gamma if trees.is_traced(self.gamma) else None
        on_devices = placement.on_each_device(ring.mesh, draw, (0, None, None, None), None)
        return on_devices(stored, key, stats, traced)

    def _check_functions(self, info: Info) -> None:
        """Trace the goal functions, so that they fail here and not at the first sample."""
        goal, needed = self._ring.like.obs["achieved_goal"], self._ring.like.valid
        jax.eval_shape(lambda *args: self._hindsight.compute(*args), goal, goal, info, needed)
