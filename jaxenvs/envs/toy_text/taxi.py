"""Taxi-v4 (Dietterich 2000)."""

import functools
from operator import or_
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jaxtyping import Array, Bool, Int, Int32, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.toy_text import chance, drawing
from jaxenvs.envs.toy_text.grid import move
from jaxenvs.numerics import choices

SOUTH, NORTH, EAST, WEST, PICK_UP, DROP_OFF = range(6)
DIRECTIONS = (SOUTH, NORTH, EAST, WEST)
SIZE = 5
STANDS = ((0, 0), (0, 4), (4, 0), (4, 3))  # Red, green, yellow and blue, as (row, column).
ABOARD = len(STANDS)

Ints: TypeAlias = int | np.integer[Any] | np.ndarray | jax.Array


class TaxiState(NamedTuple):
    """The taxi's tile, the passenger's stand (4 when aboard), and the stand that they want.

    `undecided` is None unless the passenger is fickle, and the key is None if nothing is random.
    """

    row: Int32[Array, ""]
    column: Int32[Array, ""]
    passenger: Int32[Array, ""]
    destination: Int32[Array, ""]
    undecided: Bool[Array, ""] | None = None
    key: PRNGKeyArray | None = None


class Taxi(Env[TaxiState]):
    """Fetch a passenger from one of four stands in a walled 5 by 5 grid, and drive to another.

    - Observation: int `[]`, below 500: see `encode`.
    - Action: 0 south, 1 north, 2 east, 3 west, 4 pick up, 5 drop off. If `is_rainy`, a move that
      no wall blocks succeeds with `rainy_probability`, and otherwise skids to either side.
    - Reward: -1 for each step, but 20 for the delivery and -10 for an impossible 4 or 5.
    - Info: `prob`, float32, and `action_mask`, int8 `[6]`: the actions that would change something.
    - Start: uniform, with the passenger at a stand that is not the destination. On the first move
      aboard, a `fickle_passenger` picks another destination with `fickle_probability`.
    - Ends: terminates on delivery. The id's limit is 200.
    """

    is_rainy: bool = static(False)
    fickle_passenger: bool = static(False)
    rainy_probability: float = 0.8
    fickle_probability: float = 0.3

    @property
    def observation_space(self) -> Discrete:
        return Discrete(500)

    @property
    def action_space(self) -> Discrete:
        return Discrete(6)

    @staticmethod
    def encode(row: Ints, column: Ints, passenger: Ints, destination: Ints) -> Ints:
        """The observation of a state, for ints or arrays.

        Args:
            row: the taxi's, from 0 at the top.
            column: the taxi's, from 0 at the left.
            passenger: their stand (red, green, yellow, blue), or 4 when aboard.
            destination: the stand that they want.
        """
        return ((row * SIZE + column) * 5 + passenger) * 4 + destination

    @staticmethod
    def decode(obs: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """The row, column, passenger and destination in an observation.

        Args:
            obs: an int, or an array of them.

        Examples:
            >>> Taxi.decode(Taxi.encode(3, 1, 2, 0))
            (3, 1, 2, 0)
        """
        return obs // 100, obs // 20 % SIZE, obs // 4 % 5, obs % 4

    def reset(self, key: PRNGKeyArray) -> tuple[TaxiState, TimeStep]:
        chance.check_probability("Taxi's rainy_probability", self.rainy_probability)
        chance.check_probability("Taxi's fickle_probability", self.fickle_probability)
        key, start = chance.below(key, SIZE * SIZE * 4 * 3)
        tile, passenger, offset = start // 12, start // 3 % 4, start % 3
        state = TaxiState(
            row=tile // SIZE,
            column=tile % SIZE,
            passenger=passenger,
            destination=(passenger + 1 + offset) % 4,
            undecided=jnp.bool(True) if self.fickle_passenger else None,
            key=key if self.is_rainy or self.fickle_passenger else None,
        )
        return state, _time_step(state, prob=jnp.float32(1))

    def step(self, state: TaxiState, action: Int[Array, ""]) -> tuple[TaxiState, TimeStep]:
        action = jnp.asarray(action, jnp.int32)
        driven, prob = self._drive(state, action)

        *_, can_pick_up, can_drop_off = _possible_actions(state)
        picks_up, drops_off = (action == PICK_UP) & can_pick_up, (action == DROP_OFF) & can_drop_off
        passenger = jnp.where(picks_up, ABOARD, state.passenger)
        passenger = jnp.where(drops_off, _stand(state), passenger)
        delivered = drops_off & (passenger == state.destination)
        impossible = (action >= PICK_UP) & ~picks_up & ~drops_off
        reward = jnp.where(delivered, 20.0, jnp.where(impossible, -10.0, -1.0))

        moved = (driven.row != state.row) | (driven.column != state.column)
        state = self._reconsider(driven._replace(passenger=passenger), moved)
        return state, _time_step(state, prob, reward=reward, terminated=delivered)

    def render(self, state: TaxiState) -> UInt8[np.ndarray, "height width 3"]:
        walls = tuple(tile for tile in np.ndindex(SIZE, SIZE) if _wall_to_east(*tile))
        row, column, passenger, destination = (int(np.asarray(part)) for part in state[:4])
        return drawing.taxi(SIZE, STANDS, walls, (row, column), passenger, destination)

    def _drive(self, state: TaxiState, action: jax.Array) -> tuple[TaxiState, jax.Array]:
        """Move the taxi if the action is a direction, and give the outcome's probability."""
        is_open = _possible_actions(state)
        way, prob, key = action, jnp.float32(1), state.key
        if self.is_rainy and key is not None:
            key, turn, prob = chance.slip(key, self.rainy_probability)
            sets_off = functools.reduce(or_, (is_open[d] & (action == d) for d in DIRECTIONS))
            sideways = jnp.where(action < EAST, EAST, SOUTH) + (turn > 0).astype(jnp.int32)
            way = jnp.where(sets_off & (turn != 0), sideways, action)
            prob = jnp.where(action < PICK_UP, prob, 1)
        south, north, east, west = (is_open[d] & (way == d) for d in DIRECTIONS)
        row = move(state.row, back=north, forward=south, size=SIZE)
        column = move(state.column, back=west, forward=east, size=SIZE)
        return state._replace(row=row, column=column, key=key), prob

    def _reconsider(self, state: TaxiState, moved: jax.Array) -> TaxiState:
        """Give a fickle passenger the one chance to change destination."""
        if state.undecided is None or state.key is None:
            return state
        key, whim = chance.fraction(state.key)
        key, offset = chance.below(key, 3)
        decides = state.undecided & moved & (state.passenger == ABOARD)
        changes = decides & (whim < jnp.float32(self.fickle_probability))
        destination = jnp.where(changes, (state.destination + 1 + offset) % 4, state.destination)
        return state._replace(
            destination=destination, undecided=state.undecided & ~decides, key=key
        )


def _wall_to_east(row: Any, column: Any) -> Any:
    return ((row <= 1) & (column == 1)) | ((row >= 3) & ((column == 0) | (column == 2)))


def _stand(state: TaxiState) -> jax.Array:
    """The stand that the taxi is at, or -1."""
    stand = jnp.int32(-1)
    for index, (row, column) in enumerate(STANDS):
        stand = jnp.where((state.row == row) & (state.column == column), index, stand)
    return stand


def _possible_actions(state: TaxiState) -> list[jax.Array]:
    row, column, stand = state.row, state.column, _stand(state)
    return [
        row < SIZE - 1,
        row > 0,
        (column < SIZE - 1) & ~_wall_to_east(row, column),
        (column > 0) & ~_wall_to_east(row, column - 1),
        stand == state.passenger,
        (stand >= 0) & (state.passenger == ABOARD),
    ]


def _time_step(state: TaxiState, prob: jax.Array, **outcome: jax.Array) -> TimeStep:
    info = {"prob": prob, "action_mask": choices.stack(_possible_actions(state)).astype(jnp.int8)}
    return TimeStep(obs=Taxi.encode(*state[:4]), info=info, **outcome)
