"""`TransformReward`: a caller's function of one reward."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float32, PyTree

from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers import changes
from jaxenvs.wrappers.arguments import try_out
from jaxenvs.wrappers.wrapper import Wrapper


class TransformReward(Wrapper):
    """Applies `fn` to each real reward. The totals stay raw.

    Args:
        envs: the batch.
        fn: a JAX function of one scalar, such as `jnp.sign`.
    """

    per_agent = True

    def __init__(self, envs: VecEnv, fn: Callable[[Float32[Array, ""]], ArrayLike]) -> None:
        super().__init__(envs)
        self._fn = fn
        try_out("TransformReward", fn, self._apply, jax.ShapeDtypeStruct((), np.float32))

    def derive_capabilities(self, inner: Capabilities) -> Capabilities:
        return inner.with_other_rewards(type(self).__name__)

    def _apply(self, reward: jax.Array) -> jax.Array:
        return changes.as_reward(self._fn(reward), reward, "TransformReward's fn")

    def on_timestep(self, memory: PyTree, ts: VecTimeStep) -> tuple[PyTree, VecTimeStep]:
        return memory, ts.replace(reward=self._apply(ts.reward))
