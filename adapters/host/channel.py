"""Messages over a socket, between the parent and a worker."""

import collections
import contextlib
import os
import select
import socket
import struct
import time

_SPIN_SECONDS = 0.002
_LENGTH = struct.Struct("!Q")
_READ_BYTES = 2**16


class Channel:
    """One end of a connected pair of sockets.

    Only `exchange` waits, and it reads while it writes. So two ends that both have more to say
    than the sockets hold do not block each other, and half a message blocks nobody.

    Attributes:
        inbox: the whole messages that have come, oldest first.
        outbox: the bytes that the socket has yet to take.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        end.set_inheritable(False)
        self.inbox: collections.deque[bytearray] = collections.deque()
        self.outbox = bytearray()
        self._socket, self._partial, self._last_wait = end, bytearray(), 0.0
        self._readable, self._either = select.poll(), select.poll()
        self._readable.register(end, select.POLLIN)
        self._either.register(end, select.POLLIN | select.POLLOUT)

    def post(self, message: bytes) -> None:
        """Begin to send a message. What does not fit stays in `outbox`."""
        self.outbox += _LENGTH.pack(len(message))
        self.outbox += message
        self._write()

    def exchange(self, seconds: float | None) -> bool:
        """Wait this long to read or write something, and say whether it did.

        Raises:
            EOFError: either end has hung up, and all that came before is in `inbox`.
        """
        poller = self._either if self.outbox else self._readable
        if not poller.poll(None if seconds is None else seconds * 1000):
            return False
        if self.outbox:
            self._write()
        self._read()
        return True

    def _write(self) -> None:
        try:
            del self.outbox[: self._socket.send(self.outbox)]
        except BlockingIOError:
            pass
        except (BrokenPipeError, ConnectionResetError):  # The next read says so.
            self.outbox.clear()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise EOFError
        partial = self._partial
        partial += data
        while len(partial) >= _LENGTH.size:
            stop = _LENGTH.size + _LENGTH.unpack_from(partial)[0]
            if len(partial) < stop:
                break
            self.inbox.append(partial[_LENGTH.size : stop])
            del partial[:stop]

    def send(self, message: bytes) -> None:
        """For a worker, which ends with its parent: send a whole message."""
        self.post(message)
        while self.outbox:
            self.exchange(None)

    def receive(self) -> bytearray:
        """For a worker: wait for the next message."""
        while not self.inbox:
            self.exchange(None)
        return self.inbox.popleft()

    def receive_eagerly(self) -> bytearray:
        """Speed trick: in a tight loop of steps, stay on the core rather than sleep.

        Waking takes as long as a cheap step, and the kernel tends to wake every worker on the
        sender's core. After one long wait it sleeps at once, so a slow learner loses no CPU time.
        """
        start = time.perf_counter()
        if self._last_wait < _SPIN_SECONDS and not self.inbox:
            while not self.exchange(0) and time.perf_counter() - start < _SPIN_SECONDS:
                os.sched_yield()
        message = self.receive()
        self._last_wait = time.perf_counter() - start
        return message

    def hang_up(self) -> None:
        """End the connection, even if a forked process holds a copy of the socket."""
        with self._socket, contextlib.suppress(OSError):  # It fails if the other end went first.
            self._socket.shutdown(socket.SHUT_RDWR)
