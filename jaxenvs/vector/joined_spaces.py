"""The spaces of a batch whose tasks differ."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector.utils import batch_space
from jaxtyping import Bool, Int

from jaxenvs.core import covers, spaces
from jaxenvs.core.backend import Task
from jaxenvs.core.errors import UsageError


def shared_action_space(tasks: Sequence[Task]) -> Space[Any] | None:
    """The action space that all tasks have, or None."""
    first = tasks[0].action_space
    return first if all(task.action_space == first for task in tasks) else None


def batched_action_space(tasks: Sequence[Task], task_ids: Int[np.ndarray, " envs"]) -> Space[Any]:
    """The space of the whole batch's actions, in which each env has its own bounds."""
    if (agents := tasks[0].agents) is not None:
        return agents.joint_action_space(len(task_ids))
    if (shared := shared_action_space(tasks)) is not None:
        return batch_space(shared, len(task_ids))
    return covers.stack([task.action_space for task in tasks], task_ids)


def action_mask(
    tasks: Sequence[Task], task_ids: Int[np.ndarray, " envs"]
) -> Bool[np.ndarray, "envs *agents widest"] | None:
    """For discrete actions, column j says whether the env, or its agent, has a j-th action."""
    if (agents := tasks[0].agents) is not None:
        widths = covers.widths(agents.action_spaces)
        return None if widths is None else widths[None][task_ids]
    widths = covers.widths([task.action_space for task in tasks])
    return None if widths is None else widths[task_ids]


def padded_observation_space(tasks: Sequence[Task]) -> Space[Any]:
    """The smallest space that holds every task's observations, padded with zeros."""
    return covers.cover([task.observation_space for task in tasks])


def check_joinable(tasks: Sequence[Task]) -> None:
    """Refuse the first pair of tasks that cannot share a batch."""

    if several := [task.name for task in tasks if task.agents is not None]:
        raise UsageError(
            f"{several[0]} has several agents, so it cannot share a batch. Make a batch for each "
            "task, or vary one env's fields with per_env=."
        )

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
