"""SimpleSpread-v0 (Lowe et al. 2017), by the rules of MPE2's simple_spread_v4."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jaxtyping import Array, Float, PRNGKeyArray, Real, UInt8

from jaxenvs.core.env import MultiAgentEnv, static
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.timestep import TimeStep
from jaxenvs.core.trees import is_traced
from jaxenvs.envs.multi_agent.short_axes import fold
from jaxenvs.numerics.fusion import stored
from jaxenvs.numerics.threefry import uniform
from jaxenvs.render import canvas

STAY, LEFT, RIGHT, DOWN, UP = range(5)
_FORWARDS, _BACKWARDS = np.array([(RIGHT, UP), (LEFT, DOWN)], np.int32)  # Along x and y.
DT, DAMPING, THRUST = 0.1, 0.25, 5.0
RADIUS, STIFFNESS, SOFTNESS = 0.15, 100.0, 1e-3


class SimpleSpreadState(NamedTuple):
    """The agents' positions and velocities, and the landmarks' positions."""

    position: Float[Array, "N 2"]
    velocity: Float[Array, "N 2"]
    landmarks: Float[Array, "N 2"]


class SimpleSpread(MultiAgentEnv[SimpleSpreadState]):
    """Cover `N` landmarks with `N` agents that move at once, without bumping into each other.

    - Agents: `agent_0`, `agent_1` and so on.
    - Observation: float32 `[6 * N]` each: its velocity and position, the offsets to the landmarks
      and to the other agents, and two zeros for each of those, who send no messages.
      `global_obs` is all the observations end to end.
    - Action: 0 stays, and 1 to 4 push left, right, down and up. With `continuous_actions`,
      float32 `[5]`: the strength of each, clipped to between 0 and 1.
    - Reward: `local_ratio` times -1 for each agent that it touches, plus `1 - local_ratio` times
      minus the sum of the distances from each landmark to its nearest agent.
    - Start: at rest, with agents and landmarks uniform within 1 of the origin on each axis.
    - Ends: never terminates. The id's limit is 25.

    Attributes:
        N: the number of agents, and of landmarks.
        local_ratio: the weight of an agent's own collisions in its reward, from 0 to 1.
    """

    N: int = static(3)
    local_ratio: float = 0.5
    continuous_actions: bool = static(False)

    turn_based = False

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"agent_{i}" for i in range(whole_number("SimpleSpread's N", self.N, 1)))

    @property
    def observation_space(self) -> Box:
        return Box(-np.inf, np.inf, (6 * len(self.agents),), np.float32)

    @property
    def action_space(self) -> Box | Discrete:
        return Box(0, 1, (5,), np.float32) if self.continuous_actions else Discrete(5)

    def reset(self, key: PRNGKeyArray) -> tuple[SimpleSpreadState, TimeStep]:
        if not is_traced(self.local_ratio) and not 0 <= self.local_ratio <= 1:
            raise UsageError(f"SimpleSpread's local_ratio is {self.local_ratio}. Give 0 to 1.")
        position, landmarks = uniform(key, (2, len(self.agents), 2), -1, 1)
        state = SimpleSpreadState(position, jnp.zeros_like(position), landmarks)
        return state, _time_step(state, reward=jnp.zeros(self.N, jnp.float32))

    def step(
        self, state: SimpleSpreadState, actions: Real[Array, "N ..."]
    ) -> tuple[SimpleSpreadState, TimeStep]:
        force = THRUST * self._push(actions) + _contact_force(state.position)
        state = state._replace(
            position=stored(state.position + DT * state.velocity),
            velocity=stored((1 - DAMPING) * state.velocity + DT * force),
        )
        uncovered = fold(jnp.add, fold(jnp.minimum, _length(_to_landmarks(state))))
        touches = _length(_to_others(state.position)) < 2 * RADIUS
        collisions = fold(jnp.add, touches.astype(jnp.float32), axis=1)
        ratio = jnp.float32(self.local_ratio)
        return state, _time_step(state, reward=-ratio * collisions - (1 - ratio) * uncovered)

    def render(self, state: SimpleSpreadState) -> UInt8[np.ndarray, "height width 3"]:
        position, landmarks = np.asarray(state.position), np.asarray(state.landmarks)
        # There are no walls, so the view widens to keep everyone in it.
        reach = np.max(abs(position) + 2 * RADIUS, initial=1.5, where=np.isfinite(position))
        picture = canvas.Canvas(x=(-reach, reach), y=(-reach, reach), width=384)
        picture.rect((0, 0), (2, 2), canvas.MIST, rounding=0.1, opacity=0.5)
        for point in position:
            picture.circle(point, RADIUS, canvas.BLUE, opacity=0.8)
        for point in landmarks:
            picture.circle(point, 0.05, canvas.ORANGE)
        return picture.image

    def _push(self, actions: jax.Array) -> Float[Array, "N 2"]:
        actions = jnp.asarray(actions)
        if self.continuous_actions:
            strength = jnp.clip(actions.astype(jnp.float32), 0, 1)
            return strength[:, _FORWARDS] - strength[:, _BACKWARDS]
        action = actions.astype(jnp.int32)[:, None]
        forwards, backwards = action == _FORWARDS[None], action == _BACKWARDS[None]
        return forwards.astype(jnp.float32) - backwards.astype(jnp.float32)


def _length(offsets: Float[Array, "*shape 2"]) -> Float[Array, "*shape"]:
    # The floor keeps forces and gradients finite when two points coincide.
    return jnp.sqrt(jnp.maximum(offsets[..., 0] ** 2 + offsets[..., 1] ** 2, 1e-12))


def _to_landmarks(state: SimpleSpreadState) -> Float[Array, "N N 2"]:
    """From each agent to the landmarks."""
    return state.landmarks[None] - state.position[:, None]


def _to_others(position: Float[Array, "N 2"]) -> Float[Array, "N N-1 2"]:
    """From each agent to the others, in their order."""
    own, slot = np.indices((len(position), len(position) - 1))
    others = jnp.where((slot < own)[..., None], position[None, :-1], position[None, 1:])
    return others - position[:, None]


def _contact_force(position: Float[Array, "N 2"]) -> Float[Array, "N 2"]:
    """Agents that overlap push each other apart, like springs with a softened onset."""
    offsets = _to_others(position)
    distance = stored(_length(offsets).ravel())  # Flat, so that XLA vectorises exp and log.
    overlap = SOFTNESS * _softplus((2 * RADIUS - distance) / SOFTNESS)
    strength = (STIFFNESS * overlap / distance).reshape(*offsets.shape[:2], 1)
    return -fold(jnp.add, offsets * strength, axis=1)


def _softplus(x: jax.Array) -> jax.Array:
    # That of jax.nn calls log1p, which is a library call for each element on CPU.
    return (x + abs(x)) / 2 + jnp.log(1 + jnp.exp(-abs(x)))


def _time_step(state: SimpleSpreadState, reward: jax.Array) -> TimeStep:
    position, velocity, _ = state
    others = jax.lax.collapse(_to_others(position), 1)
    to_landmarks = jax.lax.collapse(_to_landmarks(state), 1)
    obs = jnp.concatenate([velocity, position, to_landmarks, others, jnp.zeros_like(others)], 1)
    return TimeStep(obs=obs, reward=reward, global_obs=obs.ravel())
