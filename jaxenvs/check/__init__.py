"""`check_env`: all that is wrong with a native env, in words that its author can act on."""

import inspect
from typing import Any

from jaxenvs.check.contract import contract_problems
from jaxenvs.check.episodes import episode_problems, play
from jaxenvs.check.goals import goal_problems
from jaxenvs.core.env import Env
from jaxenvs.core.errors import EnvError, UsageError
from jaxenvs.core.goal import GoalEnv
from jaxenvs.core.time_limit import split_limit
from jaxenvs.registry.ids import make


def check_env(env: Env[Any] | str) -> None:
    """Check one native env.

    It checks the spaces, the shapes and dtypes of what `reset` and `step` return, that both are
    pure and can be traced, and, over 2,048 random steps, that observations stay in their space and
    that values stay finite. For a `GoalEnv` it also checks the goals and `compute_reward`.

    Args:
        env: an instance, or a native id.

    Raises:
        EnvError: listing every problem found, each with its remedy.
    """
    env = make(env) if isinstance(env, str) else env
    if not isinstance(env, Env):
        found = f"the class {env.__name__}" if inspect.isclass(env) else f"a {type(env).__name__}"
        raise UsageError(f"check_env takes an instance of jaxenvs.Env or a native id, not {found}.")
    bare, limit = split_limit(env)
    problems = contract_problems(bare)
    try:
        traj = play(bare, limit)
    except Exception as error:  # The checks on a single step say why, if they can.
        problems += goal_problems(bare, []) if isinstance(bare, GoalEnv) else []
        problems = problems or [f"In a compiled batch it raised {type(error).__name__}: {error}"]
    else:
        problems += episode_problems(bare, traj)
    problems = list(dict.fromkeys(problems))
    if problems:
        count = f"{len(problems)} problem{'s' * (len(problems) > 1)}"
        listing = "".join(f"\n{number}. {text}" for number, text in enumerate(problems, 1))
        raise EnvError(f"{type(bare).__name__} has {count}:{listing}")
