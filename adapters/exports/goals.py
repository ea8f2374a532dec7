"""A goal env's `compute_reward` and `compute_terminated`, as other libraries call them."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info
from jaxenvs.core.info.stacking import stack_infos
from jaxenvs.core.vec_env import VecEnv, jit_for

from ..host.info_writing import form_of

NAMES = ("compute_reward", "compute_terminated")


def offers(envs: VecEnv, name: str) -> bool:
    """Whether the batch has a goal function of this name."""
    goals = envs.goals
    return name in NAMES and goals is not None and goals.defines(name.removeprefix("compute_"))


def compute(
    envs: VecEnv, name: str, achieved_goal: Any, desired_goal: Any, info: Any = None
) -> float | np.ndarray:
    """A Python scalar for one pair of goals and its dict, or an array for many and theirs."""
    if obstacle := envs.relabel_obstacle:
        raise UsageError(
            f"The env's {name} would not give what {envs!r} gives, since {obstacle}. "
            "Export the batch without that, and normalise in the learner."
        )
    pair = [np.asarray(g) if isinstance(g, list) else g for g in (achieved_goal, desired_goal)]
    if isinstance(info, np.ndarray | list | tuple):
        info = stack_infos([_own_entries(one) for one in info])
        assert envs.goals is not None
        if envs.goals.space["achieved_goal"].shape == ():  # SB3 holds these as [B, 1].
            pair = [np.reshape(goal, info.shape) for goal in pair]
    elif isinstance(info, dict):
        info = trees.rows(stack_infos([_own_entries(info)]), 0)
    try:
        result = np.array(jit_for(envs, _compute, "name")(*pair, info, name=name))
    except KeyError as error:
        raise UsageError(
            f"{name} reads an info that it was not given: {error.args[0]}. In SB3, pass "
            "replay_buffer_kwargs={'copy_info_dict': True}."
        ) from error
    return result if result.ndim else result.item()


def _compute(
    envs: VecEnv, achieved: PyTree, desired: PyTree, info: Info | None, name: str
) -> jax.Array:
    return getattr(envs, name)(achieved, desired, info)


def _own_entries(info: dict[str, Any]) -> dict[str, Any]:
    added = ("terminal_observation", "TimeLimit.truncated", "episode")
    return _storable({key: value for key, value in info.items() if key not in added})


def _storable(info: dict[str, Any]) -> dict[str, Any]:
    """Less what no column can hold, which the batch's own infos lack too."""
    return {
        key: _storable(value) if isinstance(value, dict) else value
        for key, value in info.items()
        if form_of(value)[0] != "object"
    }
