"""The valley that both mountain cars drive in (Moore 1990)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.classic import drawing
from jaxenvs.numerics.threefry import uniform
from jaxenvs.numerics.trig import cos


class CarState(NamedTuple):
    """The car's horizontal position and velocity."""

    position: Float[Array, ""]
    velocity: Float[Array, ""]


class Valley(Env[CarState]):
    """A car on the curve `sin(3 position)`, with a wall on the left and a goal on the right.

    Attributes:
        gravity: the velocity that the steepest slope takes away in a step.
        goal_velocity: the least velocity with which reaching `goal_position` counts.
        min_position: the wall's position; `max_position` is the other end.
        max_speed: the bound on the velocity.
    """

    gravity: float = 0.0025
    goal_position: float = 0.5
    goal_velocity: float = 0.0
    min_position: float = static(-1.2)
    max_position: float = static(0.6)
    max_speed: float = static(0.07)

    @property
    def observation_space(self) -> Box:
        low, high = (self.min_position, -self.max_speed), (self.max_position, self.max_speed)
        return Box(np.array(low, np.float32), np.array(high, np.float32))

    def reset(self, key: PRNGKeyArray) -> tuple[CarState, TimeStep]:
        state = CarState(uniform(key, (), -0.6, -0.4), jnp.float32(0))
        return state, TimeStep(obs=jnp.stack(state))

    def render(self, state: CarState) -> UInt8[np.ndarray, "height width 3"]:
        position, goal = float(state.position), float(self.goal_position)
        return drawing.mountain_car(position, self.min_position, self.max_position, goal)

    def _drive(self, state: CarState, thrust: jax.Array) -> tuple[CarState, jax.Array]:
        """The next state, and whether it is at the goal."""
        velocity = state.velocity + thrust - self.gravity * cos(3 * state.position)
        velocity = jnp.clip(velocity, -self.max_speed, self.max_speed)
        position = jnp.clip(state.position + velocity, self.min_position, self.max_position)
        velocity = jnp.where((position <= self.min_position) & (velocity < 0), 0, velocity)
        arrived = (position >= self.goal_position) & (velocity >= self.goal_velocity)
        return CarState(position, velocity), arrived
