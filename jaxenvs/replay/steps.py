"""The layout of world models, with a row for each observation: of transitions, or from a ring."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info
from jaxenvs.core.records import Record, optional
from jaxenvs.core.timestep import Transition
from jaxenvs.core.trees import index_leading
from jaxenvs.numerics.fusion import together
from jaxenvs.replay import cuts, devices, sampling, transitions
from jaxenvs.replay.frame_ring import FrameRing, ReplayState
from jaxenvs.replay.source import real_in


class Steps(Record):
    """Observations in order. Every leaf starts with the axes `[rows, envs]`.

    Attributes:
        obs: an observation.
        action: what was done on it. It is zero in an episode's last row, and from `as_steps` in a
            column's.
        reward: what arriving here paid. It is 0 where `is_first` is true.
        is_first: an episode starts here, or goes on after a cut.
        is_last: one ends here: by termination, by truncation, or at a cut.
        is_terminal: it ends by termination.
        valid: false in the padding at the end of each column, where all else is zero.
        aux: from `sample_steps`, what was stored beside the action, or None. Zero where that is.
        info: from `sample_steps`, the kept infos of arriving here: a reset's where `is_first` is.
        index: from `sample_steps`, names the row for `update_aux`. It is -1 where `is_last` is.
    """

    obs: PyTree[Array]
    action: PyTree[Array]
    reward: Float32[Array, "rows envs"]
    is_first: Bool[Array, "rows envs"]
    is_last: Bool[Array, "rows envs"]
    is_terminal: Bool[Array, "rows envs"]
    valid: Bool[Array, "rows envs"]
    aux: PyTree = optional()
    info: Info | None = optional()
    index: Int32[Array, "rows envs"] | None = optional()

    __iter__ = None  # Python would otherwise unpack one by indexing it.

    def __getitem__(self, index: Any) -> Self:
        """Some rows of every field, as in `steps[:, 0]`."""
        return index_leading(self, index, self.valid.shape)


def as_steps(traj: Transition) -> Steps:
    """Give each observation a row, an episode's true last one too, as Dreamer takes them.

    Invalid and faulted transitions are left out. A column ends with its last `next_obs`. If it
    starts within an episode, its first `obs` gets no row, since `traj` lacks that row's reward.

    Args:
        traj: `[T, N]` transitions, from `rollout` or `sample_sequences`.

    Returns:
        `[2 * T, N]` rows, which is what episodes of one step need. The padding comes last.

    Examples:
        >>> import jaxenvs
        >>> envs, key = jaxenvs.make_vec("CartPole-v1", 1, max_episode_steps=2), jax.random.key(0)
        >>> _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, 3)
        >>> steps = as_steps(traj)[:, 0]
        >>> steps.reward[steps.valid].tolist(), steps.is_last[steps.valid].tolist()
        ([0.0, 1.0, 1.0, 0.0, 1.0], [False, False, True, False, False])
    """
    axes = transitions.leading_axes(traj)
    if len(axes) != 2:
        raise UsageError(
            f"as_steps needs the leading axes [T, N], not {list(axes)}. For one env's steps, add "
            "an axis: traj[:, None]."
        )
    return _as_steps(trees.detached(traj.replace(aux=None, info=None, reset_info=None)))


@jax.jit
def _as_steps(traj: Transition) -> Steps:
    obs = traj.next_obs if traj.obs is None else traj.obs
    traj = transitions.with_steps_checked(traj, trees.without_axes(obs, 2))
    usable, ends = cuts.usable_rows(traj), cuts.closing_rows(traj)
    steps, count = usable.shape
    env, before = lax.broadcasted_iota(np.int32, usable.shape, 1), cuts.last_before(usable)
    opens = cuts.opening_rows(traj, cuts.find_gaps(traj, None)[0])
    arrival = jnp.cumsum(usable.astype(np.int32) + opens.astype(np.int32), 0) - 1
    nowhere = 2 * steps

    def spread(*placed: tuple[jax.Array, jax.Array, PyTree]) -> PyTree:
        """Zeros, with each tree's values at its rows, where its mask is true."""

        def spread_leaf(*leaves: jax.Array) -> jax.Array:
            out = jnp.zeros((nowhere, count, *leaves[0].shape[2:]), leaves[0].dtype)
            for (mask, rows, _), leaf in zip(placed, leaves, strict=True):
                out = out.at[jnp.where(mask, rows, nowhere), env].set(leaf, mode="drop")
            return out

        return jax.tree.map(spread_leaf, *(tree for *_, tree in placed))

    yes = jnp.ones_like(usable)
    has_begun = usable | (before >= 0)
    return Steps(
        obs=spread((opens, arrival - 1, traj.obs), (usable, arrival, traj.next_obs)),
        action=spread((usable & (arrival > 0), arrival - 1, traj.action)),
        reward=spread((usable, arrival, traj.reward)),
        is_first=spread((opens, arrival - 1, yes)),
        is_last=spread((ends & has_begun, arrival, yes), (opens & (before >= 0), arrival - 2, yes)),
        is_terminal=spread((usable, arrival, traj.terminated)),
        valid=spread((opens, arrival - 1, yes), (usable, arrival, yes)),
    )


