"""Where a `Stepper` runs: in this process, or in a worker. Both take a queue of calls."""

import abc
import collections
import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxenvs.core.errors import UsageError

from . import worker
from .channel import Channel
from .interrupts import listener
from .shared_buffers import SharedBuffers
from .stepping import IDLE, Event, Stepper

_BUILD_SECONDS = 120  # The least that `timeout` allows for starting Python and building one env.
_CLOSE_SECONDS = 5
_CHECK_SECONDS = 0.1
_FLIGHT_SECONDS = 2  # What `revive` allows a call in flight.
_CLOSED = "The batch was closed during this call. Make a new one with make_vec."


class WorkerLostError(Exception):
    """A worker died, or hung and was killed. `row` is the env that it was running, if known."""

    def __init__(self, what: str, row: int | None) -> None:
        super().__init__(what)
        self.row = row


class Runner(abc.ABC):
    """Runs the envs of some rows.

    Attributes:
        pending: the calls that are posted and not yet collected, as `(method, arguments)`.
    """

    def __init__(self, rows: list[int]) -> None:
        self.rows = rows
        self.pending: collections.deque[tuple[str, tuple[Any, ...]]] = collections.deque()

    def post(self, method: str, *arguments: Any) -> None:
        """Queue a call of the stepper."""
        self.pending.append((method, arguments))

    @abc.abstractmethod
    def collect(self) -> tuple[Any, list[Event]]:
        """The result and the events of the oldest pending call."""

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[Event]]:
        """Post and collect, with nothing else pending."""
        self.post(method, *arguments)
        return self.collect()

    def attach(self, buffers: SharedBuffers, slot: int, own_limit: int | None) -> None:
        """Post the call that has the stepper write in `buffers`."""
        self.post("attach", buffers.columns(), buffers.progress[slot : slot + 1], own_limit)

    @abc.abstractmethod
    def revive(self) -> None:
        """Get ready for calls, whatever happened. Pending calls are dropped, and envs may be."""

    def hang_up(self) -> None:  # noqa: B027 (only a worker can close in the background)
        """Begin to stop."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Close the envs and release everything."""


class LocalRunner(Runner):
    """Runs a call when it is collected, so that other tasks' workers can be started first."""

    def __init__(self, rows: list[int], stepper: Stepper) -> None:
        super().__init__(rows)
        self._stepper, stepper.alarm = stepper, listener.alarm

    def collect(self) -> tuple[Any, list[Event]]:
        return self._stepper.call(*self.pending.popleft())

    def revive(self) -> None:
        self.pending.clear()

    def stop(self) -> None:
        self._stepper.close()


class _ViewPickler(pickle.Pickler):
    """Sends each array as its place in the shared memory."""

    def __init__(self, file: io.BytesIO, buffers: SharedBuffers) -> None:
        super().__init__(file)
        self._buffers = buffers

    def persistent_id(self, value: Any) -> Any:
        return self._buffers.locate(value) if isinstance(value, np.ndarray) else None


