"""CartPole-v1 (Barto, Sutton and Anderson 1983)."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.classic import drawing
from jaxenvs.numerics.threefry import uniform
from jaxenvs.numerics.trig import cos, sin


class CartPoleState(NamedTuple):
    """The cart's position and the pole's angle from upright, with their velocities."""

    x: Float[Array, ""]
    x_dot: Float[Array, ""]
    theta: Float[Array, ""]
    theta_dot: Float[Array, ""]


class CartPole(Env[CartPoleState]):
    """Keep a pole upright by pushing the cart that it stands on.

    - Observation: float32 `[4]`: x, its velocity, the angle, its velocity.
    - Action: 0 pushes left, 1 pushes right.
    - Reward: 1 for each step, the last too. With `sutton_barto_reward`, 0, and -1 for the fall.
    - Start: each value uniform within 0.05 of zero.
    - Ends: terminates past `x_threshold` or `theta_threshold_radians`. The id's limit is 500.

    Attributes:
        gravity: its acceleration.
        masscart: the cart's mass.
        masspole: the pole's mass.
        length: half of the pole's length.
        force_mag: the force of a push.
        tau: the seconds in a step.
    """

    gravity: float = 9.8
    masscart: float = 1.0
    masspole: float = 0.1
    length: float = 0.5
    force_mag: float = 10.0
    tau: float = 0.02
    x_threshold: float = static(2.4)
    theta_threshold_radians: float = static(math.radians(12))
    sutton_barto_reward: bool = static(False)

    @property
    def observation_space(self) -> Box:
        high = np.array(
            [2 * self.x_threshold, np.inf, 2 * self.theta_threshold_radians, np.inf], np.float32
        )
        return Box(-high, high)

    @property
    def action_space(self) -> Discrete:
        return Discrete(2)

    def reset(self, key: PRNGKeyArray) -> tuple[CartPoleState, TimeStep]:
        state = CartPoleState(*uniform(key, (4,), -0.05, 0.05))
        return state, TimeStep(obs=jnp.stack(state))

    def step(self, state: CartPoleState, action: Int[Array, ""]) -> tuple[CartPoleState, TimeStep]:
        x, x_dot, theta, theta_dot = state
        force = jnp.where(action == 1, self.force_mag, -self.force_mag)
        mass = self.masscart + self.masspole
        moment = self.masspole * self.length
        sine, cosine = sin(theta), cos(theta)

        push = (force + moment * theta_dot**2 * sine) / mass
        inertia = self.length * (4 / 3 - self.masspole * cosine**2 / mass)
        theta_acc = (self.gravity * sine - cosine * push) / inertia
        x_acc = push - moment * theta_acc * cosine / mass

        state = CartPoleState(
            x=x + self.tau * x_dot,
            x_dot=x_dot + self.tau * x_acc,
            theta=theta + self.tau * theta_dot,
            theta_dot=theta_dot + self.tau * theta_acc,
        )
        fell = (abs(state.x) > self.x_threshold) | (abs(state.theta) > self.theta_threshold_radians)
        reward = jnp.where(fell, -1.0, 0.0) if self.sutton_barto_reward else 1.0
        return state, TimeStep(obs=jnp.stack(state), reward=reward, terminated=fell)

    def render(self, state: CartPoleState) -> UInt8[np.ndarray, "height width 3"]:
        pole_length = 2 * float(self.length)
        return drawing.cartpole(float(state.x), float(state.theta), pole_length, self.x_threshold)
