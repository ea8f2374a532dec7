"""Checks on a `GoalEnv`: what hindsight replay relies on."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict, Space
from jaxtyping import Array, PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import EnvError
from jaxenvs.core.goal import GOAL_FIELDS, GoalEnv, defines, for_each_pair, goal_mismatch
from jaxenvs.core.info import Info
from jaxenvs.core.timestep import TimeStep
from jaxenvs.numerics.jaxprs import inputs_read

_KEYS = ("observation", "achieved_goal", "desired_goal")


def goal_problems(env: GoalEnv, transitions: Sequence[TimeStep]) -> list[str]:
    """What is wrong with a bare goal env, judged on concrete results of its `step`."""
    name = type(env).__name__
    if problem := _space_problem(env.observation_space, name):
        return [problem]
    if not defines(env, "reward"):
        return [
            f"{name} has no reward function. Add compute_reward(self, achieved_goal, desired_goal, "
            "info), written for one pair of goals, and call it in step."
        ]
    if not transitions:
        return []
    steps = jax.tree.map(lambda *leaves: jnp.stack(leaves), *transitions)
    problems = [
        _function_problem(env, field, steps) for field in GOAL_FIELDS if defines(env, field)
    ]
    if not defines(env, "terminated"):
        problems.append(_ending_problem(env, steps))
    return [problem for problem in problems if problem]


def _space_problem(space: Space[Any], name: str) -> str | None:
    missing = [key for key in _KEYS if not isinstance(space, Dict) or key not in space.spaces]
    if missing:
        return (
            f"{name}.observation_space is {space}, which lacks {missing}. Make it "
            "gymnasium.spaces.Dict(observation=..., achieved_goal=goals, desired_goal=goals)."
        )
    mismatch = goal_mismatch(space)
    return mismatch and f"In {name}.observation_space, {mismatch}"


def _evaluate(env: GoalEnv, field: str, steps: TimeStep, desired: PyTree[Array]) -> np.ndarray:
    name, function = f"{type(env).__name__}.compute_{field}", getattr(env, f"compute_{field}")

    def compute(achieved: PyTree[Array], desired: PyTree[Array], info: Info) -> jax.Array:
        return for_each_pair(function, name, field, achieved, desired, info)

    return np.asarray(jax.jit(compute)(steps.obs["achieved_goal"], desired, steps.info))


def _function_problem(env: GoalEnv, field: str, steps: TimeStep) -> str | None:
    name = type(env).__name__
    try:
        computed = _evaluate(env, field, steps, steps.obs["desired_goal"])
        at_goal = _evaluate(env, field, steps, steps.obs["achieved_goal"])
    except EnvError as error:
        return str(error)
    except Exception as error:
        return (
            f"{name}.compute_{field} raised {error!r} for one pair of goals and a step's info. "
            "Write it for one pair with no batch axis, and return from step each key that it reads."
        )
    given = np.asarray(getattr(steps, field))
    differs = ~np.isclose(computed.astype(float), given.astype(float), 1e-5, 1e-6, equal_nan=True)
    if differs.any():
        row = np.argmax(differs)
        pair = {key: trees.rows(steps.obs[key], row) for key in _KEYS[1:]}
        return (
            f"In {name}.step, {field} is {given[row]}, but compute_{field} gives {computed[row]} "
            f"for that step's {trees.summarize(pair)}. Write {field} = self.compute_{field}("
            'obs["achieved_goal"], obs["desired_goal"], info) with the new obs, and put anything '
            "else that it depends on in info."
        )
    if np.isfinite(computed).all() and not np.isfinite(at_goal).all():
        return (
            f"{name}.compute_{field} is not finite when the two goals are equal, as they often are "
            "in hindsight. Add a small constant before dividing by the distance or taking its log."
        )
    first = trees.rows((steps.obs["achieved_goal"], steps.obs["desired_goal"], steps.info), 0)
    if field == "reward" and not any(jax.tree.leaves(inputs_read(env.compute_reward, *first)[1])):
        return (
            f"{name}.compute_reward never reads desired_goal, so hindsight would change no reward. "
            "Compare the two goals in it, and do not read is_success from info."
        )
    return None


def _ending_problem(env: GoalEnv, steps: TimeStep) -> str | None:
    """An env that ends exactly when it earns the goal's reward has to say so."""
    try:
        at_goal = _evaluate(env, "reward", steps, steps.obs["achieved_goal"])
    except Exception:  # `_function_problem` says why.
        return None
    reached, terminated = np.isclose(steps.reward, at_goal), np.asarray(steps.terminated)
    if terminated.any() and not terminated.all() and (reached == terminated).all():
        return (
            f"{type(env).__name__} terminates when it reaches its goal, so a relabeled step must "
            "too. Add compute_terminated(self, achieved_goal, desired_goal, info), and call it in "
            "step."
        )
    return None
