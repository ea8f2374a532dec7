"""Messages over a socket, between the parent and a worker."""

import os
import select
import socket
import time

_HEADER = 8
_SPIN_SECONDS = 0.002


class Channel:
    """One end of a connected pair of sockets."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.set_inheritable(False)
        self._socket, self._poll = connection, select.poll()
        self._poll.register(connection, select.POLLIN)
        self._last_wait = 0.0

    def send(self, message: bytes) -> None:
        """Send one message."""
        self._socket.sendall(len(message).to_bytes(_HEADER) + message)

    def is_ready(self, seconds: float) -> bool:
        """Wait this long for a message, or for the other end to close."""
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> bytes:
        """Wait for one message. Raises `EOFError` or `OSError` once either end has closed."""
        return self._read(int.from_bytes(self._read(_HEADER)))

    def receive_eagerly(self) -> bytes:
        """Speed trick: in a tight loop of steps, stay on the core rather than sleep.

        Waking takes as long as a cheap step, and the kernel tends to wake every worker on the
        sender's core. After one long wait it sleeps at once, so a slow learner loses no CPU time.
        """
        start = time.perf_counter()
        if self._last_wait < _SPIN_SECONDS:
            while not self._poll.poll(0) and time.perf_counter() - start < _SPIN_SECONDS:
                os.sched_yield()
        message = self.receive()
        self._last_wait = time.perf_counter() - start
        return message

    def _read(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:
            more = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                raise EOFError
            data += more
        return data

    def hang_up(self) -> None:
        """End the connection, even if a forked process holds a copy of the socket."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass  # The other end went first.
        finally:
            self._socket.close()
