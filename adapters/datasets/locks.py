"""Keeping other writers, and signals, out of a write."""

import contextlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxenvs.core.errors import UsageError

_HELD: weakref.WeakValueDictionary[tuple[int, ...], "FolderLock"] = weakref.WeakValueDictionary()


def try_lock(descriptor: int) -> bool:
    """Lock an open file until it is closed. False if another holds it, as HDF5's readers do."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            return not isinstance(error, BlockingIOError)
    return True


class FolderLock:
    """Keeps other processes' writers out of a folder for as long as it is referred to.

    Attributes:
        turn: held during a write, since the writers of one process share the lock.
    """

    def __init__(self, folder: Path) -> None:
        self.turn = threading.Lock()
        if sys.platform != "win32":
            descriptor = os.open(folder, os.O_RDONLY)
            weakref.finalize(self, _release, descriptor, os.getpid())
            if not try_lock(descriptor):
                raise UsageError(
                    f"Another process is writing to {folder}. Give each writer its own dataset, "
                    "or let them append in turn."
                )


def _release(descriptor: int, owner: int) -> None:
    import fcntl

    if os.getpid() == owner:  # Closing is not enough while a forked child has a copy.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def lock(folder: Path) -> FolderLock:
    """This process's lock on a folder. A notebook's forgotten writer so blocks no later one."""
    status = folder.stat()
    key = (os.getpid(), status.st_dev, status.st_ino)
    return _HELD.get(key) or _HELD.setdefault(key, FolderLock(folder))


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, and a program's own handler of SIGTERM, until the block ends."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    caught: dict[int, Any] = {}
    for number in handlers:
        signal.signal(number, caught.__setitem__)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught.items():
            handlers[number](number, frame)
