"""Checking a `Transition`, and giving it the form in which it is stored."""

import functools
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from jaxtyping import PyTree

from jaxenvs.core import conform, spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, padding
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv

from . import layout
from .episodes import Chunk, HostTransition, Steps
from .layout import Columns
from .store import Contents


def to_host(traj: Transition, num_envs: int) -> HostTransition:
    """`traj` as NumPy arrays `[T, N, ...]`, with one structure for both its infos."""
    if not isinstance(traj, Transition):
        raise UsageError(
            f"add takes a Transition, not a {type(traj).__name__}: the second result of rollout, "
            "or Transition.between(ts, action, next_ts)."
        )
    traj = traj.replace(aux=None)
    if trees.is_traced(traj):
        raise UsageError("add needs concrete arrays. Return the chunk from jit, and add it then.")
    shape = np.shape(traj.valid)
    if len(shape) not in (1, 2) or shape[-1] != num_envs:
        raise UsageError(
            f"add takes transitions of shape [T, {num_envs}] or [{num_envs}], as the batch has "
            f"{num_envs} envs, not {list(shape)}."
        )
    if traj.relabeled is not None and np.any(traj.relabeled):
        raise UsageError("Relabeled transitions do not form episodes. Record the original ones.")
    infos = traj.info, traj.reset_info
    if not all(isinstance(info, Info) and info.shape == shape for info in infos):
        raise UsageError(
            f"info and reset_info must each be an Info of shape {shape}. Make one with stack_infos."
        )
    templates = [trees.without_axes(info, len(shape)) for info in infos]
    if len({(tuple(leaves), tree) for leaves, tree in map(jax.tree.flatten, templates)}) > 1:
        like = padding.unite(templates)
        info, reset_info = (padding.pad(info, like) for info in infos)
        traj = traj.replace(info=info, reset_info=reset_info)
    # A list of actions is one array, unless the space makes it a tuple.
    return jax.tree.map(
        lambda leaf: np.asarray(leaf) if len(shape) == 2 else np.asarray(leaf)[None],
        traj,
        is_leaf=lambda node: isinstance(node, list) and all(map(np.isscalar, node)),
    )


def to_chunk(traj: HostTransition, envs: VecEnv, contents: Contents) -> Chunk:
    """Lay out what `to_host` gave."""
    lead = traj.valid.shape
    obs = _conform(traj.obs, contents.observation_space, lead, "obs")
    next_obs = _conform(traj.next_obs, contents.observation_space, lead, "next_obs")
    action = _conform(traj.action, contents.action_space, lead, "action")
    for name in ("reward", "terminated", "truncated", "first", "episode_length", "fault"):
        if np.shape(getattr(traj, name)) != lead:
            found = trees.describe(getattr(traj, name))
            raise UsageError(f"{name} is {found}, but needs one value a row: shape {lead}.")
    leaf_spaces = spaces.leaves_of(contents.action_space)
    for leaf, space in zip(jax.tree.leaves(action), leaf_spaces, strict=True):
        low, high = spaces.bounds(space)
        used = leaf[traj.valid & (traj.fault == 0)]
        if not isinstance(space, Box) and ((used < low) | (used > high)).any():
            raise UsageError(f"An action is outside {space}. Record those that the envs took.")
    info, reset_info = map(layout.from_info, (traj.info, traj.reset_info))
    if len(envs.task_names) > 1:
        task = np.broadcast_to(np.int32(envs.task_ids), lead)
        info[layout.TASK] = reset_info[layout.TASK] = task
    about_obs: Columns = {}
    if traj.obs_mask is not None:
        space, path = contents.observation_space, layout.OBS_MASK
        spaces.map_space(
            lambda at, _, x: about_obs.update({at: x}), space, traj.obs_mask, path=path
        )
    about_next = {name: np.zeros_like(column) for name, column in about_obs.items()}
    if traj.action_mask is not None:
        about_obs[layout.ACTION_MASK] = traj.action_mask
        about_next[layout.ACTION_MASK] = traj.next_action_mask
    # A non-finite observation is flagged on the step that made it, and spoils the next too.
    spoiled = (
        ~np.isfinite(leaf).all(axis=tuple(range(2, leaf.ndim)))
        for leaf in jax.tree.leaves(obs)
        if leaf.dtype.kind == "f"
    )
    faulty = functools.reduce(np.logical_or, spoiled, traj.fault != 0)
    steps = Steps(obs, action, traj.reward, traj.terminated, traj.truncated, info, about_obs)
    return Chunk(steps, next_obs, about_next, reset_info, traj.first, traj.episode_length, faulty)


def _conform(
    values: object, space: Space[Any], lead: tuple[int, ...], name: str
) -> PyTree[np.ndarray]:
    """`values` in the dtypes that Minari's copy of the space declares."""

    def conform_leaf(path: str, leaf: Any, value: np.ndarray) -> np.ndarray:
        dtype = np.dtype(np.int64) if isinstance(leaf, Discrete) else leaf.dtype
        remedy = "Give the writer the batch that made these transitions, with its wrappers."
        value = conform.checked(
            value, jax.ShapeDtypeStruct(lead + leaf.shape, dtype), path, remedy=remedy
        )
        if dtype == np.float64 and value.dtype == np.float32:
            return spaces.to_own_dtype(leaf, value)
        with np.errstate(over="ignore"):
            return value.astype(dtype, copy=False)

    return spaces.map_space(conform_leaf, space, values, path=name)
