"""What a worker needs in order to build envs as this process would."""

import pickle
import sys
import types
from collections.abc import Callable

import cloudpickle

from jaxenvs.core.errors import UsageError

from .worker import Places


def can_ship(factory: Callable[[], object]) -> bool:
    """Whether the factory can be pickled."""
    try:
        pack_factory(factory)
    except UsageError:
        return False
    return True


def pack_factory(factory: Callable[[], object]) -> bytes:
    """Lambdas, and classes from a script or a notebook, go by value."""
    try:
        return cloudpickle.dumps(factory)
    except Exception as error:
        raise UsageError(
            f"The factory cannot be sent to a worker ({error!r}). Create such objects inside "
            "the factory, or pass workers=0."
        ) from error


def pack_setup(make_stepper: Callable[[], object]) -> tuple[bytes, bytes]:
    """A worker's first two messages: where to find modules, and how to make its stepper."""
    packages = {
        name: (sys.modules[name].__file__, list(sys.modules[name].__path__))
        for name in ("jaxenvs", "jaxenvs.adapters")
    }
    imports = list(map(str, sys.path)), packages, _own_modules()
    return pickle.dumps(imports), pickle.dumps(make_stepper)


def _own_modules() -> Places:
    """The files and folders of modules that are not installed, in case no path leads to them."""
    places: Places = {}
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
