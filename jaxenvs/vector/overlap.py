"""Steps in flight. The one record of them lives in the state, so that a run repeats exactly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.backend import Overlap
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.vector import guards
from jaxenvs.vector.episode_stats import EpisodeStats

BAD_SEND = (
    "send needs distinct env_ids from 0 to num_envs - 1, of envs that are not in flight. "
    "Send only the ids that recv gave, or any ids after reset."
)
BAD_RECV = "recv asked for more envs than are in flight. Call send first, or lower batch_size."
ORDERS = ("sent", "ready")
_IDLE = np.iinfo(np.int32).max
_MOVED = _IDLE - 1  # Idle too, and a `recv` has just given its results in another env's row.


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
        return self.place < _MOVED

    @property
    def is_shuffled(self) -> jax.Array:
        """Whether the latest time step's rows are out of the envs' order."""
        return (self.place == _MOVED).any()

    def after_step(self) -> "Queue":
        """The queue that goes with a time step of all the envs, in order."""
        return self.replace(place=jnp.full_like(self.place, _IDLE))

    def push(
        self, env_ids: jax.Array, chosen: jax.Array, bad_action: jax.Array
    ) -> tuple["Queue", jax.Array]:
        """Add envs at the back. Also says whether the ids were unusable."""
        waiting = self.in_flight
        misuse = (chosen & waiting).any() | (chosen.sum() != len(env_ids)) | (env_ids < 0).any()
        places = waiting.sum(dtype=jnp.int32) + jnp.arange(len(env_ids), dtype=jnp.int32)
        place = self.place.at[env_ids].set(places, mode="drop")
        return Queue(place, jnp.where(chosen, bad_action, self.bad_action)), misuse

    def front(self, count: int) -> jax.Array:
        """The envs that were sent longest ago."""
        return jnp.argsort(self.place)[:count].astype(jnp.int32)

    def remove(self, env_ids: jax.Array) -> tuple["Queue", jax.Array]:
        """Take distinct envs out, and close the gaps. Also says whether any was not in flight."""
        taken = self.place[env_ids]
        gaps = jnp.zeros_like(self.place).at[taken].set(1, mode="drop").cumsum()
        place = jnp.where(self.in_flight, self.place - gaps.at[self.place].get(mode="clip"), _IDLE)
        idle = jnp.where(env_ids == jnp.arange(len(env_ids), dtype=jnp.int32), _IDLE, _MOVED)
        place = place.at[env_ids].set(idle.astype(jnp.int32))
        return self.replace(place=place), (taken >= _MOVED).any()


def receive(
    backend: Overlap,
    record: Callable[..., tuple[EpisodeStats, VecTimeStep]],
    parts: tuple[PyTree, EpisodeStats, Queue],
    count: int,
    order: str,
) -> tuple[tuple[PyTree, EpisodeStats, Queue], VecTimeStep, jax.Array]:
    """Traced: the work of `recv`. `parts` are those of a state, and `record` is the batch's."""
    inner, stats, queue = parts
    if order == "ready":
        env_ids = backend.first_ready(inner, jnp.where(queue.in_flight, queue.place + 1, 0), count)
    else:
        env_ids = queue.front(count)
    queue, misuse = queue.remove(env_ids)
    inner = backend.refuse(inner, misuse[None], lambda _: BAD_RECV)
    inner, outcome = backend.recv_rows(inner, env_ids)
    own, bad_action = trees.rows((stats, queue.bad_action), env_ids)
    own, ts = record(own, outcome, own.running(jnp.ones(count, bool)), bad_action, env_ids)
    stats = jax.tree.map(lambda whole, part: whole.at[env_ids].set(part), stats, own)
    return (inner, stats, queue), ts, env_ids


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
