"""Reading a name as `gymnasium.make` reads it: a module to import, an id and perhaps a version."""

import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Collection
from types import ModuleType
from typing import Any, NoReturn

import gymnasium

from jaxenvs.core.env import Env
from jaxenvs.core.errors import UsageError, import_extra, suggest

CRAFTER = "Crafter-v1"  # The Gymnasium backend has it, though Gymnasium's registry does not.

_NEAREST_GAME = "jaxenvs.adapters.atari.options:nearest_id"
_ATARI_ID = re.compile(r"ALE/|\w+NoFrameskip(-v\d+)?$")
# Packages that register well-known ids when imported, by the start of those ids.
_PACKAGES = {
    "gymnasium_robotics": ("Fetch", "HandManip", "Adroit", "Franka", "PointMaze_", "AntMaze_"),
    "minigrid": ("MiniGrid-", "BabyAI-"),
    "highway_env": ("highway-", "parking-", "merge-", "roundabout-", "intersection-"),
    "shimmy": ("dm_control/", "bsuite/"),
}


def is_native(source: object) -> bool:
    """Whether it is a `jaxenvs.Env`, or such a class."""
    return isinstance(source, Env) or (inspect.isclass(source) and issubclass(source, Env))


def latest(name: str, known: Collection[str]) -> str | None:
    """The id that a name means: itself, or with no version its highest. None if there is none."""
    if name in known:
        return name
    versions = _versions(name, known)
    return versions[-1] if versions else None


def _versions(name: str, known: Collection[str]) -> list[str]:
    parts = (one.rpartition("-v") for one in known)
    numbers = sorted(
        {int(number) for bare, _, number in parts if bare == name and number.isdecimal()}
    )
    return [f"{name}-v{number}" for number in numbers]


def is_installed(package: str) -> bool:
    """Whether a top-level package is there to import. It is not imported."""
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))


def host_ids(name: str) -> list[str]:
    """The ids that Gymnasium's backend has, with Atari's if `name` is none of the others."""
    is_unknown = latest(name, [*gymnasium.registry, CRAFTER]) is None
    if is_unknown and (is_installed("ale_py") or _ATARI_ID.match(name)):
        register_atari()
    return [*gymnasium.registry, CRAFTER]


def register_atari() -> None:
    """Import ale-py, which registers its ids, and keep any that the user has under those names."""
    before = dict(gymnasium.registry)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overriding environment")
        import_extra("ale_py", "atari")
    gymnasium.registry.update(before)


def split(text: str) -> tuple[ModuleType | None, str]:
    """The module of "module:name", which is imported, and the name."""
    module, colon, name = text.rpartition(":")
    if not colon:
        return None, name
    if not all(module.split(".")) or ":" in module or not name:
        raise UsageError(f"{text!r} is no id. Write 'Id-v0', 'module:Id-v0' or 'module:Class'.")
    if module == "ale_py":
        register_atari()
    try:
        return importlib.import_module(module), name
    except ImportError as error:
        raise UsageError(
            f"The id {text!r} needs the module {module}, which could not be imported "
            f"({error}). Install it, or correct the name."
        ) from error


def named_object(text: str) -> Any:
    """The class, function or native env that "module:name" names. None if the name is an id."""
    module, name = split(text)
    if module is None:
        return None
    try:
        found = pkgutil.resolve_name(f"{module.__name__}:{name}")
    except (AttributeError, ValueError):
        return None
    if is_native(found):
        return found
    # "gymnasium.envs.box2d:LunarLander" is an id with no version too, and that has a time limit.
    spec = gymnasium.registry.get(latest(name, gymnasium.registry) or "")
    creator = spec and spec.entry_point
    home = creator if isinstance(creator, str) else getattr(creator, "__module__", "")
    return found if callable(found) and _package(home) != _package(module.__name__) else None


def _package(path: str) -> str:
    return re.split("[.:]", path)[0]


def refuse_unknown(name: str, known: Collection[str], hint: str = "") -> NoReturn:
    """Say what an id that nothing has may have meant, starting with `hint`."""
    start = f"No env has the id {name!r}.{hint}"
    has_atari = is_installed("ale_py")
    game = pkgutil.resolve_name(_NEAREST_GAME)(name) if has_atari else None
    if game:
        raise UsageError(f"{start} Did you mean {game!r}?")
    if versions := _versions(name.rpartition("-v")[0], known):
        raise UsageError(
            f"{start} Did you mean {versions[-1]!r}? That version is deprecated or was never "
            f"released: the installed packages have {', '.join(versions)}."
        )
    for package, starts in _PACKAGES.items():
        if name.startswith(starts) and package not in sys.modules:
            raise UsageError(
                f"{start} The package {package} registers such ids: pip install "
                f"{package.replace('_', '-')}, and write '{package}:{name}'."
            )
    raise UsageError(
        f"{start}{suggest(name, known)} If a package registers it with Gymnasium, import that "
        f"first, or write 'package:{name}'."
        + ("" if has_atari else " Atari's ids need the extra jaxenvs[atari].")
    )
