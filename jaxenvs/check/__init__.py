"""`check_env`: all that is wrong with an env, in words that its author can act on."""

import inspect
from collections.abc import Callable
from typing import Any

from gymnasium.envs.registration import EnvSpec

from jaxenvs.check.contract import contract_problems
from jaxenvs.check.episodes import episode_problems, play
from jaxenvs.check.goals import goal_problems
from jaxenvs.check.host import host_problems
from jaxenvs.core import trees
from jaxenvs.core.env import Env
from jaxenvs.core.errors import EnvError, UsageError
from jaxenvs.core.goal import GoalEnv
from jaxenvs.core.time_limit import split_limit
from jaxenvs.registry import backends, ids, names, resolver


def check_env(env: Env[Any] | str | EnvSpec | Callable[..., object]) -> None:
    """Check one env, on the backend where `make_vec` would run it.

    For a native env it checks the spaces, the shapes and dtypes of what `reset` and `step` return,
    that both are pure and can be traced, and, over 2,048 random steps, that observations stay in
    their space and that values stay finite. For a `GoalEnv` it also checks the goals and
    `compute_reward`.

    A host env plays 512 random steps twice. It must build and step, keep its observations in their
    space and its values finite, repeat itself from one seed, and pay what its `compute_reward`
    gives, if it has one.

    Args:
        env: a native env, an id, an `EnvSpec`, or a function that makes an env.

    Raises:
        EnvError: listing every problem found, each with its remedy.
    """
    if trees.is_tracing():
        raise UsageError("check_env plays episodes and reads their values. Call it outside jit.")
    if inspect.isclass(env) and names.is_native(env):
        raise UsageError(
            f"check_env takes an instance of a native env, not the class {env.__name__}. "
            f"Write check_env({env.__name__}())."
        )
    is_factory = callable(env) and not names.is_native(env)
    check_entry(env, resolver.backend_of_factory(env, {}) if is_factory else None)


def check_entry(source: Any, backend: str | None) -> None:
    """`check_env` for an entry of `make_vec` and its `backend=`."""
    source, backend, keywords = entry = backends.locate(source, backend, {})
    if backend == "jax":
        env = ids.make(source, **keywords) if isinstance(source, str) else ids.build(source, {})
        env, limit = split_limit(env)
        name, problems = type(env).__name__, _native_problems(env, limit)
    else:
        name, problems = host_problems(entry)
    problems = list(dict.fromkeys(problems))
    if problems:
        count = f"{len(problems)} problem{'s' * (len(problems) > 1)}"
        listing = "".join(f"\n{number}. {text}" for number, text in enumerate(problems, 1))
        raise EnvError(f"{name} has {count}:{listing}")


def _native_problems(env: Env[Any], limit: int | None) -> list[str]:
    problems = contract_problems(env)
    try:
        traj = play(env, limit)
    except Exception as error:  # The checks on a single step say why, if they can.
        problems += goal_problems(env, []) if isinstance(env, GoalEnv) else []
        return problems or [f"In a compiled batch it raised {type(error).__name__}: {error}"]
    return problems + episode_problems(env, traj)
