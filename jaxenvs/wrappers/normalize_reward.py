"""`NormalizeReward`: rewards on a scale that suits a critic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Space

from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.arguments import real_number
from jaxenvs.wrappers.moments import Moments, Statistics
from jaxenvs.wrappers.normalizer import Normalizer
from jaxenvs.wrappers.protocol import Memory, Transformation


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
    """

    _kind = "reward"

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
        super().__init__(envs, stats, keep_learning, epsilon, clip)
        self._gamma = real_number("gamma", gamma, 0, 1)

    def _space_of_values(self) -> Space[Any]:
        return Box(-np.inf, np.inf, (), np.float32)

    def derive_capabilities(self, inner: Capabilities) -> Capabilities:
        return super().derive_capabilities(inner).with_other_rewards(type(self).__name__)

    def _transformation(self) -> Transformation:
        return Transformation(self._start, on_timesteps=self._observe)

    def _start(self, keys: jax.Array, ts: VecTimeStep) -> Memory:
        return Memory(jnp.zeros_like(ts.reward), self._first_tally())

    def _observe(
        self, memory: Memory, ts: VecTimeStep, moved: jax.Array
    ) -> tuple[Memory, VecTimeStep]:
        shared, counts = memory.shared, ts.valid & (ts.fault == 0)
        discounted = jnp.asarray(self._gamma, jnp.float32) * memory.per_env + ts.reward
        returns = jnp.where(counts, discounted, memory.per_env)
        if self._learns:
            shared = shared.replace(parts=shared.parts.update([(returns, counts)], self.mesh))
        else:
            shared = self._first_tally()
        part = shared.parts
        # With no spread beyond rounding, as after one step, epsilon alone would set the scale.
        has_spread = ~(part.var.value <= (1e-6 * part.mean.value) ** 2)
        reward = ts.reward / jnp.where(has_spread, part.deviation(self._epsilon), 1)
        memory = Memory(jnp.where(ts.first, 0, returns), shared)
        return memory, ts.replace(reward=self._limit(reward))
