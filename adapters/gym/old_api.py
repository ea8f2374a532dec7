"""Envs written for Gym's old API: a bare observation from `reset`, and four values from `step`."""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces


def modern_space(space: Any) -> Any:
    """A look-alike of a space, such as Gym's, as Gymnasium's. Anything else is left as it is."""
    if isinstance(space, spaces.Space):
        return space
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return spaces.Dict([(key, modern_space(part)) for key, part in parts.items()])
    if hasattr(space, "spaces"):
        return spaces.Tuple([modern_space(part) for part in parts])
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "low"):
        return spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype).type)
    if type(space).__name__ == "MultiBinary":
        return spaces.MultiBinary(space.n)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    return space


def reset(env: Any, seed: int | None, space: Any) -> tuple[Any, Any]:
    """Reset an env of either API, whose observations are in `space`: its observation and info."""
    result = env.reset() if seed is None else _reset_with_seed(env, seed)
    if not _ends_in_dict(result):
        return result, {}
    # An old env's observation can look like an observation and an info.
    is_alike = isinstance(space, spaces.Tuple) and len(space) == 2
    if is_alike and isinstance(space[1], spaces.Dict) and not _ends_in_dict(result[0]):
        return result, {}
    return result


def _ends_in_dict(value: object) -> bool:
    return (
        isinstance(value, (tuple, list))
        and len(value) == 2
        and isinstance(value[1], (dict, Mapping))
    )


def _reset_with_seed(env: Any, seed: int) -> Any:
    if callable(getattr(env, "seed", None)) and "seed" not in _parameters(env.reset):
        env.seed(seed)
    try:
        return env.reset(seed=seed)
    except TypeError as error:  # A signature would not tell: wrappers take **kwargs.
        if "keyword argument 'seed'" not in str(error) and "no keyword arg" not in str(error):
            raise
    return env.reset()


def _parameters(fn: Callable[..., object]) -> Container[str]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:  # Compiled code may have no signature.
        return ()


def five_values(result: Sequence[Any]) -> tuple[Any, Any, bool, bool, Any]:
    """An old `step`'s results in today's form. Gym's time limit marks its endings in the info."""
    obs, reward, done, info = result
    timed_out = isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated", False))
    return obs, reward, bool(done) and not timed_out, bool(done) and timed_out, info
