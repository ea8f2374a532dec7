"""From an entry of `make_vec` to a function that builds one env, here or in a worker."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from jaxenvs.core.errors import UsageError, import_extra, suggest, whole_number

from . import crafter_env
from .sources import make_from_spec


class Source(NamedTuple):
    """A factory that takes no argument. An id's leaves its time limit to the batch."""

    factory: Callable[[], object]
    id: str | None = None
    max_episode_steps: int | None = None
    ends_by_itself: bool = False


def resolve(entry: str | Callable[..., object], env_kwargs: dict[str, Any]) -> Source:
    """The source for an id or a factory."""
    if not isinstance(entry, str):
        return Source(functools.partial(entry, **env_kwargs))
    kwargs = dict(env_kwargs)
    if entry == "Crafter-v1" and entry not in gymnasium.registry:
        import_extra("crafter", "crafter")
        if "seed" in kwargs:
            raise UsageError("Crafter-v1 is seeded from the key of reset. Leave out seed=.")
        length = kwargs.pop("length", crafter_env.DEFAULT_LENGTH)
        limit = whole_number("length", length) if length else None
        factory = functools.partial(crafter_env.make_crafter, length=None, **kwargs)
        return Source(factory, entry, limit)
    module, _, name = entry.rpartition(":")
    is_atari = name.startswith("ALE/")
    if is_atari:
        import_extra("ale_py", "atari")  # Importing it registers the ids.
    spec = _find_spec(module, name)
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    limit = None if limit in (None, -1) else whole_number("max_episode_steps", limit)
    has_frame_limit = is_atari and bool((spec.kwargs | kwargs).get("max_num_frames_per_episode"))
    factory = functools.partial(make_from_spec, spec, module, kwargs)
    return Source(factory, entry, limit, has_frame_limit)


def _find_spec(module: str, name: str) -> EnvSpec:
    try:
        if module:
            importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"The id '{module}:{name}' needs the module {module}, which could not be imported "
            f"({error}). Install it, or correct the name."
        ) from error
    try:
        namespace, bare, version = parse_env_id(name)
        if version is None:
            version = find_highest_version(namespace, bare)
        return gymnasium.spec(get_env_id(namespace, bare, version))
    except gymnasium.error.Error as error:
        hint = suggest(name, gymnasium.registry) or f" {error}"
        raise UsageError(f"Gymnasium has no env with the id {name!r}.{hint}") from None
