"""`NormalizeObservation`: observations with zero mean and unit variance."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Space
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.errors import UsageError
from jaxenvs.core.spaces import leaves_of, map_leaves
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.moments import Moments, Statistics
from jaxenvs.wrappers.normalizer import Normalizer, float_for
from jaxenvs.wrappers.protocol import Memory, Transformation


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

    Examples:
        >>> import jaxenvs
        >>> envs = NormalizeObservation(jaxenvs.make_vec("CartPole-v1", 8))
        >>> state, ts = envs.reset(jax.random.key(0))
        >>> jaxenvs.wrappers.statistics(state).observation.mean.shape
        (4,)
    """

    _kind = "observation"

    def __init__(
        self,
        envs: VecEnv,
        stats: Statistics | Moments | None = None,
        *,
        keep_learning: bool = False,
        epsilon: float = 1e-8,
        clip: float | None = None,
    ) -> None:
        super().__init__(envs, stats, keep_learning, epsilon, clip)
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
        return Transformation(self._start, on_timesteps=self._observe, keeps_shown=self._learns)

    def _start(self, keys: jax.Array, ts: VecTimeStep) -> Memory:
        return Memory(shared=self._first_tally(self._learns and ts.obs_mask is not None))

    def _observe(
        self, memory: Memory, ts: VecTimeStep, moved: jax.Array
    ) -> tuple[Memory, VecTimeStep]:
        shared, (mask, next_mask) = memory.shared, _masks(ts, memory)
        if self._learns:
            is_sound = ts.fault == 0
            stepped, started = ts.valid & is_sound, moved & ts.first & is_sound
            if self.has_lives:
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
        return memory._replace(shared=shared), ts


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
