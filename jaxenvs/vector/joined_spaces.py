"""The spaces of a batch whose tasks differ."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from gymnasium.vector.utils import batch_space
from jaxtyping import Bool, Int

from jaxenvs.core import spaces
from jaxenvs.core.backend import Task
from jaxenvs.core.errors import UsageError


def shared_action_space(tasks: Sequence[Task]) -> Space[Any] | None:
    """The action space that all tasks have, or None."""
    first = tasks[0].action_space
    return first if all(task.action_space == first for task in tasks) else None


def batched_action_space(tasks: Sequence[Task], task_ids: Int[np.ndarray, " envs"]) -> Space[Any]:
    """The space of the whole batch's actions, in which each env has its own bounds."""
    if (shared := shared_action_space(tasks)) is not None:
        return batch_space(shared, len(task_ids))

    def stack(*leaves: Any) -> Space[Any]:
        low, high = (bound[task_ids] for bound in _bounds_by_task(leaves, leaves[0].shape))
        if isinstance(leaves[0], Box):
            return Box(low, high, dtype=low.dtype)
        if isinstance(leaves[0], MultiBinary) and low.size:
            return MultiBinary(low.shape)
        return MultiDiscrete(high.astype(int) - low + 1, start=low)

    return spaces.map_leaves(stack, *(task.action_space for task in tasks))


def action_mask(
    tasks: Sequence[Task], task_ids: Int[np.ndarray, " envs"]
) -> Bool[np.ndarray, "envs widest"] | None:
    """For discrete actions, column j says whether the env has a j-th action."""
    sizes = [task.action_space.n for task in tasks if isinstance(task.action_space, Discrete)]
    if len(sizes) < len(tasks):
        return None
    return np.arange(max(sizes)) < np.asarray(sizes)[task_ids, None]


def padded_observation_space(tasks: Sequence[Task]) -> Space[Any]:
    """The smallest space that holds every task's observations, padded with zeros."""

    def cover(*leaves: Any) -> Space[Any]:
        if all(leaf == leaves[0] for leaf in leaves):
            return leaves[0]
        shape = tuple(map(max, zip(*(leaf.shape for leaf in leaves), strict=True)))
        lows, highs = _bounds_by_task(leaves, shape)
        low, high = lows.min(axis=0), highs.max(axis=0)
        if all(isinstance(leaf, Discrete) for leaf in leaves):
            return Discrete(int(high - low + 1), start=int(low))
        return Box(np.asarray(low), np.asarray(high), dtype=lows.dtype)

    return spaces.map_leaves(cover, *(task.observation_space for task in tasks))


def check_joinable(tasks: Sequence[Task]) -> None:
    """Refuse the first pair of tasks that cannot share a batch."""

    def observation_form(_: str, leaf: Any) -> tuple[object, ...]:
        return len(leaf.shape), spaces.dtype_of(leaf)

    def action_form(_: str, leaf: Space[Any]) -> tuple[object, ...]:
        return type(leaf), leaf.shape, spaces.dtype_of(leaf).kind

    rules = {
        "observation_space": (observation_form, "structure, rank and dtype"),
        "action_space": (action_form, "kind and shape"),
    }
    for task in tasks[1:]:
        for attribute, (form, needs) in rules.items():
            ours, theirs = getattr(tasks[0], attribute), getattr(task, attribute)
            if spaces.map_space(form, ours) != spaces.map_space(form, theirs):
                raise UsageError(
                    f"{tasks[0].name} and {task.name} cannot share a batch: their {attribute}s, "
                    f"{ours} and {theirs}, must have one {needs}. Make a batch for each."
                )


def _bounds_by_task(leaves: Sequence[Any], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Low and high bounds `[tasks, *shape]`, zero where a task is padded."""
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*(leaf.dtype for leaf in leaves)))
    table = np.zeros((2, len(leaves), *shape), dtype)
    for task, leaf in enumerate(leaves):
        for side, bound in enumerate(spaces.bounds(leaf)):
            region: Any = (side, task, *map(slice, leaf.shape))
            table[region] = bound
    return table[0], table[1]
