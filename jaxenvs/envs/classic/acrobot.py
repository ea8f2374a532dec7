"""Acrobot-v1 (Sutton 1996, with the equations of Sutton and Barto's book)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.classic import drawing
from jaxenvs.numerics.threefry import uniform
from jaxenvs.numerics.trig import cos, sin, wrap_angle


class AcrobotState(NamedTuple):
    """The first link's angle from hanging, the second's from the first, and their velocities."""

    theta1: Float[Array, ""]
    theta2: Float[Array, ""]
    theta1_dot: Float[Array, ""]
    theta2_dot: Float[Array, ""]


class Acrobot(Env[AcrobotState]):
    """Swing the tip of a two-link chain above a line, with a motor at the middle joint.

    - Observation: float32 `[6]`: each angle's cosine and sine, then both velocities.
    - Action: 0, 1 or 2, for a torque of -1, 0 or 1.
    - Reward: -1 for each step, but 0 for the one that reaches the line.
    - Start: each angle and velocity uniform within 0.1 of zero.
    - Ends: terminates with the tip one link above the pivot. The id's limit is 500.

    Attributes:
        gravity: its acceleration.
        link_length_1: the first link's length.
        link_mass_1: the first link's mass; `link_mass_2` is the second's.
        link_com_pos_1: from the first link's joint to its centre of mass; also `link_com_pos_2`.
        link_moi: each link's moment of inertia.
        dt: the seconds in a step.
        max_vel_1: the bound on the first joint's velocity; `max_vel_2` is the second's.
    """

    gravity: float = 9.8
    link_length_1: float = 1.0
    link_mass_1: float = 1.0
    link_mass_2: float = 1.0
    link_com_pos_1: float = 0.5
    link_com_pos_2: float = 0.5
    link_moi: float = 1.0
    dt: float = 0.2
    max_vel_1: float = static(4 * math.pi)
    max_vel_2: float = static(9 * math.pi)

    @property
    def observation_space(self) -> Box:
        high = np.array([1, 1, 1, 1, self.max_vel_1, self.max_vel_2], np.float32)
        return Box(-high, high)

    @property
    def action_space(self) -> Discrete:
        return Discrete(3)

    def reset(self, key: PRNGKeyArray) -> tuple[AcrobotState, TimeStep]:
        state = AcrobotState(*uniform(key, (4,), -0.1, 0.1))
        return state, TimeStep(obs=_observe(state))

    def step(self, state: AcrobotState, action: Int[Array, ""]) -> tuple[AcrobotState, TimeStep]:
        moved = self._runge_kutta(state, torque=jnp.float32(action) - 1)
        state = AcrobotState(
            wrap_angle(moved.theta1),
            wrap_angle(moved.theta2),
            jnp.clip(moved.theta1_dot, -self.max_vel_1, self.max_vel_1),
            jnp.clip(moved.theta2_dot, -self.max_vel_2, self.max_vel_2),
        )
        obs = _observe(state)
        cos1, sin1, cos2, sin2 = obs[0], obs[1], obs[2], obs[3]
        reached = -cos1 - (cos1 * cos2 - sin1 * sin2) > 1
        reward = jnp.where(reached, 0.0, -1.0)
        return state, TimeStep(obs=obs, reward=reward, terminated=reached)

    def render(self, state: AcrobotState) -> UInt8[np.ndarray, "height width 3"]:
        return drawing.acrobot(float(state.theta1), float(state.theta2))

    def _runge_kutta(self, state: AcrobotState, torque: jax.Array) -> AcrobotState:
        def ahead(rates: AcrobotState, time: float) -> AcrobotState:
            return jax.tree.map(lambda value, rate: value + time * rate, state, rates)

        k1 = self._rates(state, torque)
        k2 = self._rates(ahead(k1, self.dt / 2), torque)
        k3 = self._rates(ahead(k2, self.dt / 2), torque)
        k4 = self._rates(ahead(k3, self.dt), torque)
        total = jax.tree.map(lambda a, b, c, d: a + 2 * b + 2 * c + d, k1, k2, k3, k4)
        return ahead(total, self.dt / 6)

    def _rates(self, state: AcrobotState, torque: jax.Array) -> AcrobotState:
        """The time derivative of the state."""
        theta1, theta2, theta1_dot, theta2_dot = state
        m1, m2, l1 = self.link_mass_1, self.link_mass_2, self.link_length_1
        c1, c2 = self.link_com_pos_1, self.link_com_pos_2
        along, across = m2 * l1 * c2 * cos(theta2), m2 * l1 * c2 * sin(theta2)

        # The mass matrix is [[d1, d2], [d2, d3]].
        d3 = m2 * c2**2 + self.link_moi
        d2 = d3 + along
        d1 = m1 * c1**2 + m2 * l1**2 + self.link_moi + d3 + 2 * along

        weight2 = m2 * c2 * self.gravity * sin(theta1 + theta2)
        weight1 = (m1 * c1 + m2 * l1) * self.gravity * sin(theta1) + weight2
        force1 = across * theta2_dot * (theta2_dot + 2 * theta1_dot) - weight1
        force2 = torque - across * theta1_dot**2 - weight2

        theta2_acc = (d1 * force2 - d2 * force1) / (d1 * d3 - d2**2)
        theta1_acc = (force1 - d2 * theta2_acc) / d1
        return AcrobotState(theta1_dot, theta2_dot, theta1_acc, theta2_acc)


def _observe(state: AcrobotState) -> jax.Array:
    theta1, theta2, theta1_dot, theta2_dot = state
    return jnp.stack([cos(theta1), sin(theta1), cos(theta2), sin(theta2), theta1_dot, theta2_dot])
