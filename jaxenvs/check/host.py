"""Checks on a host env, through a batch, so that it is judged as it would really run."""

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec

from jaxenvs.check.episodes import by_path, turn_problems, value_problems
from jaxenvs.core.errors import EnvError, FaultError, UsageError
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.her import relabel
from jaxenvs.loops.policies import random_policy
from jaxenvs.loops.rollout import rollout
from jaxenvs.registry.make_vec import make_vec
from jaxenvs.registry.resolver import Resolved

_STEPS = 512


def host_problems(entry: Resolved) -> tuple[str, list[str]]:
    """The env's name, and what is wrong with it."""
    source, backend, keywords = entry
    name = getattr(source, "id", None) or getattr(source, "__name__", str(source))
    try:
        with make_vec(source, backend=backend, env_kwargs=keywords) as envs:
            name = envs.task_names[0]
            (traj, faults), (again, _) = _play(envs), _play(envs)
            space = envs.single_observation_space
            seen = {"reset": by_path(space, traj.obs), "step": by_path(space, traj.next_obs)}
            problems = value_problems(name, space, traj, seen) or faults
            problems += turn_problems(name, traj, envs.capabilities.turn_based)
            if not _is_declared_random(source):
                problems += _repeat_problems(traj, again)
            return name, problems + _goal_problems(envs, traj)
    except EnvError as error:
        return name, [str(error)]
    except jax.errors.JaxRuntimeError as error:  # An env's error reaches compiled code as text.
        return name, [str(error).partition("EnvError: ")[2] or str(error)]


def _play(envs: VecEnv) -> tuple[Transition, list[str]]:
    """Random episodes from a fixed key, and their faults in words."""
    key, faults = jax.random.key(0), []
    try:
        _, traj = rollout(envs, random_policy(envs), envs.reset(key), key, _STEPS)
    except FaultError as error:
        traj, faults = error.result[1], [str(error)]
    return jax.device_get(traj), faults


def _is_declared_random(source: object) -> bool:
    spec = gymnasium.registry.get(source.rpartition(":")[2]) if isinstance(source, str) else source
    return isinstance(spec, EnvSpec) and spec.nondeterministic


def _repeat_problems(traj: Transition, again: Transition) -> list[str]:
    for field in ("obs", "next_obs", "reward", "terminated", "truncated"):
        pairs = zip(*(jax.tree.leaves(getattr(run, field)) for run in (traj, again)), strict=True)
        if not all(np.array_equal(one, other, equal_nan=True) for one, other in pairs):
            return [
                f"The same seed and actions gave another {field.removeprefix('next_')}. Call "
                "super().reset(seed=seed) in reset, set all of the state there, and draw only from "
                "self.np_random. If it cannot repeat, register it with nondeterministic=True."
            ]
    return []


def _goal_problems(envs: VecEnv, traj: Transition) -> list[str]:
    if envs.goals is not None and envs.goals.defines("reward"):
        try:
            relabel(envs, traj, jax.random.key(0))
        except UsageError as error:
            return [str(error)]
    return []
