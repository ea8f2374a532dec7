"""BitFlip-v0."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary
from jaxtyping import Array, Bool, Float32, Int, Int8, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, check_fields, static
from jaxenvs.core.errors import whole_number
from jaxenvs.core.goal import GoalEnv
from jaxenvs.core.time_limit import with_limit
from jaxenvs.core.timestep import TimeStep
from jaxenvs.render.canvas import BLUE, GREEN, MIST, RED, Canvas


class BitFlipState(NamedTuple):
    """The bits as they are, and as they should be."""

    bits: Int8[Array, " n_bits"]
    goal: Int8[Array, " n_bits"]


class BitFlip(GoalEnv[BitFlipState]):
    """Turn one string of bits into another, a flip at a time (Andrychowicz et al. 2017).

    - Observation: int8 `[n_bits]` under each key. `observation` and `achieved_goal` are the bits.
    - Action: the index of the bit to flip.
    - Reward: 0 if the bits then equal the goal, else -1. The info's `is_success` says which.
    - Start: random bits, and a random goal that differs from them.
    - Ends: terminates at the goal. The id's limit is `n_bits`, which is always enough.
    """

    n_bits: int = static(20)

    def __post_init__(self) -> None:
        whole_number("n_bits", self.n_bits)

    @property
    def observation_space(self) -> Dict:
        keys = ("observation", "achieved_goal", "desired_goal")
        return Dict({key: MultiBinary(self.n_bits) for key in keys})

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.n_bits)

    def compute_reward(
        self,
        achieved_goal: Int[Array, " n_bits"],
        desired_goal: Int[Array, " n_bits"],
        info: Mapping[str, Any],
    ) -> Float32[Array, ""]:
        return self.compute_terminated(achieved_goal, desired_goal, info).astype(jnp.float32) - 1

    def compute_terminated(
        self,
        achieved_goal: Int[Array, " n_bits"],
        desired_goal: Int[Array, " n_bits"],
        info: Mapping[str, Any],
    ) -> Bool[Array, ""]:
        return jnp.all(achieved_goal == desired_goal)

    def reset(self, key: PRNGKeyArray) -> tuple[BitFlipState, TimeStep]:
        words = jax.random.bits(key, (self.n_bits,), jnp.uint32)
        bits, differs = (words & np.uint32(1)) > 0, (words & np.uint32(2)) > 0
        # If no bit differs, a random one must.
        differs |= ~differs.any() & (jnp.arange(self.n_bits) == jnp.argmax(words))
        state = BitFlipState(bits.astype(jnp.int8), (bits ^ differs).astype(jnp.int8))
        return state, TimeStep(obs=_observe(state))

    def step(self, state: BitFlipState, action: Int[Array, ""]) -> tuple[BitFlipState, TimeStep]:
        chosen = jnp.arange(self.n_bits, dtype=jnp.int32) == jnp.int32(action)
        state = state._replace(bits=state.bits ^ chosen.astype(jnp.int8))
        success = self.compute_terminated(state.bits, state.goal, {})
        info = {"is_success": success}
        reward = self.compute_reward(state.bits, state.goal, info)
        return state, TimeStep(_observe(state), reward, terminated=success, info=info)

    def render(self, state: BitFlipState) -> UInt8[np.ndarray, "height width 3"]:
        # The bits above their goal, with a dot where they differ. Long strings wrap.
        bits, goal = np.asarray(state.bits), np.asarray(state.goal)
        columns = min(self.n_bits, 25)
        margin, lines = max(12 - columns, 1) / 2, -(-self.n_bits // columns)
        canvas = Canvas(x=(-margin, columns + margin), y=(3.5 * lines + 0.5, 0))
        for index in range(self.n_bits):
            x, y = index % columns + 0.5, 3.5 * (index // columns) + 2
            canvas.rect((x, y - 0.85), (0.86, 0.86), BLUE if bits[index] else MIST, rounding=0.15)
            canvas.rect((x, y + 0.85), (0.86, 0.86), GREEN if goal[index] else MIST, rounding=0.15)
            if bits[index] != goal[index]:
                canvas.circle((x, y), 0.17, RED)
        return canvas.image


def _observe(state: BitFlipState) -> dict[str, jax.Array]:
    return {"observation": state.bits, "achieved_goal": state.bits, "desired_goal": state.goal}


def limited_bit_flip(**fields: Any) -> Env[Any]:
    """The id's factory: its time limit depends on `n_bits`."""
    check_fields(BitFlip, fields)
    env = BitFlip(**fields)
    return with_limit(env, env.n_bits)
