"""Checks on the values that an env gives over random episodes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.check.goals import goal_problems
from jaxenvs.core import spaces, trees
from jaxenvs.core.env import Env
from jaxenvs.core.goal import GoalEnv
from jaxenvs.core.timestep import TimeStep, Transition
from jaxenvs.loops.policies import random_policy
from jaxenvs.loops.rollout import rollout
from jaxenvs.registry.make_vec import make_vec

_ENVS, _STEPS = 8, 256


def episode_problems(env: Env, max_episode_steps: int | None) -> list[str]:
    """Values outside the observation space, non-finite values, and a goal env's problems."""
    name = type(env).__name__
    try:
        envs = make_vec(env, _ENVS, max_episode_steps=max_episode_steps, reset_strategy="select")
    except Exception:  # The checks on a single step say why.
        return goal_problems(env, []) if isinstance(env, GoalEnv) else []

    @jax.jit
    def run(key: jax.Array) -> Transition:
        return rollout(envs, random_policy(envs), envs.reset(key), key, _STEPS)[1]

    traj = jax.device_get(run(jax.random.key(0)))
    problems: list[str] = []

    def note(bad: np.ndarray, values: np.ndarray, method: str, text: str) -> None:
        """Describe the earliest bad row."""
        if bad.any():
            row = tuple(np.argwhere(bad)[0])
            moment = f" on step {traj.episode_length[row]} of an episode" * (method == "step")
            problems.append(f"In {name}.{method}, " + text.format(f"{values[row]}{moment}"))

    def check_obs(path: str, space: Any, obs: np.ndarray, next_obs: np.ndarray) -> None:
        path = path.replace("{", "{{").replace("}", "}}")
        low, high = spaces.bounds(space)
        for method, values, rows in (("reset", obs, traj.first), ("step", next_obs, traj.valid)):
            axes = tuple(range(2, values.ndim))
            finite = np.isfinite(values).all(axes)
            inside = ((values >= low) & (values <= high)).all(axes)
            note(rows & ~finite, values, method, f"{path} is not finite: {{}}. {_FINITE_ADVICE}")
            text = f"{path} is {{}}, outside its space {space}. Clip it, or widen the space."
            note(rows & finite & ~inside, values, method, text)

    spaces.map_space(check_obs, envs.single_observation_space, traj.obs, traj.next_obs, path="obs")
    text = f"reward is not finite: {{}}. {_FINITE_ADVICE}"
    note(~np.isfinite(traj.reward), traj.reward, "step", text)
    if isinstance(env, GoalEnv):
        problems += goal_problems(env, _some_steps(traj))
    return problems


_FINITE_ADVICE = "Look for a division by zero, an overflow, or a log or root of a negative number."


def _some_steps(traj: Transition) -> list[TimeStep]:
    """A few steps with each kind of outcome, so that a rare success is among them."""
    steps = TimeStep(traj.next_obs, traj.reward, traj.terminated, traj.truncated, traj.info)
    by_reward = np.argsort(traj.reward, axis=None)
    rows = [*by_reward[:4], *by_reward[-4:], *np.flatnonzero(traj.terminated)[:4], *range(8)]
    return [
        jax.tree.map(jnp.asarray, trees.rows(steps, np.unravel_index(row, traj.reward.shape)))
        for row in rows
    ]
