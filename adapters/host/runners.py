"""Where a `Stepper` runs: in this process, or in a worker. Both take a queue of calls."""

import abc
import collections
import contextlib
from collections.abc import Sequence
from typing import Any

from .interrupts import listener
from .shared_buffers import SharedBuffers
from .stepper import Event, Stepper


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

    def step(self, rows: list[int], autoreset: bool) -> list[Event]:
        """Step at once, with nothing pending."""
        return self._stepper.call("step", (rows, autoreset))[1]

    def post_step(self, rows: list[int], autoreset: bool) -> None:
        """Queue a step. Envs that have threads of their own begin it at once."""
        self.pending.append(("step", (rows, autoreset)))
        self._stepper.begin(rows)

    def collect(self) -> tuple[Any, list[Event]]:
        return self._stepper.call(*self.pending.popleft())

    def revive(self) -> None:
        self.pending.clear()

    def stop(self) -> None:
        self._stepper.close()


def stop_all(runners: Sequence[Runner]) -> None:
    """Stop the runners, side by side."""
    with contextlib.ExitStack() as stack:
        for runner in runners:
            stack.callback(runner.stop)
            runner.hang_up()
