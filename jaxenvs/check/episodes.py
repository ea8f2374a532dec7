"""Checks on the values that an env gives over random episodes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxenvs.check.goals import goal_problems
from jaxenvs.core import faults, spaces, trees
from jaxenvs.core.env import Env, MultiAgentEnv, State
from jaxenvs.core.faults import Fault
from jaxenvs.core.goal import GoalEnv
from jaxenvs.core.timestep import TimeStep, Transition
from jaxenvs.loops.policies import random_policy
from jaxenvs.loops.rollout import rollout
from jaxenvs.registry.make_vec import make_vec
from jaxenvs.vector.native import signature

_ENVS, _STEPS = 8, 256
_FINITE_ADVICE = (
    ". Look for a division by zero, an overflow, or a log or root of a negative number."
)


class _Exposed(Env[State]):
    """Reports what a batch hides: observations before their cast, and NaNs in the state."""

    env: Env[State]

    @property
    def observation_space(self) -> Space[Any]:
        return self.env.observation_space

    @property
    def action_space(self) -> Space[Any]:
        return self.env.action_space

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        return self._expose(*self.env.reset(key))

    def step(self, state: State, action: PyTree[Array]) -> tuple[State, TimeStep]:
        return self._expose(*self.env.step(state, action))

    def _expose(self, state: State, ts: TimeStep) -> tuple[State, TimeStep]:
        parts = by_path(self.observation_space, ts.obs)
        raw = {path: jnp.asarray(value) for path, value in parts.items()}
        nans = {
            f"state{jax.tree_util.keystr(path)}": jnp.isnan(leaf).any()
            for path, leaf in jax.tree.leaves_with_path(state)
            if jnp.issubdtype(jnp.asarray(leaf).dtype, jnp.inexact)
        }
        return state, ts.replace(info={"own": ts.info, "obs": raw, "nan": nans})


class _ExposedAgents(_Exposed[State], MultiAgentEnv[State]):
    env: MultiAgentEnv[State]

    @property
    def agents(self) -> Sequence[str]:
        return self.env.agents

    @property
    def observation_spaces(self) -> Mapping[str, Space[Any]]:
        return self.env.observation_spaces

    @property
    def action_spaces(self) -> Mapping[str, Space[Any]]:
        return self.env.action_spaces

    def _expose(self, state: State, ts: TimeStep) -> tuple[State, TimeStep]:
        agents: Any = signature.read_agents(self.env)
        return super()._expose(state, signature.stacked(ts, agents, type(self.env).__name__))


def play(env: Env, max_episode_steps: int | None) -> Transition:
    """Random episodes in a batch, for `episode_problems`."""
    exposed = _ExposedAgents(env) if isinstance(env, MultiAgentEnv) else _Exposed(env)
    envs = make_vec(exposed, _ENVS, max_episode_steps=max_episode_steps, reset_strategy="select")

    @jax.jit
    def run(key: jax.Array) -> Transition:
        return rollout(envs, random_policy(envs), envs.reset(key), key, _STEPS)[1]

    return jax.device_get(run(jax.random.key(0)))


def episode_problems(env: Env, traj: Any) -> list[str]:
    """Values outside the observation space, non-finite values, and a goal env's problems."""
    name, infos = type(env).__name__, {"reset": traj.reset_info, "step": traj.info}
    raw = {method: info["obs"] for method, info in infos.items()}
    problems = value_problems(name, env.observation_space, traj, raw)
    for method, info in () if problems else infos.items():  # Or it would repeat the above.
        for path, is_nan in info["nan"].items():
            nans = np.full(is_nan.shape, np.nan)
            problems += _earliest(name, method, traj, is_nan, nans, f"{path} holds", _FINITE_ADVICE)
    problems += turn_problems(name, traj, getattr(env, "turn_based", None))
    if isinstance(env, GoalEnv):
        problems += goal_problems(env, _some_steps(traj))
    return problems


def value_problems(
    name: str, space: Space[Any], traj: Any, observations: Mapping[str, Mapping[str, np.ndarray]]
) -> list[str]:
    """Bad observations and rewards. `observations` has "reset" and "step", each by `by_path`."""
    problems = []

    def check_obs(path: str, leaf: Space[Any]) -> None:
        low, high = spaces.bounds(leaf)
        for method, parts in observations.items():
            values = parts[path].astype(low.dtype) if low.dtype.kind == "f" else parts[path]
            axes = tuple(range(2, values.ndim))
            finite = np.isfinite(values).all(axes)
            inside = ((values >= low) & (values <= high)).all(axes)
            advice = f", outside its space {leaf}. Clip it, or widen the space."
            find = functools.partial(_earliest, name, method, traj)
            problems.extend(find(~finite, values, f"{path} is not finite:", _FINITE_ADVICE))
            problems.extend(find(finite & ~inside, values, f"{path} is", advice))

    spaces.map_space(check_obs, space, path="obs")
    is_bad = ~np.isfinite(traj.reward).all(axis=tuple(range(2, traj.reward.ndim)))
    subject = "reward is not finite:"
    return problems + _earliest(name, "step", traj, is_bad, traj.reward, subject, _FINITE_ADVICE)


def turn_problems(name: str, traj: Any, turn_based: bool | None) -> list[str]:
    """Moments in a running episode at which nobody can act, or the wrong number do."""
    problems = []
    is_stuck = traj.valid & faults.has(traj.fault, Fault.NO_LEGAL_ACTION)
    if is_stuck.any():
        problems.append(
            f"In {name}, action_mask allows nothing to one who must act: "
            f"{traj.action_mask[is_stuck][0]}. End the episode there, or keep a pass legal."
        )
    if traj.acting is not None:
        counts = traj.acting.sum(-1)
        is_wrong = traj.valid & (counts != 1 if turn_based else counts == 0)
        if is_wrong.any():
            problems.append(
                f"In {name}, acting is {traj.acting[is_wrong][0]} while the episode goes on. Name "
                f"{'exactly' if turn_based else 'at least'} one agent that has not finished."
            )
    return problems


def by_path(space: Space[Any], obs: PyTree) -> dict[str, Any]:
    """The parts of an observation, by names such as "obs['goal']"."""
    parts: dict[str, Any] = {}
    spaces.map_space(lambda path, _, value: parts.update({path: value}), space, obs, path="obs")
    return parts


def _earliest(
    name: str, method: str, traj: Any, bad: np.ndarray, values: np.ndarray, subject: str, rest: str
) -> list[str]:
    """The first bad row that this method gave, in words; or nothing."""
    bad = bad & (traj.first if method == "reset" else traj.valid)
    if not bad.any():
        return []
    row = tuple(np.argwhere(bad)[0])
    moment = f" on step {traj.episode_length[row]} of an episode" * (method == "step")
    return [f"In {name}.{method}, {subject} {values[row]}{moment}{rest}"]


def _some_steps(traj: Transition) -> list[TimeStep]:
    """A few steps with each kind of outcome, so that a rare success is among them."""
    steps = TimeStep(traj.next_obs, traj.reward, traj.terminated, traj.truncated, traj.info["own"])
    by_reward = np.argsort(traj.reward, axis=None)
    rows = [*by_reward[:4], *by_reward[-4:], *np.flatnonzero(traj.terminated)[:4], *range(8)]
    return [
        jax.tree.map(jnp.asarray, trees.rows(steps, np.unravel_index(row, traj.reward.shape)))
        for row in rows
    ]
