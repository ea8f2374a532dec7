"""MountainCarContinuous-v0."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, Float

from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.classic.valley import CarState, Valley


class MountainCarContinuous(Valley):
    """Rock a weak car up out of a valley, using little fuel.

    - Observation: float32 `[2]`: position and velocity.
    - Action: float32 `[1]`: the throttle, clipped to within 1 of zero.
    - Reward: `-0.1 action²`, charged on the unclipped action, and 100 at the goal.
    - Start: at rest, uniform between -0.6 and -0.4.
    - Ends: terminates at `goal_position`. The id's limit is 999.

    Attributes:
        power: the velocity that a step at full throttle adds.
    """

    goal_position: float = 0.45
    power: float = 0.0015

    @property
    def action_space(self) -> Box:
        return Box(-1, 1, (1,), np.float32)

    def step(self, state: CarState, action: Float[Array, " 1"]) -> tuple[CarState, TimeStep]:
        state, arrived = self._drive(state, jnp.clip(action[0], -1, 1) * self.power)
        reward = jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2
        return state, TimeStep(obs=jnp.stack(state), reward=reward, terminated=arrived)
