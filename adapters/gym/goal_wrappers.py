"""Gymnasium wrappers that would make an env's own goal functions wrong.

A probe's few random steps seldom reach a sparse goal, and a scaled 0 is still 0. So the kinds of
wrapper that are known to change rewards or observations are asked directly.
"""

import copy
from typing import Any

import gymnasium
import jax
import numpy as np


def wrapper_obstacle(env: object, field: str) -> str | None:
    """Why a wrapper outside `compute_<field>` spoils it, as a clause; or None."""
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, f"compute_{field}"):
        name = f"the Gymnasium wrapper {type(env).__name__}"
        if isinstance(env, gymnasium.ObservationWrapper) and _changes_goals(env):
            return f"{name} changes its goals"
        if field == "reward" and _changes_rewards(env):
            return f"{name} changes its rewards"
        env = env.env
    return None


def _changes_rewards(wrapper: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    if isinstance(wrapper, gymnasium.RewardWrapper):
        return any(wrapper.reward(value) != value for value in (-10.0, -1.0, 0.0, 1.0, 10.0))
    return isinstance(wrapper, gymnasium.wrappers.NormalizeReward)


def _changes_goals(wrapper: gymnasium.ObservationWrapper[Any, Any, Any]) -> bool:
    space = copy.deepcopy(wrapper.env.observation_space)
    space.seed(0)
    before = space.sample()
    try:
        after = wrapper.observation(copy.deepcopy(before))
        goals = [[obs["achieved_goal"], obs["desired_goal"]] for obs in (before, after)]
        return not jax.tree.all(jax.tree.map(np.allclose, *goals))
    except Exception:  # The goals lie elsewhere, or have another shape, on one of its sides.
        return True
