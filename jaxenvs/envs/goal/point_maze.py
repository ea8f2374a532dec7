"""PointMaze-v0."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, UInt8

from jaxenvs.core.env import static
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.goal.point import Point, PointEnv
from jaxenvs.numerics import varying
from jaxenvs.numerics.threefry import uniform
from jaxenvs.render.canvas import INK, Canvas

_DIRECTIONS = ((1, 0), (-1, 0), (0, 1), (0, -1))
_LONGEST_MOVE = 0.99  # In blocks. A longer one could jump a wall.
_Walk: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]  # The walls, the path, and its depth.


class PointMazeState(NamedTuple):
    """`walls[x, y]` is true if the block from `(x, y)` to `(x + 1, y + 1)` is solid."""

    position: Point
    velocity: Point
    goal: Point
    walls: Bool[Array, "side side"]


class PointMaze(PointEnv[PointMazeState]):
    """Steer a point through a maze that is new in every episode.

    The maze has `size` × `size` rooms, with exactly one path between any two. With its walls it
    is a grid of `2 * size + 1` blocks a side, and lengths are measured in blocks.

    - Observation: float32 `[4 + blocks]`: the position, the velocity, and `walls` flattened, with
      1 for a solid block; and the goals, float32 `[2]`.
    - Action: float32 `[2]`: the velocity to approach, clipped to 1. The point slides along walls.
    - Reward: 0 within `goal_radius` of the goal, else -1; with `reward_type="dense"`, minus the
      straight distance. The info's `is_success` says whether the point is within the radius.
    - Start: at rest, near the middle of a random room. The goal is near the middle of another.
    - Ends: terminates at the goal. The id's limit is 200.

    Attributes:
        size: the rooms along each side.
        walls: None, or the maze of every episode, as `dig` gives one. Its border counts as solid,
            and the start and the goal lie in rooms that are not. With fewer than two such rooms
            the position is NaN, which is a fault.
    """

    size: int = static(4)
    goal_radius: float = 0.45
    speed: float = 0.3
    walls: Bool[ArrayLike, "side side"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("size", self.size, minimum=2, maximum=100)

    @property
    def observation_space(self) -> Dict:
        side = 2 * self.size + 1
        low = np.array([0, 0, -1, -1] + [0] * side**2, np.float32)
        high = np.array([side, side, 1, 1] + [1] * side**2, np.float32)
        goals = {key: Box(0, side, (2,), np.float32) for key in ("achieved_goal", "desired_goal")}
        return Dict({"observation": Box(low, high), **goals})

    def compute_terminated(
        self, achieved_goal: Point, desired_goal: Point, info: Mapping[str, Any]
    ) -> Bool[Array, ""]:
        return self._is_success(achieved_goal, desired_goal)

    def dig(self, key: PRNGKeyArray) -> Bool[Array, "side side"]:
        """A random maze of this size, for `walls`.

        Args:
            key: decides the maze.
        """
        return _dig(as_key(key), self.size)

    def reset(self, key: PRNGKeyArray) -> tuple[PointMazeState, TimeStep]:
        maze_key, rooms_key, offset_key = jax.random.split(key, 3)
        preferences = uniform(rooms_key, (self.size**2,))
        if self.walls is None:
            walls = _dig(maze_key, self.size)
        else:
            walls = _enclosed(self.walls, self.size)
            preferences = jnp.where(walls[1::2, 1::2].ravel(), -1, preferences)
        _, rooms = jax.lax.top_k(preferences, 2)
        middles = 2 * jnp.stack(jnp.divmod(rooms, self.size), axis=1).astype(jnp.float32) + 1.5
        position, goal = middles + uniform(offset_key, (2, 2), -0.25, 0.25)
        if self.walls is not None:
            position = jnp.where(preferences[rooms[1]] < 0, jnp.nan, position)
        state = PointMazeState(position, jnp.zeros(2, jnp.float32), goal, walls)
        return state, TimeStep(obs=_observe(state))

    def step(self, state: PointMazeState, action: Point) -> tuple[PointMazeState, TimeStep]:
        position, velocity = state.position, self._accelerate(state.velocity, action)
        move = jnp.clip(jnp.float32(self.speed) * velocity, -_LONGEST_MOVE, _LONGEST_MOVE)
        for along in np.eye(2, dtype=bool):  # An axis at a time, so that no corner is cut.
            target = jnp.where(along, position + move, position)
            is_blocked = state.walls[tuple(target.astype(jnp.int32))]
            position = jnp.where(is_blocked, position, target)
            velocity = jnp.where(along & is_blocked, 0, velocity)
        state = state._replace(position=position, velocity=velocity)
        info = {"is_success": self._is_success(position, state.goal)}
        reward = self.compute_reward(position, state.goal, info)
        terminated = self.compute_terminated(position, state.goal, info)
        return state, TimeStep(_observe(state), reward, terminated, info=info)

    def render(self, state: PointMazeState) -> UInt8[np.ndarray, "height width 3"]:
        side = len(state.walls)
        # A whole number of pixels a block leaves no seams.
        canvas = Canvas(x=(0, side), y=(0, side), width=side * 2 * max(160 // side, 2))
        for corner in np.argwhere(np.asarray(state.walls)):
            canvas.rect(corner + 0.5, (1, 1), INK)
        return self._draw(canvas, state, radius=0.2)


def _enclosed(walls: ArrayLike, size: int) -> jax.Array:
    side, walls = 2 * size + 1, jnp.asarray(walls)
    if walls.shape != (side, side):
        raise UsageError(
            f"walls has the shape {walls.shape}, but a maze of size={size} needs {(side, side)}. "
            "Make the two agree."
        )
    return walls.astype(bool) | np.pad(
        np.zeros((side - 2, side - 2), bool), 1, constant_values=True
    )


def _dig(key: jax.Array, size: int) -> jax.Array:
    """The walls that a random depth-first walk leaves. Rooms are the blocks at odd coordinates."""
    side, directions = 2 * size + 1, jnp.asarray(_DIRECTIONS, jnp.int32)
    start_key, turns_key = jax.random.split(key)
    start = 2 * jax.random.randint(start_key, (2,), 0, size, jnp.int32) + 1

    def walk(carry: _Walk, preferences: jax.Array) -> tuple[_Walk, None]:
        walls, path, depth = carry
        room = path[depth]
        neighbours = room[None] + 2 * directions
        is_inside = jnp.all((neighbours > 0) & (neighbours < side), axis=1)
        is_new = is_inside & walls[tuple(jnp.clip(neighbours, 0, side - 1).T)]
        # At a dead end this digs the room itself again, and the walk backs up.
        heading = jnp.where(
            is_new.any(), directions[jnp.argmax(jnp.where(is_new, preferences, -1))], 0
        )
        door, next_room = room + heading, room + 2 * heading
        walls = walls.at[tuple(door)].set(False).at[tuple(next_room)].set(False)
        path = path.at[depth + 1].set(next_room)
        return (walls, path, jnp.where(is_new.any(), depth + 1, depth - 1)), None

    walls = jnp.ones((side, side), bool).at[tuple(start)].set(False)
    path = jnp.broadcast_to(start, (size**2 + 1, 2))
    # The walk passes each of the `size**2 - 1` doors once in each direction.
    preferences = uniform(turns_key, (2 * (size**2 - 1), len(_DIRECTIONS)))
    first = varying.alike((walls, path, jnp.int32(0)), preferences)
    return jax.lax.scan(walk, first, preferences)[0][0]


def _observe(state: PointMazeState) -> dict[str, jax.Array]:
    walls = state.walls.ravel().astype(jnp.float32)
    return {
        "observation": jnp.concatenate([state.position, state.velocity, walls]),
        "achieved_goal": state.position,
        "desired_goal": state.goal,
    }
