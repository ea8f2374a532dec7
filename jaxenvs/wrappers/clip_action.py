"""`ClipAction`: continuous actions, kept within their bounds."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.box_action import BoxAction


class ClipAction(BoxAction):
    """Clips continuous actions to each env's bounds. Its own action space is unbounded.

    An infinite action is not clipped: like NaN, it is a fault.

    Args:
        envs: a batch with a `Box` of floats among its actions.

    Examples:
        >>> import jaxenvs
        >>> ClipAction(jaxenvs.make_vec("Pendulum-v1")).single_action_space
        Box(-inf, inf, (1,), float32)
    """

    def __init__(self, envs: VecEnv) -> None:
        super().__init__(envs, -np.inf, np.inf)

    def _convert(self, action: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        return jnp.clip(action, low, high)
