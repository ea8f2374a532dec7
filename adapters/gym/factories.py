"""From a resolved entry of `make_vec` to a function that builds one env, here or in a worker."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from jaxenvs.core.errors import MissingExtraError, UsageError, import_extra, whole_number
from jaxenvs.registry import ids, names

from . import crafter_env
from .sources import make_from_spec

# Gymnasium's envs that need a simulator: the package, and the line that installs it.
_SIMULATORS = {
    "gymnasium.envs.box2d": ("Box2D", 'pip install swig "gymnasium[box2d]"'),
    "gymnasium.envs.mujoco": ("mujoco", 'pip install "gymnasium[mujoco]", or jaxenvs[mujoco]'),
}


class Source(NamedTuple):
    """A factory that takes no argument. An id's has the time limit that is in force."""

    factory: Callable[[], object]
    id: str | None = None
    max_episode_steps: int | None = None
    ends_by_itself: bool = False


def resolve(entry: str | EnvSpec | Callable[..., object], env_kwargs: dict[str, Any]) -> Source:
    """The source for a factory, an `EnvSpec`, or an id as the registry's resolver spells it."""
    if not isinstance(entry, str | EnvSpec):
        return Source(functools.partial(entry, **env_kwargs))
    kwargs = dict(env_kwargs)
    asked = kwargs.pop("max_episode_steps", None)
    module, _, name = ("", "", entry.id) if isinstance(entry, EnvSpec) else entry.rpartition(":")
    if name == names.CRAFTER and isinstance(entry, str) and name not in gymnasium.registry:
        return _crafter(asked, kwargs)
    spec = entry if isinstance(entry, EnvSpec) else gymnasium.spec(name)
    limit = _limit(asked, spec.max_episode_steps)
    spec = dataclasses.replace(spec, entry_point=_entry_point(spec), max_episode_steps=limit)
    has_frame_limit = bool((spec.kwargs | kwargs).get("max_num_frames_per_episode"))  # Atari's.
    factory = functools.partial(make_from_spec, spec, module, kwargs)
    return Source(factory, entry if isinstance(entry, str) else name, limit, has_frame_limit)


def _limit(asked: object, registered: int | None) -> int | None:
    limit = registered if asked is None else asked
    limit = ids.NO_LIMIT if limit is None else ids.checked_limit(limit)
    return None if limit == ids.NO_LIMIT else limit


def _crafter(asked: object, kwargs: dict[str, Any]) -> Source:
    import_extra("crafter", "crafter")
    if "seed" in kwargs:
        raise UsageError("Crafter-v1 is seeded from the key of reset. Leave out seed=.")
    kwargs.pop("disable_env_checker", None)
    if kwargs.get("render_mode") in ids.RENDER_MODES:
        kwargs.pop("render_mode", None)
    length = kwargs.pop("length", crafter_env.DEFAULT_LENGTH)
    limit = _limit(asked, whole_number("length", length) if length else None)
    factory = functools.partial(crafter_env.make_crafter, length=None, **kwargs)
    return Source(factory, names.CRAFTER, limit)


def _entry_point(spec: EnvSpec) -> Any:
    """The spec's entry point in a form that a worker can load. A missing package is refused."""
    path = spec.entry_point
    if path is None:
        raise UsageError(
            f"{spec.id} has no entry_point, so nothing builds one env of it. Register it with "
            "entry_point=, or pass make_vec a function that makes one."
        )
    if not isinstance(path, str):
        return path
    for module, (package, remedy) in _SIMULATORS.items():
        if path.startswith(module) and not names.is_installed(package):
            raise MissingExtraError(f"{spec.id} needs {package}, which is missing: {remedy}.")
    if path.startswith("__main__:"):  # A worker's is another module, so the class itself goes.
        try:
            return load_env_creator(path)
        except AttributeError as error:
            raise UsageError(f"{spec.id} is built by {path}. Define that first.") from error
    return path
