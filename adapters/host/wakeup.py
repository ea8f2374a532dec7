"""Hearing of signals on another thread than the main one, through Python's wakeup fd."""

import contextlib
import os
import selectors
import signal
import socket
import threading
from collections.abc import Callable

_SOON_SECONDS = 0.1


class Wakeup:
    """A process has one wakeup fd, so this passes all that it reads to the one that it replaced.

    Args:
        on_signal: is called on a thread of this object, and must call `read`. If it returns true,
            it is called again soon, with or without a signal.
    """

    def __init__(self, on_signal: Callable[[], bool]) -> None:
        self._on_signal = on_signal
        # Never closed: a library that replaced the fd in its turn may put it back at any time.
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._replaced: tuple[int, os.stat_result] | None = None

    def install(self) -> None:
        """On the main thread: become the wakeup fd."""
        if self._sockets is None:
            self._sockets = socket.socketpair()
            for end in self._sockets:
                end.setblocking(False)
            threading.Thread(
                target=self._wait, args=self._sockets[:1], name="jaxenvs-signals", daemon=True
            ).start()
        own = self._sockets[1].fileno()
        replaced = signal.set_wakeup_fd(own, warn_on_full_buffer=False)
        if replaced != own:
            self._replaced = None
            with contextlib.suppress(OSError):  # There was none.
                self._replaced = replaced, os.fstat(replaced)

    def uninstall(self) -> None:
        """On the main thread: put back the fd that was replaced, unless another came since."""
        if self._sockets is not None:
            current = signal.set_wakeup_fd(self._replaced_fd())
            if current != self._sockets[1].fileno():
                signal.set_wakeup_fd(current)

    def read(self) -> bytes:
        """The numbers of the signals since the last read."""
        numbers = b""
        with contextlib.suppress(OSError):  # Nothing has come, or there is nobody to tell.
            if self._sockets is not None:
                numbers = self._sockets[0].recv(4096)
                os.write(self._replaced_fd(), numbers)
        return numbers

    def _replaced_fd(self) -> int:
        """-1 if it was closed, since its number may now be another file's."""
        with contextlib.suppress(OSError):
            if (old := self._replaced) and os.path.samestat(os.fstat(old[0]), old[1]):
                return old[0]
        return -1

    def _wait(self, reader: socket.socket) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            while True:
                selector.select(_SOON_SECONDS if self._on_signal() else None)
