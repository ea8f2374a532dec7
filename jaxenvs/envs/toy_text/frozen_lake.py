"""FrozenLake-v1 and FrozenLake8x8-v1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jaxtyping import Array, Int, Int32, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.toy_text import chance, drawing, lake_maps
from jaxenvs.envs.toy_text.grid import move

LEFT, DOWN, RIGHT, UP = range(4)
START, HOLE, GOAL = b"SHG"


class FrozenLakeState(NamedTuple):
    """The walker's tile, from the top left. The key is None on firm ice."""

    row: Int32[Array, ""]
    column: Int32[Array, ""]
    key: PRNGKeyArray | None = None


class FrozenLake(Env[FrozenLakeState]):
    """Cross a lake to the goal without falling into a hole.

    - Observation: int `[]`: `row * columns + column`.
    - Action: 0 left, 1 down, 2 right, 3 up. If `is_slippery`, it succeeds with `success_rate`,
      and otherwise the walker slides to either side.
    - Reward: `reward_schedule`'s entry for the tile reached: a goal, a hole or ice.
    - Info: `prob`, float32: the probability of the direction taken.
    - Start: uniform over the map's S tiles. The map is `desc`, or else `map_name`'s.
    - Ends: terminates in a goal or a hole. The ids' limits are 100, and 200 for 8x8.
    """

    desc: tuple[str, ...] | None = static(None)
    map_name: str | None = static("4x4")
    is_slippery: bool = static(True)
    success_rate: float = 1 / 3
    reward_schedule: tuple[float, float, float] = (1.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        if self.desc is None:
            lake_maps.named(self.map_name)
        else:
            object.__setattr__(self, "desc", lake_maps.read(self.desc))
        if isinstance(self.reward_schedule, list):
            object.__setattr__(self, "reward_schedule", tuple(self.reward_schedule))

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self._tiles.size)

    @property
    def action_space(self) -> Discrete:
        return Discrete(4)

    def reset(self, key: PRNGKeyArray) -> tuple[FrozenLakeState, TimeStep]:
        self._check_fields()
        starts = jnp.asarray(np.argwhere(self._tiles == START), jnp.int32)
        choice: jax.Array | int = 0
        if len(starts) > 1 or self.is_slippery:
            key, choice = chance.below(key, len(starts))
        row, column = starts[choice]
        state = FrozenLakeState(row, column, key if self.is_slippery else None)
        return state, TimeStep(obs=self._observe(state), info={"prob": jnp.float32(1)})

    def step(
        self, state: FrozenLakeState, action: Int[Array, ""]
    ) -> tuple[FrozenLakeState, TimeStep]:
        row, column, key = state
        tiles = jnp.asarray(self._tiles)
        way, prob = jnp.asarray(action, jnp.int32), jnp.float32(1)
        if key is not None:
            key, turn, prob = chance.slip(key, self.success_rate)
            way = (way + turn) % 4

        was_over = (tiles[row, column] == GOAL) | (tiles[row, column] == HOLE)
        way = jnp.where(was_over, -1, way)
        row = move(row, back=way == UP, forward=way == DOWN, size=tiles.shape[0])
        column = move(column, back=way == LEFT, forward=way == RIGHT, size=tiles.shape[1])

        won, fell = tiles[row, column] == GOAL, tiles[row, column] == HOLE
        for_goal, for_hole, for_ice = map(jnp.float32, self.reward_schedule)
        reward = jnp.where(won, for_goal, jnp.where(fell, for_hole, for_ice))
        state = FrozenLakeState(row, column, key)
        return state, TimeStep(
            obs=self._observe(state),
            reward=jnp.where(was_over, 0, reward),
            terminated=won | fell,
            info={"prob": jnp.where(was_over, 1, prob)},
        )

    def render(self, state: FrozenLakeState) -> UInt8[np.ndarray, "height width 3"]:
        return drawing.frozen_lake(self._map, int(state.row), int(state.column))

    @property
    def _map(self) -> lake_maps.Map:
        return self.desc or lake_maps.named(self.map_name)

    @property
    def _tiles(self) -> np.ndarray:
        return lake_maps.tiles(self._map)

    def _observe(self, state: FrozenLakeState) -> jax.Array:
        return state.row * self._tiles.shape[1] + state.column

    def _check_fields(self) -> None:
        # Not in __post_init__: JAX builds envs around leaves that are no values, such as axes.
        chance.check_probability("FrozenLake's success_rate", self.success_rate)
        schedule = self.reward_schedule
        shape = (len(schedule),) if isinstance(schedule, tuple) else np.shape(schedule)
        if shape != (3,):
            raise UsageError(
                "FrozenLake's reward_schedule must be three rewards, for a goal, a hole and ice, "
                f"not {schedule!r}."
            )
