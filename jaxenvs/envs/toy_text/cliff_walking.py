"""CliffWalking-v1 (Sutton and Barto 2018, example 6.6)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jaxtyping import Array, Int, Int32, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.toy_text import chance, drawing
from jaxenvs.envs.toy_text.grid import move

UP, RIGHT, DOWN, LEFT = range(4)
ROWS, COLUMNS = 4, 12


class CliffWalkingState(NamedTuple):
    """The walker's tile, from the top left. The key is None on firm ground."""

    row: Int32[Array, ""]
    column: Int32[Array, ""]
    key: PRNGKeyArray | None = None


class CliffWalking(Env[CliffWalkingState]):
    """Walk between the bottom corners of a 4 by 12 grid, round the cliff that lies between them.

    - Observation: int `[]`: `row * 12 + column`.
    - Action: 0 up, 1 right, 2 down, 3 left. If `is_slippery`, either side is as likely.
    - Reward: -1 for each step, but -100 for a fall, which leads back to the start.
    - Info: `prob`, float32: the probability of the direction taken.
    - Start: the bottom left corner.
    - Ends: terminates in the bottom right corner. The id has no limit.
    """

    is_slippery: bool = static(False)

    @property
    def observation_space(self) -> Discrete:
        return Discrete(ROWS * COLUMNS)

    @property
    def action_space(self) -> Discrete:
        return Discrete(4)

    def reset(self, key: PRNGKeyArray) -> tuple[CliffWalkingState, TimeStep]:
        kept = chance.fraction(key)[0] if self.is_slippery else None
        state = CliffWalkingState(jnp.int32(ROWS - 1), jnp.int32(0), kept)
        return state, TimeStep(obs=_observe(state), info={"prob": jnp.float32(1)})

    def step(
        self, state: CliffWalkingState, action: Int[Array, ""]
    ) -> tuple[CliffWalkingState, TimeStep]:
        row, column, key = state
        way, prob = jnp.asarray(action, jnp.int32), jnp.float32(1)
        if key is not None:
            key, side = chance.below(key, 3)
            way, prob = (way + side - 1) % 4, jnp.float32(1 / 3)

        row = move(row, back=way == UP, forward=way == DOWN, size=ROWS)
        column = move(column, back=way == LEFT, forward=way == RIGHT, size=COLUMNS)
        arrived = (row == ROWS - 1) & (column == COLUMNS - 1)
        fell = (row == ROWS - 1) & (column > 0) & ~arrived

        state = CliffWalkingState(row, jnp.where(fell, 0, column), key)
        reward = jnp.where(fell, -100.0, -1.0)
        return state, TimeStep(_observe(state), reward, terminated=arrived, info={"prob": prob})

    def render(self, state: CliffWalkingState) -> UInt8[np.ndarray, "height width 3"]:
        return drawing.cliff_walking(ROWS, COLUMNS, int(state.row), int(state.column))


def _observe(state: CliffWalkingState) -> jax.Array:
    return state.row * COLUMNS + state.column
