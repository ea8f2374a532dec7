"""Messages over a socket, between the parent and a worker."""

import contextlib
import os
import select
import socket
import time
from multiprocessing.connection import Connection

_SPIN_SECONDS = 0.002


class Channel(Connection):
    """One end of a connected pair of sockets. Once either end closes, a read raises."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)
        end.set_inheritable(False)
        super().__init__(end.detach())
        self._poller, self._last_wait = select.poll(), 0.0
        self._poller.register(self, select.POLLIN)

    def is_ready(self, seconds: float) -> bool:
        """Wait this long for a message, or for the other end to close. `poll` is far slower."""
        return bool(self._poller.poll(seconds * 1000))

    def receive_eagerly(self) -> bytes:
        """Speed trick: in a tight loop of steps, stay on the core rather than sleep.

        Waking takes as long as a cheap step, and the kernel tends to wake every worker on the
        sender's core. After one long wait it sleeps at once, so a slow learner loses no CPU time.
        """
        start = time.perf_counter()
        if self._last_wait < _SPIN_SECONDS:
            while not self.is_ready(0) and time.perf_counter() - start < _SPIN_SECONDS:
                os.sched_yield()
        message = self.recv_bytes()
        self._last_wait = time.perf_counter() - start
        return message

    def hang_up(self) -> None:
        """End the connection, even if a forked process holds a copy of the socket."""
        with self, socket.socket(fileno=os.dup(self.fileno())) as end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)  # It fails if the other end went first.
