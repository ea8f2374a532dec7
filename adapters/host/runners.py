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
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxenvs.core.errors import UsageError

from . import worker
from .channel import Channel
from .shared_buffers import SharedBuffers
from .stepping import IDLE, Event, Stepper

_BUILD_SECONDS = 120  # The least that `timeout` allows for starting Python and building one env.
_CLOSE_SECONDS = 5
_CHECK_SECONDS = 0.25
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
        self._stepper = stepper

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
        self._was_killed = False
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
        try:
            self._channel.send_bytes(message)
        except OSError:
            pass  # `collect` reports a dead worker.
        except BaseException:  # Ctrl-C may have cut the message short.
            self.hang_up()
            raise

    def post(self, method: str, *arguments: Any) -> None:
        super().post(method, *arguments)
        self._send(pickle.dumps((method, arguments)))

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
        try:
            self._wait()
            reply = pickle.loads(self._channel.recv_bytes())
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)  # Its socket closes just before it has an exit code.
            self._kill()
            raise self._lost(f"died with {_describe_exit(self._process.returncode)}") from None
        except BaseException:  # After Ctrl-C, this reply would be taken for the next call's.
            self.hang_up()
            raise
        self.pending.popleft()
        return reply

    def _wait(self) -> None:
        """Wait for a reply. The timeout starts again with each call of an env."""
        if self._hung_up_at is not None:
            raise EOFError
        method, arguments = self.pending[0]
        limit = self._timeout
        if limit is not None and method not in ("step", "reset", "probe"):
            envs = len(arguments[0]) if method == "build" else 1
            limit = max(limit, _BUILD_SECONDS) * max(envs, 1)
        marker, since = self._progress[0], time.monotonic()
        while not self._channel.is_ready(min(_CHECK_SECONDS, limit or _CHECK_SECONDS)):
            # The socket stays open if the env forked, so ask the process too.
            if self._process.poll() is not None and not self._channel.is_ready(0):
                raise EOFError
            if self._progress[0] != marker:
                marker, since = self._progress[0], time.monotonic()
            elif limit is not None and time.monotonic() - since >= limit:
                self._kill()
                raise self._lost(f"hung past timeout={self._timeout:g} seconds and was killed")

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
        with contextlib.suppress(WorkerLostError):
            while self.pending and self._hung_up_at is None and self._channel.is_ready(2):
                self.collect()
        if self.pending or self._hung_up_at is not None or self._process.poll() is not None:
            self._end()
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
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))
        finally:
            self._kill()

    def _kill(self) -> None:
        self.hang_up()
        if not self._was_killed:
            self._was_killed = True
            # Even after a crash, since what its envs started may live on.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def stop_all(runners: Sequence[Runner]) -> None:
    """Stop the runners, side by side."""
    with contextlib.ExitStack() as stack:
        for runner in runners:
            stack.callback(runner.stop)
            runner.hang_up()


def _describe_exit(code: int) -> str:
    return f"exit code {code}" + (f" ({signal.strsignal(-code)})" if code < 0 else "")
