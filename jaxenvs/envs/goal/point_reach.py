"""PointReach-v0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict
from jaxtyping import PRNGKeyArray, UInt8

from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.goal.point import Point, PointEnv
from jaxenvs.numerics.threefry import uniform
from jaxenvs.render.canvas import INK, PAPER, Canvas


class PointReachState(NamedTuple):
    """The point, and where it should be."""

    position: Point
    velocity: Point
    goal: Point


class PointReach(PointEnv[PointReachState]):
    """Steer a point to a goal in the square from -1 to 1, and keep it there.

    - Observation: float32 `[4]`, the position and velocity; and the goals, float32 `[2]`.
    - Action: float32 `[2]`: the velocity to approach, clipped to 1. A wall stops the point.
    - Reward: 0 within `goal_radius` of the goal, else -1; with `reward_type="dense"`, minus the
      distance. The info's `is_success` says whether the point is within the radius.
    - Start: at rest. The position and the goal are uniform over the square.
    - Ends: never terminates. The id's limit is 50.
    """

    @property
    def observation_space(self) -> Dict:
        sizes = {"observation": 4, "achieved_goal": 2, "desired_goal": 2}
        return Dict({key: Box(-1, 1, (size,), np.float32) for key, size in sizes.items()})

    def reset(self, key: PRNGKeyArray) -> tuple[PointReachState, TimeStep]:
        position, goal = uniform(key, (2, 2), -1.0, 1.0)
        state = PointReachState(position, jnp.zeros(2, jnp.float32), goal)
        return state, TimeStep(obs=_observe(state))

    def step(self, state: PointReachState, action: Point) -> tuple[PointReachState, TimeStep]:
        velocity = self._accelerate(state.velocity, action)
        free = state.position + jnp.float32(self.speed) * velocity
        position = jnp.clip(free, -1, 1)
        state = PointReachState(position, jnp.where(jnp.abs(free) > 1, 0, velocity), state.goal)
        info = {"is_success": self._is_success(position, state.goal)}
        reward = self.compute_reward(position, state.goal, info)
        return state, TimeStep(_observe(state), reward, info=info)

    def render(self, state: PointReachState) -> UInt8[np.ndarray, "height width 3"]:
        canvas = Canvas(x=(-1.15, 1.15), y=(-1.15, 1.15), width=320, background=INK)
        canvas.rect((0, 0), (2.1, 2.1), PAPER, rounding=0.05)
        return self._draw(canvas, state, radius=0.05)


def _observe(state: PointReachState) -> dict[str, jax.Array]:
    return {
        "observation": jnp.concatenate([state.position, state.velocity]),
        "achieved_goal": state.position,
        "desired_goal": state.goal,
    }
