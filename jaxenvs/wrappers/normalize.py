"""`NormalizeObservation` and `NormalizeReward`: values scaled by their running moments."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Space
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.conform import real_number
from jaxenvs.core.errors import UsageError
from jaxenvs.core.spaces import leaves_of, map_leaves
from jaxenvs.core.state_dicts import in_words
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.hooks import Memory, Transformation
from jaxenvs.wrappers.moments import Moments, Running, Statistics, Tally
from jaxenvs.wrappers.wrapper import Wrapper

AxisName = Hashable | tuple[Hashable, ...] | None


class Normalizer(Wrapper):
    """Scales values of one space by their running moments."""

    per_agent = True
    # Statistics that are being learnt come from the checkpoint.
    _not_settings = ("_axis_names", "_fields", "_given", "_keeps_raw", "_kind", "_space")
    _kind: str  # Its field in `Statistics`.
    _fields: tuple[str, ...]  # Those of a time step that it scales.
    _keeps_raw: tuple[str, ...] = ()

    def __init__(
        self,
        envs: VecEnv,
        stats: Statistics | Moments | None,
        keep_learning: bool,
        epsilon: float,
        clip: float | None,
        axis_name: AxisName,
    ) -> None:
        self._learns = stats is None or bool(keep_learning)
        super().__init__(envs)
        if self._learns and envs.agents is None and not self._has_overrides:
            self._keeps_raw = self._fields  # For replay, which takes one agent's rows.
        names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        self._axis_names = names if self._learns and axis_name is not None else ()
        self._epsilon = real_number("epsilon", epsilon, 0, may_be_traced=True)
        self._clip = None if clip is None else real_number("clip", clip, 0, may_be_traced=True)
        self._space = space = self._space_of_values()
        if stats is None:
            self._given = spaces.map_space(
                lambda _, leaf: (np.zeros(leaf.shape), np.ones(leaf.shape), np.zeros(())), space
            )
        else:
            self._given = self._moments_in(stats)

    def _moments_in(self, stats: object) -> PyTree:
        return spaces.map_space(_as_moments, self._space, *_unpack(stats, self._kind), path="stats")

    def _scaler(self, stats: object) -> Callable[..., PyTree]:
        """What this wrapper would do to a vector of values, if it were frozen at `stats`."""
        return functools.partial(self._scaled, self._tally_of(self._moments_in(stats)).parts)

    def _scaled(self, parts: PyTree, values: PyTree, mask: PyTree = None) -> PyTree:
        raise NotImplementedError

    def _space_of_values(self) -> Space[Any]:
        raise NotImplementedError

    def derive_capabilities(self, inner: Capabilities) -> Capabilities:
        return inner.replace(is_learning=inner.is_learning or self._learns)

    def _settings(self) -> dict[str, str]:
        frozen = {} if self._learns else {f"the frozen {self._kind} stats": in_words(self._given)}
        return super()._settings() | frozen

    def _tally_of(self, moments: PyTree, counts_elements: bool = False) -> Tally:
        def start(_: str, leaf: Space[Any], given: Any) -> Running | None:
            if not isinstance(leaf, Box):
                return None
            mean, var, count = given
            count = jnp.broadcast_to(count, leaf.shape) if counts_elements else count
            return Running.starting_at(mean, var, count, float_for(leaf))

        return Tally(spaces.map_space(start, self._space, moments), self._kind)

    def _pooled_axes(self) -> tuple[Hashable, ...]:
        try:
            jax.lax.psum(1, self._axis_names)
        except NameError:
            raise UsageError(
                f"{type(self).__name__} pools over the axis_name {self._axis_names}, but this call "
                "is under no such axis. Map reset and step alike, as in jax.vmap(envs.reset, "
                f"axis_name={self._axis_names[0]!r})."
            ) from None
        return (*(self.mesh.axis_names if self.mesh else ()), *self._axis_names)

    def _limit(self, x: jax.Array) -> jax.Array:
        if self._clip is None:
            return x
        clip = jnp.asarray(self._clip, x.dtype)
        return jnp.where(jnp.isinf(x), x, jnp.clip(x, -clip, clip))


def float_for(leaf: Space[Any]) -> np.dtype[Any]:
    """The dtype of a normalised value."""
    dtype = spaces.dtype_of(leaf)
    return dtype if dtype == np.float64 else np.dtype(np.float32)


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


class NormalizeObservation(Normalizer):
    """Gives `(obs - mean) / sqrt(var + epsilon)` for each `Box` in the observation, as floats.

    All envs share the statistics, which `reset` starts afresh. They count each real observation
    once, the first and last of an episode included, and skip padding and faulted rows.

    Args:
        envs: the batch.
        stats: what `statistics(state)` gave. The wrapper is then frozen.
        keep_learning: start from `stats` instead of freezing them.
        epsilon: added to the variance.
        clip: if given, results are clipped to `[-clip, clip]`.
        axis_name: that of your own `pmap`, `vmap` or `shard_map`, to pool the statistics over it.
            `reset` and `step` must then run under it.

    Examples:
        >>> import jaxenvs
        >>> envs = NormalizeObservation(jaxenvs.make_vec("CartPole-v1", 8))
        >>> state, ts = envs.reset(jax.random.key(0))
        >>> jaxenvs.wrappers.statistics(state).observation.mean.shape
        (4,)
    """

    _kind, _fields = "observation", ("obs", "next_obs")

    def __init__(
        self,
        envs: VecEnv,
        stats: Statistics | Moments | None = None,
        *,
        keep_learning: bool = False,
        epsilon: float = 1e-8,
        clip: float | None = None,
        axis_name: AxisName = None,
    ) -> None:
        super().__init__(envs, stats, keep_learning, epsilon, clip, axis_name)
        bound = self._clip if isinstance(self._clip, float) else np.inf

        def normalized(leaf: Any) -> Space[Any]:
            if not isinstance(leaf, Box):
                return leaf
            return Box(-bound, bound, leaf.shape, float_for(leaf).type)

        self.single_observation_space = map_leaves(normalized, self._space)

    def _space_of_values(self) -> Space[Any]:
        space = self.envs.single_observation_space
        if not any(isinstance(leaf, Box) for leaf in leaves_of(space)):
            raise UsageError(
                f"NormalizeObservation needs a Box, but {self.envs!r} has the observations "
                f"{space}. FlattenObservation makes them one-hot vectors."
            )
        return space

    def derive_capabilities(self, inner: Capabilities) -> Capabilities:
        own = super().derive_capabilities(inner).with_other_goals(type(self).__name__)
        return own.replace(stacked_frames=1)  # Each place in a stack has its own statistics.

    def _transformation(self) -> Transformation:
        return Transformation(
            self._start, None, self._observe, keeps_shown=self._learns, keeps_raw=self._keeps_raw
        )

    def _start(self, keys: jax.Array, ts: VecTimeStep) -> Memory:
        return Memory(shared=self._tally_of(self._given, self._learns and ts.obs_mask is not None))

    def _observe(
        self, memory: Memory, ts: VecTimeStep, updated: jax.Array
    ) -> tuple[Memory, VecTimeStep]:
        shared, (mask, next_mask) = memory.shared, _masks(ts, memory)
        if self._learns:
            is_sound = ts.fault == 0
            stepped, started = ts.valid & is_sound, updated & ts.first & is_sound
            if self.has_lives:
                started &= ~_shows_same_frame(ts)

            def update(_: str, leaf: Any, part: Any, obs: Any, real: Any, *after: Any) -> Any:
                if part is None:
                    return None
                next_obs, next_real = after
                samples = [(obs, _both(started, real)), (next_obs, _both(stepped, next_real))]
                return part.update(samples, self._pooled_axes())

            values = shared.parts, ts.obs, mask, ts.next_obs, next_mask
            shared = shared.replace(parts=spaces.map_space(update, self._space, *values))
        else:
            shared = self._tally_of(self._given)
        scaled = functools.partial(self._scaled, shared.parts)
        ts = ts.replace(obs=scaled(ts.obs, mask), next_obs=scaled(ts.next_obs, next_mask))
        return memory._replace(shared=shared), ts

    def _scaled(self, parts: PyTree, values: PyTree, mask: PyTree = None) -> PyTree:
        def normalize(_: str, leaf: Any, part: Any, x: jax.Array, real: Any) -> jax.Array:
            if part is None:
                return x
            x = self._limit(part.center(x) / part.deviation(self._epsilon)[None])
            return x if real is None else jnp.where(real, x, 0)

        mask = jax.tree.map(lambda _: None, values) if mask is None else mask
        return spaces.map_space(normalize, self._space, parts, values, mask)


def _both(rows: jax.Array, elements: jax.Array | None) -> jax.Array:
    return rows if elements is None else trees.expand_like(rows, elements) & elements


def _masks(ts: VecTimeStep, memory: Memory) -> tuple[PyTree, PyTree]:
    """Where `obs` and `next_obs` are real, with None for each leaf if nothing is padded."""
    if ts.obs_mask is None:
        nothing = jax.tree.map(lambda _: None, ts.obs)
        return nothing, nothing

    # After an autoreset `obs_mask` is the new episode's, and the last observation has none.
    def last(x: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
        return (before & after) | (x != jnp.zeros_like(x))

    before = ts.obs_mask if memory.shown is None else memory.shown[1]
    at_end = jax.tree.map(last, ts.next_obs, before, ts.obs_mask)
    return ts.obs_mask, trees.where(ts.first, at_end, ts.obs_mask)


def _shows_same_frame(ts: VecTimeStep) -> jax.Array:
    """Where a life was lost, and the next starts on the very observation that ended it."""
    same = ts.done & ~ts.episode_done
    for a, b in zip(jax.tree.leaves(ts.obs), jax.tree.leaves(ts.next_obs), strict=True):
        same &= (a == b).all(axis=tuple(range(1, a.ndim)))
    return same


class NormalizeReward(Normalizer):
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
        axis_name: that of your own `pmap`, `vmap` or `shard_map`, to pool the statistics over it.
            `reset` and `step` must then run under it.
    """

    _kind, _fields = "reward", ("reward",)

    def __init__(
        self,
        envs: VecEnv,
        gamma: float = 0.99,
        *,
        stats: Statistics | Moments | None = None,
        keep_learning: bool = False,
        epsilon: float = 1e-8,
        clip: float | None = None,
        axis_name: AxisName = None,
    ) -> None:
        super().__init__(envs, stats, keep_learning, epsilon, clip, axis_name)
        self._gamma = real_number("gamma", gamma, 0, 1, may_be_traced=True)

    def _space_of_values(self) -> Space[Any]:
        return Box(-np.inf, np.inf, (), np.float32)

    def derive_capabilities(self, inner: Capabilities) -> Capabilities:
        return super().derive_capabilities(inner).with_other_rewards(type(self).__name__)

    def _transformation(self) -> Transformation:
        return Transformation(self._start, on_timesteps=self._observe, keeps_raw=self._keeps_raw)

    def _start(self, keys: jax.Array, ts: VecTimeStep) -> Memory:
        return Memory(jnp.zeros_like(ts.reward), self._tally_of(self._given))

    def _observe(
        self, memory: Memory, ts: VecTimeStep, updated: jax.Array
    ) -> tuple[Memory, VecTimeStep]:
        shared, counts = memory.shared, ts.valid & (ts.fault == 0)
        discounted = jnp.asarray(self._gamma, jnp.float32) * memory.per_env + ts.reward
        returns = jnp.where(counts, discounted, memory.per_env)
        if self._learns:
            shared = shared.replace(
                parts=shared.parts.update([(returns, counts)], self._pooled_axes())
            )
        else:
            shared = self._tally_of(self._given)
        memory = Memory(jnp.where(ts.first, 0, returns), shared)
        return memory, ts.replace(reward=self._scaled(shared.parts, ts.reward))

    def _scaled(self, parts: PyTree, values: PyTree, mask: PyTree = None) -> PyTree:
        # With no spread beyond rounding, as after one step, epsilon alone would set the scale.
        has_spread = ~(parts.var.value <= (1e-6 * parts.mean.value) ** 2)
        return self._limit(values / jnp.where(has_spread, parts.deviation(self._epsilon), 1))
