"""MountainCar-v0."""

import jax.numpy as jnp
from gymnasium.spaces import Discrete
from jaxtyping import Array, Int

from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.classic.valley import CarState, Valley


class MountainCar(Valley):
    """Rock a weak car up out of a valley.

    - Observation: float32 `[2]`: position and velocity.
    - Action: 0 drives left, 1 coasts, 2 drives right.
    - Reward: -1 for each step.
    - Start: at rest, uniform between -0.6 and -0.4.
    - Ends: terminates at `goal_position`. The id's limit is 200.

    Attributes:
        force: the velocity that a step of driving adds.
    """

    force: float = 0.001

    @property
    def action_space(self) -> Discrete:
        return Discrete(3)

    def step(self, state: CarState, action: Int[Array, ""]) -> tuple[CarState, TimeStep]:
        state, arrived = self._drive(state, (jnp.float32(action) - 1) * self.force)
        return state, TimeStep(obs=jnp.stack(state), reward=-1.0, terminated=arrived)
