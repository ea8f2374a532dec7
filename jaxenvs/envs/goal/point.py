"""What the two point-mass tasks share: the motor, and the reward for nearing a goal."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, Float

from jaxenvs.core.env import State, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.goal import GoalEnv
from jaxenvs.render.canvas import BLUE, GREEN, MINT, Canvas

Point: TypeAlias = Float[Array, " 2"]  # An x and a y.


class PointEnv(GoalEnv[State]):
    """A point in the plane, whose position is its achieved goal. Velocities are shares of `speed`.

    Attributes:
        reward_type: "sparse" pays 0 within `goal_radius` of the goal and -1 elsewhere. "dense"
            pays minus the distance.
        goal_radius: the distance within which the goal counts as reached.
        speed: the most that the point moves along each axis in a step.
        inertia: the share of its velocity that the point keeps, from 0 to 1.
    """

    reward_type: str = static("sparse")
    goal_radius: float = 0.1
    speed: float = 0.1
    inertia: float = 0.5

    def __post_init__(self) -> None:
        if self.reward_type not in ("sparse", "dense"):
            raise UsageError(f"reward_type must be 'sparse' or 'dense', not {self.reward_type!r}.")

    @property
    def action_space(self) -> Box:
        return Box(-1, 1, (2,), np.float32)

    def compute_reward(
        self, achieved_goal: Point, desired_goal: Point, info: Mapping[str, Any]
    ) -> Float[Array, ""]:
        if self.reward_type == "sparse":
            return self._is_success(achieved_goal, desired_goal).astype(jnp.float32) - 1
        squared = jnp.sum((achieved_goal - desired_goal) ** 2)
        # Hindsight often gives a distance of exactly 0, where a bare root has no gradient.
        return jnp.where(squared == 0, 0, -jnp.sqrt(jnp.where(squared == 0, 1, squared)))

    def _is_success(self, achieved_goal: Point, desired_goal: Point) -> jax.Array:
        return jnp.sum((achieved_goal - desired_goal) ** 2) <= jnp.float32(self.goal_radius) ** 2

    def _accelerate(self, velocity: Point, action: Point) -> Point:
        inertia, push = jnp.float32(self.inertia), jnp.asarray(action, jnp.float32)
        return jnp.clip(inertia * velocity + (1 - inertia) * jnp.clip(push, -1, 1), -1, 1)

    def _draw(self, canvas: Canvas, state: Any, radius: float) -> np.ndarray:
        """Add the goal, and the point with a tail that shows its velocity."""
        position, velocity = np.asarray(state.position), np.asarray(state.velocity)
        canvas.circle(state.goal, self.goal_radius, MINT)
        canvas.ring(state.goal, self.goal_radius, radius / 4, GREEN)
        canvas.line([position, position - 2.5 * radius * velocity], radius, BLUE, opacity=0.35)
        canvas.circle(position, radius, BLUE)
        return canvas.image
