"""The script that a worker process runs: `python worker.py [BELL] SOCKET MEMORY PARENT`.

Importing `jaxenvs` would import JAX, which takes seconds and much memory. So this is run by its
path, and loads the few modules that it needs under another package's name.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import io
import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
import types
from typing import Any

_PACKAGE = "_jaxenvs_worker"


class _Unpickler(pickle.Unpickler):
    """Finds our own functions in their light copies, and arrays in the shared memory."""

    descriptor: int
    light_modules: tuple[str, ...] = ()
    memory: Any = None

    def find_class(self, module: str, name: str) -> Any:
        if module in self.light_modules:
            module = module.replace("jaxenvs.adapters", _PACKAGE, 1)
        return super().find_class(module, name)

    def persistent_load(self, place: Any) -> Any:
        import numpy as np

        if _Unpickler.memory is None:
            _Unpickler.memory = mmap.mmap(_Unpickler.descriptor, 0)
        offset, shape, dtype, strides = place
        return np.ndarray(shape, dtype, _Unpickler.memory, offset, strides)


def _load(message: bytes | bytearray) -> Any:
    return _Unpickler(io.BytesIO(message)).load()


class _ParentsModules:
    """A last resort for imports: modules that the parent loaded from outside `sys.path`."""

    def __init__(self, places: dict[str, tuple[str | None, list[str] | None]]) -> None:
        self._places = places

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self._places:
            return None
        file, folders = self._places[name]
        if file is not None:
            return importlib.util.spec_from_file_location(
                name, file, submodule_search_locations=folders
            )
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = folders or []
        return spec


def _leave_with(parent: int) -> None:
    """An idle worker sees its socket close. This is for one that is stuck in an env."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(1)  # Time for the envs to close.
    os.killpg(0, signal.SIGKILL)  # This worker leads its group, and its envs' children are in it.


def _serve() -> None:
    *bell, connection, _Unpickler.descriptor, parent = map(int, sys.argv[1:])
    del sys.argv[1:]  # An env may parse them.
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    for descriptor in (*bell, _Unpickler.descriptor):
        os.set_inheritable(descriptor, False)
    package = sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    package.__path__ = [os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]
    end = socket.socket(fileno=connection)
    channel = importlib.import_module(f"{_PACKAGE}.host.channel").Channel(end)
    setup = pickle.loads(channel.receive())
    sys.path[:] = setup["path"]
    sys.meta_path.append(_ParentsModules(setup["modules"]))
    _Unpickler.light_modules = setup["light_modules"]
    stepper = _load(setup["make_stepper"])(_load)
    serving = importlib.import_module(f"{_PACKAGE}.host.serving")
    try:
        serving.Server(stepper, channel, bell[0] if bell else None, _load).run()
    finally:
        stepper.close()
        end.close()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # The parent hung up.
        _serve()