class WorkerRunner(Runner):
    """A new Python process, never a fork.

    Args:
        setup: the first message, from `shipping.pack_setup`.
        descriptor: of the file that holds the shared memory.
        core: the one that the process must stay on, or None.
    """

    def __init__(
        self,
        rows: list[int],
        setup: bytes,
        descriptor: int,
        timeout: float | None,
        core: int | None,
    ) -> None:
        super().__init__(rows)
        self._setup, self._descriptor, self._timeout = setup, descriptor, timeout
        self._core, self._owner, self._is_stopped = core, os.getpid(), False
        self._start()

    def _start(self) -> None:
        self._progress: list[int] | np.ndarray = [IDLE]
        self._hung_up_at: float | None = None
        self._was_killed = self._has_hung = False
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel = Channel(ours)
            descriptors = theirs.fileno(), self._descriptor
            self._process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, *map(str, (*descriptors, os.getpid()))],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                # An env that does import JAX must not take the learner's accelerator.
                env={"OMP_NUM_THREADS": "1", **os.environ, "JAX_PLATFORMS": "cpu"},
                start_new_session=True,  # Ctrl-C is for the parent, which then closes its workers.
            )
        if self._core is not None:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._process.pid, {self._core})
        self._send(self._setup)

    def _send(self, message: bytes) -> None:
        if self._hung_up_at is not None:
            return
        try:
            self._channel.post(message)
            if self._channel.outbox:
                self._wait_until(lambda: not self._channel.outbox, self._limit())
        except (EOFError, OSError):
            pass  # `collect` reports a lost worker.
        except BaseException:  # Ctrl-C may have cut the message short.
            self.hang_up()
            raise

    def post(self, method: str, *arguments: Any) -> None:
        message = pickle.dumps((method, arguments))
        super().post(method, *arguments)
        self._send(message)

    def attach(self, buffers: SharedBuffers, slot: int, own_limit: int | None) -> None:
        self._progress = buffers.progress[slot : slot + 1]
        self._progress[0] = IDLE
        message = io.BytesIO()
        _ViewPickler(message, buffers).dump(
            ("attach", (buffers.columns(), self._progress, own_limit))
        )
        self.pending.append(("attach", ()))
        self._send(message.getvalue())

    def collect(self) -> tuple[Any, list[Event]]:
        inbox = self._channel.inbox
        try:
            self._wait_until(inbox.__len__, self._limit())
            reply = pickle.loads(inbox.popleft())
            self.pending.popleft()
        except (EOFError, OSError):
            raise self._lost(self._bury()) from None
        except BaseException:  # After Ctrl-C, this reply would be taken for the next call's.
            inbox.clear()
            self.hang_up()
            raise
        return reply

    def _limit(self) -> float | None:
        """The seconds that the worker may spend on one env, in the call that it is running."""
        if self._timeout is None:
            return None
        running = min(len(self._channel.inbox), len(self.pending) - 1)
        method, arguments = self.pending[running] if self.pending else ("start", ())
        if method in ("step", "reset", "probe"):
            return self._timeout
        envs = len(arguments[0]) if method == "build" else 1
        return max(self._timeout, _BUILD_SECONDS) * max(envs, 1)

    def _wait_until(self, is_done: Callable[[], object], limit: float | None) -> None:
        """The one wait for a worker. `limit` starts again with each sign of life.

        Raises:
            EOFError: the worker is dead, was hung up on, or went past the limit and was killed.
        """
        marker, since = self._progress[0], time.monotonic()
        while not is_done():
            if self._hung_up_at is not None:
                raise EOFError
            if self._channel.exchange(min(_CHECK_SECONDS, limit or _CHECK_SECONDS)):
                since = time.monotonic()
                continue
            listener.check()
            # The socket stays open if the env forked, so ask the process too.
            if self._process.poll() is not None and not self._channel.exchange(0):
                raise EOFError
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

    def _lost(self, what: str) -> Exception:
        if self._is_stopped:
            return UsageError(_CLOSED)
        self.pending.clear()
        marker = int(self._progress[0])
        return WorkerLostError(what, None if marker == IDLE else marker // 2)

    def revive(self) -> None:
        if self._is_stopped:
            raise UsageError(_CLOSED)
        # A short wait for calls in flight is cheaper than a new worker. It may be hung, though.
        inbox = self._channel.inbox
        try:
            self._wait_until(lambda: len(inbox) >= len(self.pending), _FLIGHT_SECONDS)
            inbox.clear()
            self.pending.clear()
        except (EOFError, OSError):
            self.hang_up()
        except BaseException:
            self.hang_up()
            raise
        if self._hung_up_at is not None or self._process.poll() is not None:
            self._end()
            if self._is_stopped:  # By another thread, meanwhile.
                raise UsageError(_CLOSED)
            self.pending.clear()
            self._start()

    def hang_up(self) -> None:
        if self._hung_up_at is None and os.getpid() == self._owner:
            self._hung_up_at = time.monotonic()
            self._channel.hang_up()

    def stop(self) -> None:
        if os.getpid() == self._owner:  # A forked child must leave its parent's workers alone.
            self._is_stopped = True
            self._end()
            self._progress = [IDLE]

    def _end(self) -> None:
        self.hang_up()
        assert self._hung_up_at is not None
        deadline = self._hung_up_at + (1 if self.pending else _CLOSE_SECONDS)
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


def stop_all(runners: Sequence[Runner]) -> None:
    """Stop the runners, side by side."""
    with contextlib.ExitStack() as stack:
        for runner in runners:
            stack.callback(runner.stop)
            runner.hang_up()
