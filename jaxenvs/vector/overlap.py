"""The one record of which envs are in flight. It lives in the state, so a run repeats exactly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.vector import guards

BAD_SEND = (
    "send needs distinct env_ids from 0 to num_envs - 1, of envs that are not in flight. "
    "Send only the ids that recv gave, or any ids after reset."
)
BAD_RECV = "recv asked for more envs than are in flight. Call send first, or lower batch_size."
_IDLE = np.iinfo(np.int32).max


class Queue(struct.PyTreeNode):
    """For each env, its place among the steps in flight, and whether its action was replaced."""

    place: jax.Array
    bad_action: jax.Array

    @classmethod
    def empty(cls, count: int) -> "Queue":
        """The queue with nothing in flight."""
        return cls(jnp.full(count, _IDLE, jnp.int32), jnp.zeros(count, bool))

    @property
    def in_flight(self) -> jax.Array:
        """For each env, whether it is sent and not yet received."""
        return self.place != _IDLE

    def push(
        self, env_ids: jax.Array, chosen: jax.Array, bad_action: jax.Array
    ) -> tuple["Queue", jax.Array]:
        """Add envs at the back. Also says whether the ids were unusable."""
        waiting = self.in_flight
        misuse = (chosen & waiting).any() | (chosen.sum() != len(env_ids)) | (env_ids < 0).any()
        places = waiting.sum(dtype=jnp.int32) + jnp.arange(len(env_ids), dtype=jnp.int32)
        place = self.place.at[env_ids].set(places, mode="drop")
        return Queue(place, jnp.where(chosen, bad_action, self.bad_action)), misuse

    def pop(self, count: int) -> tuple["Queue", jax.Array, jax.Array, jax.Array]:
        """Remove the front: its ids, its mask, and whether it held fewer than `count`."""
        env_ids = jnp.argsort(self.place)[:count].astype(jnp.int32)
        chosen = self.place < count
        place = jnp.where(chosen | (self.place == _IDLE), _IDLE, self.place - count)
        return self.replace(place=place), env_ids, chosen, chosen.sum() < count


def busy_message(method: str, tasks: np.ndarray, env: int) -> str:
    """Why a method cannot be called while this env is in flight. `tasks` names each env's."""
    return (
        f"{method} was called with env {env} of {tasks[env]} in flight. "
        "Call recv for every env that was sent, or reset."
    )


def as_env_ids(env_ids: Any, num_envs: int) -> Any:
    """A vector of integers. Concrete ones are checked here, and traced ones on the host."""
    ids = guards.as_ids(env_ids)
    if not trees.is_traced(ids) and len({i for i in ids.tolist() if 0 <= i < num_envs}) < len(ids):
        raise UsageError(f"env_ids is {ids.tolist()}, with {num_envs} envs. {BAD_SEND}")
    return ids


def spread(actions: PyTree, env_ids: jax.Array, num_envs: int) -> tuple[PyTree, jax.Array]:
    """Some envs' actions as a whole batch's, and the mask of those envs."""

    def spread_leaf(leaf: jax.Array) -> jax.Array:
        whole = jnp.zeros((num_envs, *leaf.shape[1:]), leaf.dtype)
        return whole.at[env_ids].set(leaf, mode="drop")

    return jax.tree.map(spread_leaf, (actions, jnp.ones(len(env_ids), bool)))
