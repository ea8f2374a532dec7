"""Wrappers that normalise observations and rewards by running statistics."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Space

from jaxenvs.core import spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.spaces import leaves_of
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.arguments import map_leaves, real_number
from jaxenvs.wrappers.moments import Moments, Running, Statistics, Tally
from jaxenvs.wrappers.passes import Rows
from jaxenvs.wrappers.wrapper import Wrapper


class _Normalizer(Wrapper):
    _kind: str

    def __init__(self, envs: VecEnv, epsilon: float, clip: float | None) -> None:
        super().__init__(envs)
        self._epsilon = real_number("epsilon", epsilon, 0)
        self._clip = None if clip is None else real_number("clip", clip, 0)

    def _load(self, space: Space[Any], stats: Any, keep_learning: bool) -> None:
        """Set the moments to start from, for values of `space`."""
        self._space, self._learns = space, stats is None or bool(keep_learning)
        self.is_learning = self._learns or self.envs.is_learning
        if stats is None:
            self._given = spaces.map_space(
                lambda _, leaf: (np.zeros(leaf.shape), np.ones(leaf.shape), np.zeros(())), space
            )
        else:
            self._given = spaces.map_space(
                _as_moments, space, *_unpack(stats, self._kind), path="stats"
            )

    def _first_tally(self, counts_elements: bool = False) -> Tally:
        def start(_: str, leaf: Space[Any], given: Any) -> Running | None:
            if not isinstance(leaf, Box):
                return None
            mean, var, count = given
            count = jnp.broadcast_to(count, leaf.shape) if counts_elements else count
            return Running.starting_at(mean, var, count, _float_for(leaf))

        return Tally(spaces.map_space(start, self._space, self._given), self._kind)

    def _limit(self, x: jax.Array) -> jax.Array:
        if self._clip is None:
            return x
        clip = jnp.asarray(self._clip, x.dtype)
        return jnp.where(jnp.isinf(x), x, jnp.clip(x, -clip, clip))


class NormalizeObservation(_Normalizer):
    """Gives `(obs - mean) / sqrt(var + epsilon)` for each `Box` in the observation, as floats.

    All envs share the statistics, which `reset` starts afresh. They count each real observation
    once, the first and last of an episode included, and skip padding and faulted rows.

    Args:
        envs: the batch.
        stats: what `statistics(state)` gave. The wrapper is then frozen.
        keep_learning: start from `stats` instead of freezing them.
        epsilon: added to the variance.
        clip: if given, results are clipped to `[-clip, clip]`.
    """

    _kind = "observation"
    _changes = "goals"

    def __init__(
        self,
        envs: VecEnv,
        stats: Statistics | Moments | None = None,
        *,
        keep_learning: bool = False,
        epsilon: float = 1e-8,
        clip: float | None = None,
    ) -> None:
        super().__init__(envs, epsilon, clip)
        space = envs.single_observation_space
        if not any(isinstance(leaf, Box) for leaf in leaves_of(space)):
            raise UsageError(
                f"NormalizeObservation needs a Box, but {envs!r} has the observations {space}. "
                "FlattenObservation makes them one-hot vectors."
            )
        self._load(space, stats, keep_learning)
        bound = self._clip if isinstance(self._clip, float) else np.inf

        def normalized(leaf: Any) -> Space[Any]:
            if not isinstance(leaf, Box):
                return leaf
            return Box(-bound, bound, leaf.shape, _float_for(leaf).type)

        self.single_observation_space = map_leaves(normalized, space)

    def _start(self, keys: jax.Array, ts: VecTimeStep) -> tuple[PyTree, PyTree]:
        return None, self._first_tally(counts_elements=self._learns and ts.obs_mask is not None)

    def _remembers_obs(self, memory: PyTree) -> bool:
        return self._learns

    def _observe(
        self, rows: Rows, shared: Tally, ts: VecTimeStep, moved: jax.Array
    ) -> tuple[PyTree, PyTree, VecTimeStep]:
        mask, next_mask = _masks(ts, rows)
        if self._learns:
            is_sound = ts.fault == 0
            stepped, started = ts.valid & is_sound, moved & ts.first & is_sound
            if self.backend != "jax":
                started &= ~_shows_same_frame(ts)

            def update(_: str, leaf: Any, part: Any, obs: Any, real: Any, *after: Any) -> Any:
                if part is None:
                    return None
                next_obs, next_real = after
                samples = [(obs, _both(started, real)), (next_obs, _both(stepped, next_real))]
                return part.update(samples, self.mesh)

            values = shared.parts, ts.obs, mask, ts.next_obs, next_mask
            shared = shared.replace(parts=spaces.map_space(update, self._space, *values))
        else:
            shared = self._first_tally()

        def normalize(_: str, leaf: Any, part: Any, x: jax.Array, real: Any) -> jax.Array:
            if part is None:
                return x
            x = self._limit(part.center(x) / part.deviation(self._epsilon)[None])
            return x if real is None else jnp.where(real, x, 0)

        apply = functools.partial(spaces.map_space, normalize, self._space, shared.parts)
        ts = ts.replace(obs=apply(ts.obs, mask), next_obs=apply(ts.next_obs, next_mask))
        return None, shared, ts


class NormalizeReward(_Normalizer):
    """Divides rewards by the standard deviation of the discounted return so far.

    All envs share the statistics, which `reset` starts afresh. They count each real step once,
    and skip faulted rows. While all returns are equal, rewards pass unscaled. The totals stay raw.

    Args:
        envs: the batch.
        gamma: the discount of the return.
        stats: what `statistics(state)` gave. The wrapper is then frozen.
        keep_learning: start from `stats` instead of freezing them.
        epsilon: added to the variance.
        clip: if given, results are clipped to `[-clip, clip]`.
    """

    _kind = "reward"
    _changes = "rewards"

    def __init__(
        self,
        envs: VecEnv,
        gamma: float = 0.99,
        *,
        stats: Statistics | Moments | None = None,
        keep_learning: bool = False,
        epsilon: float = 1e-8,
        clip: float | None = None,
    ) -> None:
        super().__init__(envs, epsilon, clip)
        self._gamma = real_number("gamma", gamma, 0, 1)
        self._load(Box(-np.inf, np.inf, (), np.float32), stats, keep_learning)

    def _start(self, keys: jax.Array, ts: VecTimeStep) -> tuple[PyTree, PyTree]:
        return jnp.zeros_like(ts.reward), self._first_tally()

    def _observe(
        self, rows: Rows, shared: Tally, ts: VecTimeStep, moved: jax.Array
    ) -> tuple[PyTree, PyTree, VecTimeStep]:
        counts = ts.valid & (ts.fault == 0)
        discounted = jnp.asarray(self._gamma, jnp.float32) * rows.memory + ts.reward
        returns = jnp.where(counts, discounted, rows.memory)
        if self._learns:
            shared = shared.replace(parts=shared.parts.update([(returns, counts)], self.mesh))
        else:
            shared = self._first_tally()
        part = shared.parts
        # With no spread beyond rounding, as after one step, epsilon alone would set the scale.
        has_spread = ~(part.var.value <= (1e-6 * part.mean.value) ** 2)
        reward = ts.reward / jnp.where(has_spread, part.deviation(self._epsilon), 1)
        return jnp.where(ts.first, 0, returns), shared, ts.replace(reward=self._limit(reward))


def _float_for(leaf: Space[Any]) -> np.dtype[Any]:
    dtype = spaces.dtype_of(leaf)
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def _both(rows: jax.Array, elements: jax.Array | None) -> jax.Array:
    return rows if elements is None else trees.expand_like(rows, elements) & elements


def _masks(ts: VecTimeStep, rows: Rows) -> tuple[PyTree, PyTree]:
    """Where `obs` and `next_obs` are real, with None for each leaf if nothing is padded."""
    if ts.obs_mask is None:
        nothing = jax.tree.map(lambda _: None, ts.obs)
        return nothing, nothing

    # After an autoreset `obs_mask` is the new episode's, and the last observation has none.
    def last(x: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
        return (before & after) | (x != jnp.zeros_like(x))

    before = ts.obs_mask if rows.shown is None else rows.shown[1]
    at_end = jax.tree.map(last, ts.next_obs, before, ts.obs_mask)
    return ts.obs_mask, trees.where(ts.first, at_end, ts.obs_mask)


def _shows_same_frame(ts: VecTimeStep) -> jax.Array:
    """Where a life was lost, and the next starts on the very observation that ended it."""
    same = ts.done & ~ts.episode_done
    for a, b in zip(jax.tree.leaves(ts.obs), jax.tree.leaves(ts.next_obs), strict=True):
        same &= (a == b).all(axis=tuple(range(1, a.ndim)))
    return same


def _unpack(stats: Any, kind: str) -> list[PyTree]:
    """The mean, variance and count. A checkpoint read without a target gives plain dicts."""
    fields = vars(stats) if isinstance(stats, Statistics | Moments) else stats
    if isinstance(fields, Mapping) and fields.get(kind) is not None:
        return _unpack(fields[kind], kind)
    if not isinstance(fields, Mapping) or fields.keys() != {"mean", "var", "count"}:
        raise UsageError(
            f"stats is a {type(stats).__name__} with no {kind} statistics. Pass what "
            "wrappers.statistics(state) gives for a batch with this normaliser, or a Moments."
        )
    return [fields["mean"], fields["var"], fields["count"]]


def _as_moments(path: str, leaf: Space[Any], *given: Any) -> Any:
    if not isinstance(leaf, Box):
        return None
    # NumPy copies belong to no mesh, and outlive a donated state.
    mean, var, count = (x if trees.is_traced(x) else np.array(x) for x in given)
    is_numeric = all(x.dtype.kind in "iuf" for x in (mean, var, count))
    if not is_numeric or {mean.shape, var.shape, count.shape or leaf.shape} != {leaf.shape}:
        raise UsageError(
            f"{path} has the mean {trees.describe(mean)}, var {trees.describe(var)} and count "
            f"{trees.describe(count)}, but one env's value has shape {leaf.shape}. Use the "
            "statistics of the same env, under the same wrappers."
        )
    if trees.is_traced(given):
        return mean, var, count
    if not all(np.isfinite(x).all() for x in (mean, var, count)) or min(var.min(), count.min()) < 0:
        raise UsageError(f"{path} must be finite, with no negative var or count.")
    return mean, var, count.astype(float)
