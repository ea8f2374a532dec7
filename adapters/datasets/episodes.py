"""Checking `[T, N]` chunks of transitions, and joining them into whole episodes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from jaxtyping import PyTree

from jaxenvs.core import conform, spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, padding
from jaxenvs.core.timestep import Transition
from jaxenvs.core.trees import Tree
from jaxenvs.core.vec_env import VecEnv

from . import layout
from .layout import Columns

HostTransition: TypeAlias = Any  # A `Transition` of NumPy arrays `[T, N, ...]`.


class StoredSteps(NamedTuple):
    """What is stored for each step, in NumPy arrays with the same leading axes."""

    obs: PyTree[np.ndarray]
    action: PyTree[np.ndarray]
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Columns  # Of the step's result.
    about_obs: Columns  # Columns that describe `obs`, and so lie one row before `info`.


class Chunk(NamedTuple):
    """Steps, and what is needed to tell which episodes they belong to."""

    steps: StoredSteps
    next_obs: PyTree[np.ndarray]
    about_next: Columns
    reset_info: Columns
    first: np.ndarray
    length: np.ndarray
    faulty: np.ndarray


@dataclasses.dataclass(frozen=True)
class Contents:
    """What all the episodes of a dataset share."""

    observation_space: Space[Any]
    action_space: Space[Any]
    env_spec: EnvSpec | None
    metadata: Mapping[str, Any]


class Episode(NamedTuple):
    """A whole episode: T+1 observations and rows of infos, and T of the rest."""

    observations: PyTree[np.ndarray]
    actions: PyTree[np.ndarray]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: Columns


@dataclasses.dataclass
class _OpenEpisode:
    reset_info: Columns
    pieces: list[StoredSteps] = dataclasses.field(default_factory=list)
    count: int = 0
    last_obs: PyTree = None
    about_last: PyTree = None
    last_length: int = 0

    def finish(self) -> Episode:
        steps = concatenate(self.pieces) if len(self.pieces) > 1 else self.pieces[0]
        truncated = steps.truncated.copy()
        truncated[-1] |= not steps.terminated[-1]
        infos = concatenate([self.reset_info, steps.info])
        infos |= concatenate([steps.about_obs, self.about_last])
        observations = concatenate([steps.obs, self.last_obs])
        return Episode(observations, steps.action, steps.reward, steps.terminated, truncated, infos)


class JoinPlan(NamedTuple):
    """A checked chunk: its valid rows, env by env, and how they divide."""

    rows: Chunk
    runs: list[tuple[int, int, int, bool]]  # Env, start, stop, and whether it joins an open one.
    longest: int  # The steps in the longest episode, once they are added.


class Joiner:
    """Cuts chunks into episodes, and holds only the open ones.

    `plan` checks a chunk and changes nothing, and `take` cannot fail.
    """

    def __init__(self, action_repeat: int, *, compare_obs: bool) -> None:
        self._action_repeat, self._compare_obs = action_repeat, compare_obs
        self._open: dict[int, _OpenEpisode] = {}

    @property
    def has_open(self) -> bool:
        """Whether any episode is unfinished."""
        return bool(self._open)

    def plan(self, chunk: Chunk, valid: np.ndarray) -> JoinPlan:
        """Find the runs of steps that belong to one episode.

        Raises:
            UsageError: if a step does not follow from the one before it.
        """
        envs, times = np.nonzero(valid.T)  # One env's steps after another's.
        rows = trees.rows(chunk, (times, envs))
        ends = rows.steps.terminated | rows.steps.truncated | rows.faulty
        is_top = np.diff(envs, prepend=-1) != 0
        follows = ~rows.first & ~rows.faulty
        follows[1:] &= is_top[1:] | ~ends[:-1]
        follows[is_top] &= np.isin(envs[is_top], list(self._open))

        inside = np.flatnonzero(follows & ~is_top)
        before = trees.rows((rows.next_obs, rows.length), inside - 1)
        self._check_order(before, rows, inside, envs, times)
        if len(joins := np.flatnonzero(follows & is_top)):
            opened = [self._open[env] for env in envs[joins].tolist()]
            last_obs = concatenate([episode.last_obs for episode in opened])
            before = (last_obs, np.array([episode.last_length for episode in opened]))
            self._check_order(before, rows, joins, envs, times)

        starts = np.flatnonzero(is_top | ~follows)
        stops = np.append(starts[1:], len(envs))[: len(starts)]
        columns = (x.tolist() for x in (envs[starts], starts, stops, follows[starts]))
        runs = list(zip(*columns, strict=True))
        sizes = (b - a + (self._open[env].count if joins else 0) for env, a, b, joins in runs)
        return JoinPlan(rows, runs, longest=max(sizes, default=0))

    def _check_order(
        self,
        before: tuple[PyTree[np.ndarray], np.ndarray],
        rows: Chunk,
        which: np.ndarray,
        envs: np.ndarray,
        times: np.ndarray,
    ) -> None:
        last_obs, last_length = before
        advance = rows.length[which] - last_length
        if (wrong := (advance < 1) | (advance > self._action_repeat)).any():
            at = wrong.argmax()
            raise UsageError(
                f"Row {times[which[at]]} of env {envs[which[at]]} is step {rows.length[which[at]]} "
                f"of its episode, but follows step {last_length[at]}. Add each chunk once and in "
                "order, or call writer.end_episodes() before skipping steps."
            )
        if self._compare_obs:
            pairs = zip(*map(jax.tree.leaves, (last_obs, rows.steps.obs)), strict=True)
            for old, new in pairs:
                if (wrong := _rows_differ(old, new[which])).any():
                    at = which[wrong.argmax()]
                    raise UsageError(
                        f"In row {times[at]} of env {envs[at]}, obs is not the next_obs of the "
                        "step before, and Minari stores just one of the two. Record steps as they "
                        "were run, before any relabeling, and add each chunk in order."
                    )

    def take(self, plan: JoinPlan) -> list[Episode]:
        """Add the planned steps, and give up the episodes that they end."""
        rows, finished = plan.rows, []
        for env, start, stop, joins in plan.runs:
            if not joins and env in self._open:
                finished.append(self._open.pop(env).finish())
            if rows.faulty[start]:  # Such a step is a run of its own.
                continue
            if not joins:
                self._open[env] = _OpenEpisode(_copy(rows.reset_info, start, start + 1))
            episode = self._open[env]
            episode.pieces.append(_copy(rows.steps, start, stop))
            episode.count += stop - start
            episode.last_obs = _copy(rows.next_obs, stop - 1, stop)
            episode.about_last = _copy(rows.about_next, stop - 1, stop)
            episode.last_length = rows.length[stop - 1]
            if rows.steps.terminated[stop - 1] or rows.steps.truncated[stop - 1]:
                finished.append(self._open.pop(env).finish())
        return finished

    def end_all(self) -> list[Episode]:
        """Give up the open episodes, marked as truncated."""
        return [self._open.pop(env).finish() for env in sorted(self._open)]


def concatenate(parts: Sequence[Tree]) -> Tree:
    """Trees of NumPy arrays, end to end along the first axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _copy(tree: Tree, start: int, stop: int) -> Tree:
    """These rows, copied, since a view would keep the whole chunk alive."""
    return jax.tree.map(lambda leaf: leaf[start:stop].copy(), tree)


def _rows_differ(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    same = old == new
    if old.dtype.kind == "f" and not same.all():  # A wrapper computes the two separately.
        same = np.isclose(old, new, rtol=1e-4, atol=1e-5, equal_nan=True)
    return ~same.all(axis=tuple(range(1, same.ndim)))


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
    faulty = trees.any_of([traj.fault != 0, *spoiled])
    steps = StoredSteps(obs, action, traj.reward, traj.terminated, traj.truncated, info, about_obs)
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
