"""Pendulum-v1."""

import math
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
from jaxenvs.numerics.trig import cos, sin, wrap_angle


class PendulumState(NamedTuple):
    """The angle from upright, within half a turn, and its velocity."""

    theta: Float[Array, ""]
    theta_dot: Float[Array, ""]


class Pendulum(Env[PendulumState]):
    """Swing a rod upright and hold it there, with a motor too weak to lift it.

    - Observation: float32 `[3]`: the angle's cosine and sine, and its velocity.
    - Action: float32 `[1]`: a torque, clipped to `max_torque`.
    - Reward: `-(angle² + 0.1 velocity² + 0.001 torque²)`, before the step.
    - Start: any angle, with a velocity uniform within 1 of zero.
    - Ends: never terminates. The id's limit is 200.

    Attributes:
        g: the acceleration of gravity.
        m: the rod's mass.
        l: its length.
        dt: the seconds in a step.
        max_speed: the bound on the velocity.
    """

    g: float = 10.0
    m: float = 1.0
    l: float = 1.0  # noqa: E741 (Gymnasium's name)
    dt: float = 0.05
    max_speed: float = static(8.0)
    max_torque: float = static(2.0)

    @property
    def observation_space(self) -> Box:
        high = np.array([1, 1, self.max_speed], np.float32)
        return Box(-high, high)

    @property
    def action_space(self) -> Box:
        return Box(-self.max_torque, self.max_torque, (1,), np.float32)

    def reset(self, key: PRNGKeyArray) -> tuple[PendulumState, TimeStep]:
        half_turns, theta_dot = uniform(key, (2,), -1.0, 1.0)
        state = PendulumState(math.pi * half_turns, theta_dot)
        return state, TimeStep(obs=_observe(state))

    def step(
        self, state: PendulumState, action: Float[Array, " 1"]
    ) -> tuple[PendulumState, TimeStep]:
        theta, theta_dot = state
        torque = jnp.clip(action[0], -self.max_torque, self.max_torque)
        cost = wrap_angle(theta) ** 2 + 0.1 * theta_dot**2 + 0.001 * torque**2

        theta_acc = 3 * self.g / (2 * self.l) * sin(theta) + 3 / (self.m * self.l**2) * torque
        theta_dot = jnp.clip(theta_dot + self.dt * theta_acc, -self.max_speed, self.max_speed)
        # Wrapped, since float32 would lose precision as the turns add up.
        state = PendulumState(wrap_angle(theta + self.dt * theta_dot), theta_dot)
        return state, TimeStep(obs=_observe(state), reward=-cost)

    def render(self, state: PendulumState) -> UInt8[np.ndarray, "height width 3"]:
        return drawing.pendulum(float(state.theta))


def _observe(state: PendulumState) -> jax.Array:
    return jnp.stack([cos(state.theta), sin(state.theta), state.theta_dot])
