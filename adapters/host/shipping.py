"""What a worker needs in order to build envs as this process would."""

import contextlib
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium

from jaxenvs.core.errors import UsageError


def can_ship(factory: Callable[[], Any]) -> bool:
    """Whether the factory can be pickled."""
    try:
        cloudpickle.dumps(factory)
    except Exception:
        return False
    return True


def pack_setup(factory: Callable[[], Any], *, spins: bool) -> bytes:
    """A worker's first message. Lambdas, and classes from a script or notebook, go by value."""
    try:
        pickled = cloudpickle.dumps(factory)
    except Exception as error:
        raise UsageError(
            f"The factory cannot be sent to a worker ({error!r}). Create such objects inside "
            "the factory, or pass workers=0."
        ) from error
    setup = {"factory": pickled, "specs": _specs(), "spins": spins}
    return pickle.dumps(setup | {"path": list(map(str, sys.path)), "modules": _own_modules()})


def _specs() -> dict[str, bytes]:
    """Gymnasium's registry, since a factory may use an id that only this process registered."""
    specs = {}
    for name, spec in list(gymnasium.registry.items()):
        with contextlib.suppress(Exception):  # An unrelated id must not stop this batch.
            specs[name] = cloudpickle.dumps(spec)
    return specs


def _own_modules() -> dict[str, tuple[str | None, list[str] | None]]:
    """The files and folders of modules that are not installed, in case no path leads to them."""
    places: dict[str, tuple[str | None, list[str] | None]] = {}
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name == "__main__":
            continue
        file, folders = vars(module).get("__file__"), vars(module).get("__path__")
        if isinstance(file, str) and not file.startswith((sys.prefix, sys.base_prefix)):
            places[name] = file, folders if isinstance(folders, list) else None
            while "." in name:
                name = name.rpartition(".")[0]
                places.setdefault(name, (None, None))
    return places