def draw(
    ring: FrameRing, stored: ReplayState, key: jax.Array, stats: PyTree, *, count: int, length: int
) -> Steps:
    """On each device: `[length, count]` rows, each column one env's observations in order.

    An env's observations have *places*, which count back from its newest transition's `next_obs`.
    """
    episodes, live = stored.episodes, stored.frames.live
    envs, entries = lax.iota(np.uint32, len(live)), episodes.slots + 1
    row, episode = ring.read(stored, envs, episodes.mirror(envs, jnp.maximum(live, 1) - 1))
    earlier = (episodes.cursor.episode + entries - episode) % entries  # Before the latest episode.
    # The oldest `obs` needs the reward that led to it, unless an episode opens there. A ring that
    # one chunk overran takes its oldest row for such a start.
    opens = (episodes.rows_since(envs, episode) == live) & (row.first | (live < episodes.slots))
    # The newest observation waits for its action.
    waits = (~episodes.cursor.is_over).astype(np.uint32)
    places = jnp.where(live > 0, live + earlier + opens.astype(np.uint32) - waits, 0)
    starts = jnp.maximum(places, length - 1) - (length - 1)
    env, newest = sampling.uniformly(ring, starts, key, count)
    is_mine, own = env < len(live), jnp.minimum(env, len(live) - 1)
    place = (newest + waits[own])[None] + np.arange(length, dtype=np.uint32)[::-1, None]
    flat = (
        jnp.broadcast_to(x, place.shape).ravel() for x in (own[None], place, earlier[own][None])
    )
    steps = together(functools.partial(_read, ring, stored, stats, *flat))
    steps = jax.tree.map(lambda leaf: leaf.reshape(*place.shape, *leaf.shape[1:]), steps)
    steps = devices.pool(ring.mesh, jnp.broadcast_to(is_mine[None], place.shape), steps)
    valid = jnp.broadcast_to(devices.of_all_envs(ring.mesh, starts).any(), place.shape)
    index = jnp.where(valid & ~steps.is_last, steps.index, -1)
    return steps.replace(valid=valid, index=index)


def _read(
    ring: FrameRing,
    stored: ReplayState,
    stats: PyTree,
    env: jax.Array,
    place: jax.Array,
    earlier: jax.Array,
) -> Steps:
    episodes, frames, entries = stored.episodes, ring.frames, stored.episodes.slots + 1

    def episode(later: jax.Array) -> jax.Array:
        return (episodes.cursor.episode[env] + entries - later) % entries

    # Each episode has one more place than transitions. So search for how many follow this row's.
    def halve(bit: jax.Array, later: jax.Array) -> jax.Array:
        more = later | (np.uint32(1 << (ring.slots.bit_length() - 1)) >> bit.astype(np.uint32))
        is_later = (more <= earlier) & (episodes.rows_after(env, episode(more)) + more <= place)
        return jnp.where(is_later, more, later)

    later = lax.fori_loop(np.int32(0), np.int32(ring.slots.bit_length()), halve, place * 0)
    age = place - later  # Of the transition that arrives here. The next one leaves.
    is_first = age == episodes.rows_since(env, episode(later))
    is_last = age == episodes.rows_after(env, episode(later))
    ages = age - is_first.astype(np.uint32), age - (~is_last).astype(np.uint32)
    arrival, departure = (ring.read(stored, env, episodes.mirror(env, one))[0] for one in ages)
    window = trees.where(is_first, departure.obs.obs, frames.after(arrival.obs))
    obs, mask = frames.read(stored.frames, env, window), departure.obs_mask
    scale = ring.source.scale(stats)
    action, aux = trees.zero_unless(~is_last, (departure.action, departure.aux))
    return Steps(
        obs=scale.observation(obs, real_in(obs, mask)),
        action=action,
        reward=jnp.where(is_first, 0, scale.reward(arrival.reward)),
        is_first=is_first,
        is_last=is_last,
        is_terminal=arrival.terminated & ~is_first,
        valid=jnp.ones_like(is_first),
        aux=aux,
        info=trees.where(is_first, departure.reset_info, arrival.info),
        index=ring.index_of(stored, env, ages[1]),
    )
