"""`FrameStack`: each env's latest observations, on a new leading axis."""

import jax
import jax.numpy as jnp
from gymnasium.vector.utils import batch_space

from jaxenvs.core import trees
from jaxenvs.core.errors import whole_number
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.arguments import map_leaves
from jaxenvs.wrappers.passes import Rows
from jaxenvs.wrappers.wrapper import Wrapper


class FrameStack(Wrapper):
    """Shows each env's last `n` observations, oldest first: `[n, ...]` for each leaf.

    `next_obs` extends the old stack, and an episode's first `obs` repeats its one frame.
    """

    _changes = "goals"

    def __init__(self, envs: VecEnv, n: int) -> None:
        super().__init__(envs)
        self._n = whole_number("n", n)
        self.single_observation_space = map_leaves(
            lambda leaf: batch_space(leaf, self._n), envs.single_observation_space
        )

    def _remembers_obs(self, memory: PyTree) -> bool:
        return True

    def _observe(
        self, rows: Rows, shared: PyTree, ts: VecTimeStep, moved: jax.Array
    ) -> tuple[PyTree, PyTree, VecTimeStep]:
        def repeat(frame: jax.Array) -> jax.Array:
            return jnp.broadcast_to(frame[:, None], (len(frame), self._n, *frame.shape[1:]))

        def extend(stack: jax.Array, frame: jax.Array) -> jax.Array:
            return jnp.concatenate([stack[:, 1:], frame[:, None]], axis=1)

        fresh = jax.tree.map(repeat, (ts.obs, ts.obs_mask))
        old = fresh if rows.shown is None else rows.shown
        extended = jax.tree.map(extend, old, (ts.next_obs, ts.obs_mask))
        obs, mask = trees.where(ts.first, fresh, extended)
        return None, shared, ts.replace(obs=obs, obs_mask=mask, next_obs=extended[0])
