"""The native ids: built in, registered by the user, or offered by installed packages."""

import dataclasses
import functools
import importlib.metadata
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from jaxenvs.core.env import Env, check_fields
from jaxenvs.core.errors import EnvWarning, UsageError, suggest, whole_number
from jaxenvs.core.time_limit import TimeLimit, split_limit, with_limit
from jaxenvs.registry.builtin import BUILTIN

Factory = Callable[..., Env[Any]]


@dataclasses.dataclass(frozen=True)
class _Entry:
    factory: Factory | str  # A string is "module:name", imported on first use.
    max_episode_steps: int | None = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@functools.cache
def _entries() -> dict[str, _Entry]:
    offered = importlib.metadata.entry_points(group="jaxenvs.envs")
    plugins = {point.name: _Entry(f"{point.module}:{point.attr}") for point in offered}
    return plugins | {name: _Entry(*entry) for name, entry in BUILTIN.items()}


def registered_ids() -> list[str]:
    """Every native id, sorted."""
    return sorted(_entries())


def register(id: str, factory: Factory | str, max_episode_steps: int | None = None) -> None:
    """Add a native id. Registering one again replaces it, with a warning.

    Args:
        id: the name for `make` and `make_vec`.
        factory: an `Env` class, a function from keywords to an `Env`, or "module:name" of either.
        max_episode_steps: the id's time limit.
    """
    if not isinstance(id, str) or not (callable(factory) or isinstance(factory, str)):
        raise UsageError(
            f"register takes an id and an Env class or factory, not {id!r} and {factory!r}."
        )
    if max_episode_steps is not None:
        max_episode_steps = whole_number("max_episode_steps", max_episode_steps)
    if id in _entries():
        warnings.warn(f"{id!r} was already registered, and is replaced.", EnvWarning, stacklevel=2)
    _entries()[id] = _Entry(factory, max_episode_steps)


def make(id: str, /, **fields: Any) -> Env[Any]:
    """One native env, with its registered time limit.

    Args:
        id: one of `registered_ids()`.
        **fields: values for the env's fields, and `max_episode_steps` to replace the limit.

    Examples:
        >>> make("CartPole-v1", gravity=1.6).gravity
        1.6
    """
    if not isinstance(id, str) or id not in _entries():
        raise UsageError(
            f"No native env has the id {id!r}.{suggest(str(id), _entries())} "
            "`jaxenvs list` shows them all; Gymnasium and Atari ids work with make_vec."
        )
    entry = _entries()[id]
    limit = fields.pop("max_episode_steps", None)
    factory = entry.factory
    if isinstance(factory, str):
        try:
            factory = pkgutil.resolve_name(factory)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"{id} is registered as {factory}, which failed: {error}") from error
    env, own_limit = split_limit(build(factory, {**entry.fields, **fields}))
    if limit is None:
        limit = entry.max_episode_steps or own_limit
    return env if limit is None else with_limit(env, whole_number("max_episode_steps", limit))


def build(source: Env[Any] | Factory, fields: Mapping[str, Any]) -> Env[Any]:
    """An env with these fields, from an instance, a class or a factory."""
    if isinstance(source, Env):
        if not isinstance(source, TimeLimit):  # That one checks names against the env inside.
            check_fields(type(source), fields)
        return source.replace(**fields) if fields else source
    if inspect.isclass(source) and issubclass(source, Env):
        check_fields(source, fields)
    name = getattr(source, "__name__", repr(source))
    try:
        inspect.signature(source).bind(**fields)
    except TypeError as error:
        raise UsageError(f"{name}{inspect.signature(source)} cannot be called: {error}.") from None
    env = source(**fields)
    if not isinstance(env, Env):
        raise UsageError(
            f"{name} returned a {type(env).__name__}, not a jaxenvs.Env. "
            "For a Gymnasium env, use make_vec(factory, n, backend='gymnasium')."
        )
    return env
