"""A worker process, as its parent sees it: started, called, watched and ended."""

import collections
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import types
from collections.abc import Callable, Iterator

import numpy as np

from jaxenvs.core.errors import UsageError

from . import worker
from .channel import REPORT, RING, Channel
from .events import Event, Lost
from .interrupts import listener
from .step_flags import BUSY
from .stepper import IDLE, Reply

CHECK_SECONDS = 0.1
FLIGHT_SECONDS = 2  # What a reset allows a call in flight.
_BUILD_SECONDS = 120  # The least that `timeout` allows for starting Python and building one env.
_CLOSE_SECONDS = 5
_CLOSED = "The batch was closed during this call. Make a new one with make_vec."


class _LiveWorkers:
    """This process's workers, in all its batches.

    Attributes:
        running: those that are not stopped.
        changes: goes up whenever one is started or lost.
    """

    def __init__(self) -> None:
        self.running: set[int] = set()
        self.changes = 0


live_workers = _LiveWorkers()


class WorkerProcess:
    """A new Python process, never a fork.

    Args:
        setup: the first messages, from `pack_setup`.
        shared: the descriptors of the shared memory's file, and of any eventfd that wakes it.
        core: the one that the process must stay on, or None.

    Attributes:
        descriptor: of its socket.
        is_lost: it is known to have died, or was hung up on.
    """

    def __init__(
        self,
        setup: tuple[bytes, bytes],
        shared: tuple[int, ...],
        timeout: float | None,
        core: int | None,
    ) -> None:
        self._setup, self._shared, self._timeout = setup, shared, timeout
        self._core, self._owner, self._is_stopped = core, os.getpid(), False
        self._start()
        live_workers.running.add(id(self))

    def _start(self) -> None:
        self._detach()
        self._hung_up_at: float | None = None
        self._owed = 0  # The calls that were posted since the last reply was taken.
        self.is_lost = self._was_killed = self._has_hung = False
        self._replies: collections.deque[bytearray] = collections.deque()
        self._reports: collections.deque[bytearray] = collections.deque()
        self._last_sign: tuple[object, float] | None = None  # Of life, and when it was first seen.
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel, self.descriptor = Channel(ours), ours.fileno()
            descriptors = theirs.fileno(), *self._shared
            self._process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, *map(str, (os.getpid(), *descriptors))],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                # An env that does import JAX must not take the learner's accelerator.
                env={"OMP_NUM_THREADS": "1", **os.environ, "JAX_PLATFORMS": "cpu"},
                start_new_session=True,  # Ctrl-C is for the parent, which then closes its workers.
            )
        if self._core is not None:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._process.pid, {self._core})
        live_workers.changes += 1
        for message in self._setup:
            self._send(message, self._limit(patience=1))

    def _note_loss(self) -> None:
        self.is_lost = True
        live_workers.changes += 1

    def _detach(self) -> None:
        self._progress: list[int] | np.ndarray = [IDLE]
        self._status, self._rows = np.zeros(0, np.uint8), list[int]()

    def _send(self, message: bytes, limit: float | None) -> None:
        if self._hung_up_at is not None:
            return
        try:
            self._channel.post(message)
            if self._channel.outbox:
                self._wait_until(lambda: not self._channel.outbox, limit)
        except (EOFError, OSError):
            pass  # `reply` reports a lost worker.
        except BaseException:  # Ctrl-C may have cut the message short.
            self.hang_up()
            raise

    def post(self, call: bytes, patience: int) -> None:
        """Send a pickled `Call`. `patience` is as `Pool.call` takes it."""
        self._owed += 1
        self._send(call, self._limit(patience))

    def ring(self) -> None:
        """Have the worker look at the flags."""
        if not self.is_lost:
            with contextlib.suppress(OSError):
                self._channel.ring()

    def follow(self, rows: list[int], progress: np.ndarray, status: np.ndarray) -> None:
        """Read in these shared arrays what the worker is doing, from now on."""
        self._rows, self._progress, self._status = rows, progress, status
        progress[0] = IDLE

    def reply(self, patience: int) -> Reply:
        """That of the latest call. Ctrl-C may have left earlier ones untaken."""
        try:
            with self._receiving(self._replies, self._owed, self._limit(patience)):
                reply = pickle.loads(self._replies.pop())
                self._replies.clear()
                self._owed = 0
                return reply
        except (EOFError, OSError):
            return None, [self._loss()]

    def report(self) -> tuple[list[int], list[Event]]:
        """The rows and the events of the oldest step that had any."""
        try:
            with self._receiving(self._reports, 1, self._timeout):
                return pickle.loads(self._reports.popleft()[len(REPORT) :])
        except (EOFError, OSError):
            return self._rows, [self._loss()]

    @contextlib.contextmanager
    def _receiving(
        self, box: collections.deque[bytearray], count: int, limit: float | None
    ) -> Iterator[None]:
        try:
            self._wait_until(lambda: len(box) >= count, limit)
            yield
        except BaseException:  # After Ctrl-C, this message would be taken for the next.
            box.clear()
            self.hang_up()
            raise

    def listen(self) -> None:
        """Take in what the socket holds, with no wait."""
        try:
            self._channel.read()
            self._sort()
        except EOFError:
            self._note_loss()
        except BaseException:  # Ctrl-C may have cut a message short.
            self.hang_up()
            raise

    def _sort(self) -> None:
        inbox, self._last_sign = self._channel.inbox, None
        while inbox:
            if (message := inbox.popleft()) != RING:
                (self._reports if message.startswith(REPORT) else self._replies).append(message)

    def check(self, last_end: float, limit: float | None) -> None:
        """While it owes a step: see whether it has died, and kill it if it has hung.

        Args:
            last_end: when it last ended a step.
            limit: the seconds that it may go without a sign of life.
        """
        sign, now = (int(self._progress[0]), last_end), time.monotonic()
        if self._process.poll() is not None:  # The socket stays open if the env forked.
            self._note_loss()
        elif self._last_sign is None or self._last_sign[0] != sign:
            self._last_sign = sign, now
        elif limit is not None and now - self._last_sign[1] >= limit:
            self._has_hung = True
            self._kill()

    def _limit(self, patience: int) -> float | None:
        """The seconds that a call may go without a sign of life."""
        if self._timeout is None or not patience:
            return self._timeout
        return max(self._timeout, _BUILD_SECONDS) * patience

    def _wait_until(self, is_done: Callable[[], object], limit: float | None) -> None:
        """The one wait for a message. `limit` starts again with each sign of life.

        Raises:
            EOFError: the worker is dead, was hung up on, or went past the limit and was killed.
        """
        marker, since = self._progress[0], time.monotonic()
        while not is_done():
            if self._hung_up_at is not None:
                raise EOFError
            if self._channel.exchange(min(CHECK_SECONDS, limit or CHECK_SECONDS)):
                self._sort()
                since = time.monotonic()
                continue
            listener.check()
            # The socket stays open if the env forked, so ask the process too.
            if self._process.poll() is not None:
                if not self._channel.exchange(0):
                    raise EOFError
                self._sort()
            if self._progress[0] != marker:
                marker, since = self._progress[0], time.monotonic()
            elif limit is not None and time.monotonic() - since >= limit:
                self._has_hung = True
                self._kill()

    def _bury(self) -> str:
        """End a worker that is lost, and say how it went."""
        if self._has_hung and self._timeout is not None:
            return f"hung past timeout={self._timeout:g} seconds and was killed"
        self._wait_for_exit(2)  # Its socket closes just before it has an exit code.
        self._kill()
        code = self._process.returncode or 0
        return f"died with exit code {code}" + (f" ({signal.strsignal(-code)})" if code < 0 else "")

    def _loss(self) -> Lost:
        how = self._bury()
        if self._is_stopped:
            raise UsageError(_CLOSED) from None
        marker = int(self._progress[0])
        return Lost(None if marker == IDLE else marker // 2, how)

    def revive(self) -> None:
        """Get ready for calls, whatever happened. A new process has no envs."""
        if self._is_stopped:
            raise UsageError(_CLOSED)
        # A short wait for calls in flight is cheaper than a new worker. It may be hung, though.
        try:
            self._wait_until(lambda: len(self._replies) >= self._owed, FLIGHT_SECONDS)
            while not self.is_lost and self._channel.exchange(0):  # Reports of discarded steps.
                self._sort()
            self._replies.clear()
            self._reports.clear()
            self._owed, self._last_sign = 0, None
        except (EOFError, OSError):
            self.hang_up()
        except BaseException:
            self.hang_up()
            raise
        if self.is_lost or self._process.poll() is not None:
            self._end()
            if self._is_stopped:  # By another thread, meanwhile.
                raise UsageError(_CLOSED)
            self._start()

    def hang_up(self) -> None:
        """Begin to stop: the worker closes its envs in the background."""
        if self._hung_up_at is None and os.getpid() == self._owner:
            self._hung_up_at = time.monotonic()
            self._note_loss()
            self._channel.hang_up()

    def stop(self) -> None:
        """End the process for good."""
        if os.getpid() == self._owner:  # A forked child must leave its parent's workers alone.
            self._is_stopped = True
            live_workers.running.discard(id(self))
            self._end()
            self._detach()

    def _end(self) -> None:
        self.hang_up()
        assert self._hung_up_at is not None
        is_stepping = BUSY in self._status[self._rows]
        deadline = self._hung_up_at + (1 if self._owed or is_stepping else _CLOSE_SECONDS)
        try:
            self._wait_for_exit(max(0, deadline - time.monotonic()))
        finally:
            self._kill()

    def _kill(self) -> None:
        self.hang_up()
        if not self._was_killed:
            self._was_killed = True
            # Even after a crash, since what its envs started may live on.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._wait_for_exit(_CLOSE_SECONDS)  # A process that is stuck in a driver cannot die.

    def _wait_for_exit(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)


def pack_setup(make_stepper: Callable[[], object]) -> tuple[bytes, bytes]:
    """A worker's first two messages: where to find modules, and how to make its stepper."""
    packages = {
        name: (sys.modules[name].__file__, list(sys.modules[name].__path__))
        for name in ("jaxenvs", "jaxenvs.adapters")
    }
    imports = list(map(str, sys.path)), packages, _own_modules()
    return pickle.dumps(imports), pickle.dumps(make_stepper)


def _own_modules() -> worker.Places:
    """The files and folders of modules that are not installed, in case no path leads to them."""
    places: worker.Places = {}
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
