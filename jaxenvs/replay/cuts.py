"""Cuts: the places where an env's rows stop being consecutive steps of one episode.

The flags tell of endings, resets and faults, and `episode_length` of steps that are missing. If
those span whole episodes, that count may fit by chance, so the observations are compared too.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree

from jaxenvs.core import trees
from jaxenvs.core.offline_arrays import ROUNDING
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv, layers
from jaxenvs.numerics import columns, fusion
from jaxenvs.replay.rows import as_bits


class Latest(NamedTuple):
    """Each env's latest stored row."""

    next_obs: PyTree[Array]
    episode_length: Int32[Array, " envs"]
    exists: Bool[Array, " envs"]


def usable_rows(traj: Transition) -> Bool[Array, "*batch"]:
    """The real transitions with no fault."""
    # A non-finite observation is flagged on the step that gave it, not on the one that follows.
    return traj.valid & (traj.fault == 0) & columns.all_finite(traj.obs, traj.valid.ndim)


def closing_rows(traj: Transition) -> Bool[Array, "*batch"]:
    """The rows that end an episode, or cut it since their step is left out."""
    return (traj.valid & (traj.done | ~usable_rows(traj))) | (traj.fault != 0)


def opening_rows(traj: Transition, is_gap: Bool[Array, "steps envs"]) -> Bool[Array, "steps envs"]:
    """The usable rows that start an episode, or follow a cut."""
    usable = usable_rows(traj)
    is_closed = last_before(closing_rows(traj)) >= jnp.maximum(last_before(usable), 0)
    return usable & (traj.first | is_gap | is_closed)


def last_before(mask: Bool[Array, "steps envs"]) -> Int32[Array, "steps envs"]:
    """For each row, the last earlier time in `mask`, or -1."""
    if len(mask) == 1:
        return jnp.full(mask.shape, -1, np.int32)
    times = jnp.where(mask, lax.broadcasted_iota(np.int32, mask.shape, 0), -1)
    return jnp.pad(lax.cummax(times), ((1, 0), (0, 0)), constant_values=-1)[:-1]


def stride_of(envs: VecEnv) -> int | None:
    """The most that a step adds to `episode_length`. A user's own `step` may add any number."""
    is_known = all(type(one).step.__module__.startswith("jaxenvs.") for one in layers(envs))
    return envs.action_repeat if is_known else None


def find_gaps(
    traj: Transition, stride: int | None, latest: Latest | None = None, depth: int = 1
) -> tuple[Bool[Array, "steps envs"], Bool[Array, "steps envs"]]:
    """Compare each usable row with its env's last one. An observation stacks `depth` frames.

    Returns:
        Whether steps are missing between them, and whether `obs` has that `next_obs`'s very bits.
    """
    usable = usable_rows(traj)
    before, env = last_before(usable), lax.broadcasted_iota(np.int32, usable.shape, 1)
    ends = _as_frames(traj.next_obs, 2, depth), traj.episode_length
    last, exists = trees.rows(ends, (jnp.maximum(before, 0), env)), before >= 0
    if latest is not None:
        stored = trees.rows((_as_frames(latest.next_obs, 1, depth), latest.episode_length), None)
        last = trees.where(exists, last, stored) if len(usable) > 1 else stored
        exists = exists | latest.exists[None]

    is_same = is_near = jnp.ones_like(usable)
    for obs, next_obs in zip(_as_frames(traj.obs, 2, depth), last[0], strict=True):
        same = near = as_bits(obs) == as_bits(next_obs)
        if jnp.issubdtype(obs.dtype, jnp.floating):
            near = abs(obs - next_obs) <= ROUNDING * (1 + abs(obs))
        is_same, is_near = is_same & same.all((2, 3)), is_near & near.all((2, 3))
    if (length := traj.episode_length) is not None:
        is_next = (length > last[1]) & (stride is None or length - last[1] <= stride)
        is_near &= is_next | (length <= 0)  # Zeros stand in for a count that the caller lacks.
    # One kernel then reads the buffer, before any write. Otherwise XLA might copy the buffer.
    both = fusion.stored(is_same.astype(np.uint8) | is_near.astype(np.uint8) << 1)
    return usable & exists & (both < 2), exists & (both & 1 != 0)


def _as_frames(obs: PyTree[Array], axes: int, depth: int) -> list[jax.Array]:
    """In the shape in which a buffer holds them, so that XLA can vectorise the comparison."""
    leaves = jax.tree.leaves(obs)
    return [x.reshape(*x.shape[:axes], depth, math.prod(x.shape[axes:]) // depth) for x in leaves]
