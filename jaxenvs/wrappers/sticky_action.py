"""`StickyAction`: chance in what an env does (Machado et al. 2018)."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import PyTree

from jaxenvs.core import faults, spaces, trees
from jaxenvs.core.conform import real_number
from jaxenvs.core.faults import Fault
from jaxenvs.core.keys import Seeded
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv, check_one_agent
from jaxenvs.numerics import threefry
from jaxenvs.vector.action_masks import Rules
from jaxenvs.vector.guards import shape_of, space_of
from jaxenvs.wrappers.hooks import Memory, Transformation
from jaxenvs.wrappers.wrapper import Wrapper


class _Stickiness(struct.PyTreeNode, Seeded):
    seed: tuple[jax.Array, jax.Array]
    steps: jax.Array
    action: PyTree  # The last one that the env took.
    can_repeat: jax.Array

    def reseeded(self, draw_like: Callable[[jax.Array], jax.Array]) -> Self:
        return self.replace(seed=jax.tree.map(draw_like, self.seed))


class StickyAction(Wrapper):
    """With some probability, an env takes its previous action again instead of the new one.

    The first action of an episode is never replaced, and a masked one is never repeated. An env's
    draws depend only on the reset key, its index and the number of its own steps.

    Args:
        envs: the batch.
        repeat_action_probability: from 0 to 1.
    """

    key_stream = "StickyAction"

    def __init__(self, envs: VecEnv, repeat_action_probability: float = 0.25) -> None:
        super().__init__(envs)
        check_one_agent(envs, f"{type(self).__name__} needs")
        self._probability = real_number(
            "repeat_action_probability", repeat_action_probability, 0, 1, may_be_traced=True
        )

    def init_memory(self, key: jax.Array, ts: VecTimeStep) -> _Stickiness:
        action = spaces.map_space(
            lambda _, leaf: jnp.zeros(shape_of(self, leaf), spaces.dtype_of(leaf)), space_of(self)
        )
        return _Stickiness(threefry.words(key), jnp.uint32(0), action, jnp.asarray(False))

    def on_action(self, memory: _Stickiness, action: PyTree) -> tuple[_Stickiness, PyTree]:
        draw = threefry.uniform(threefry.wrap(*threefry.fold_in(*memory.seed, memory.steps)), ())
        sticks = memory.can_repeat & (draw < jnp.asarray(self._probability, draw.dtype))
        action = trees.where(sticks, memory.action, action)
        return memory.replace(steps=memory.steps + 1, action=action), action

    def _transformation(self) -> Transformation:
        return Transformation(on_timesteps=self._observe)

    def _observe(
        self, memory: Memory, ts: VecTimeStep, updated: jax.Array
    ) -> tuple[Memory, VecTimeStep]:
        can_repeat = ~ts.first & ~faults.has(ts.fault, Fault.INVALID_ACTION)
        if (mask := ts.action_mask) is not None:
            can_repeat &= ~Rules.of(self, mask).forbids(mask, memory.per_env.action)
        return Memory(memory.per_env.replace(can_repeat=can_repeat)), ts
