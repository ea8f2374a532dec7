"""`Stepper`: runs some envs, in a worker or in the parent.

Numbers go straight into the results. All else is reported as *events*, tuples of built-in types:

- `("failure", row, error's class name, text)`: the env raised, and has been dropped.
- `("text", row, episode, step, "info" or "reset_info", path, string)`
- `("spill", row, episode, step, "info" or "reset_info", path, pickled value, form)`
- `("limit", row)`: the env's own time limit came before the batch's.
- `("notice", PROBE_ROW, text or an env's own warning)`: for the user, once for each batch.
- `("draws", PROBE_ROW, ...)` and `("built", PROBE_ROW, ...)`: see `GlobalRngs`.
"""

import abc
import contextlib
import contextvars
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from . import process_settings
from .global_rngs import GlobalRngs, States
from .writing import ContractError

PROBE_ROW = -1  # The row of the spare env, which has no place in the results.
IDLE = -1  # Otherwise the progress marker is twice the row being stepped, plus 1 in a reset.
_TRIAL_CALLS = 32  # With no probe, these show whether the envs draw from a global generator.

Event = tuple[Any, ...]
OnNext = Callable[[int], None] | None


class RefusalError(Exception):
    """The user gave something that cannot work. The parent raises it as a `UsageError`."""


class MissingAttributeError(Exception):
    """An env has no such attribute, as against a method of it that raised `AttributeError`."""


class EnvNotice(UserWarning):
    """Something that the user must know of an env. Give it with `notify(text)`.

    Only outside a batch is it raised as itself. Do not pass it to `warnings.warn`: a batch could
    hear that only by changing the warning filters, which is not safe on XLA's threads.
    """


_running = threading.local()  # Its `events` are those of the stepper's call on this thread.


def notify(text: str) -> None:
    """From inside a call of an env: warn once for each batch, as "<the env's name>: <text>"."""
    events = getattr(_running, "events", None)
    if events is None:
        warnings.warn(text, EnvNotice, stacklevel=2)
    else:
        events.append(("notice", PROBE_ROW, text))


def _relay(warning: process_settings.Relayed) -> bool:
    if (events := getattr(_running, "events", None)) is not None:
        events.append(("notice", PROBE_ROW, warning))
    return events is not None


class Stepper(abc.ABC):
    """Its methods are called by name, with `call`. A subclass knows one library's envs.

    Args:
        in_worker: whether the process is the envs' own.

    Attributes:
        events: those of the running call so far.
    """

    def __init__(self, in_worker: bool = False) -> None:
        self._in_worker = in_worker
        self.alarm: list[Any] = []  # Functions that may stop a call between two envs.
        self._parent: process_settings.Snapshot | None = None
        self._context = contextvars.copy_context()  # `np.seterr` holds on XLA's threads too.
        self._streams = GlobalRngs(lambda kind, *rest: self.events.append((kind, PROBE_ROW, *rest)))
        self._streams.is_alone = in_worker
        if in_worker:
            process_settings.relay_warnings(_relay)
        self._envs: dict[int, Any] = {}
        self.events: list[Event] = []
        self._progress: Any = [IDLE]

    @abc.abstractmethod
    def make_env(self) -> tuple[Any, tuple[Any, ...]]:
        """A new env, and what the parent needs to know of it."""

    @abc.abstractmethod
    def draw(self, env: Any) -> Any:
        """The env's picture, or None."""

    def describe(self, error: Exception) -> tuple[str, str]:
        """The name of an error's class, and the text for the user."""
        if isinstance(error, RefusalError | ContractError):
            return type(error).__name__, str(error)
        return type(error).__name__, "".join(traceback.format_exception(error)).rstrip()

    def call(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, list[Event]]:
        """A method's result, and the events on the way."""
        self.events = _running.events = []
        try:
            result = self._context.run(getattr(self, method), *arguments)
        except Exception as error:
            result = None
            self.events.append(("failure", PROBE_ROW, *self.describe(error)))
        finally:
            _running.events = None
        self._progress[0] = IDLE
        return result, self.events

    def _fail(self, row: int, error: Exception) -> None:
        self.events.append(("failure", row, *self.describe(error)))
        self.drop([row])

    def prepare(
        self,
        parent: process_settings.Snapshot,
        float_errors: Any,
        origin: States,
        generators: set[str],
        is_probed: bool,
    ) -> None:
        """Catch up with the parent, as `Workers.prepare` describes it."""
        self._streams.origin, self._streams.trial = origin, 0 if is_probed else _TRIAL_CALLS
        self._streams.used |= generators
        if self._in_worker:
            if self._parent is None:
                np.seterr(**float_errors)
            process_settings.follow(self._parent or parent, parent)
            self._parent = parent

    def build(self, rows: list[int], to_set: Any = None) -> list[tuple[Any, ...]]:
        """Make the envs that these rows lack, with each row's attributes, and give their traits."""
        built = []
        for row in [row for row in rows if row not in self._envs]:
            try:
                with self._streams.building(row):
                    self._envs[row], traits = self.make_env()
                self._set_up(row, (to_set or {}).get(row, ()))
            except Exception as error:
                self._fail(row, error)
                break
            built.append(traits)
        return built

    def _set_up(self, row: int, accesses: Iterable[Any]) -> None:  # noqa: B027 (it is optional)
        """Give a new env the attributes that its row was given."""

    def drop(self, rows: list[int]) -> None:
        """Close these envs."""
        for env in [self._envs.pop(row) for row in rows if row in self._envs]:
            self.close_env(env)

    def close_env(self, env: Any) -> None:
        """Close one env, if it can be closed."""
        with contextlib.suppress(Exception):  # Old envs have no `close`; broken ones may raise.
            env.close()

    def close(self) -> None:
        """Close every env."""
        self.drop(list(self._envs))

    def renumber(self, new_rows: dict[int, int]) -> None:
        """Move these envs to new rows, and close the others."""
        self.drop([row for row in self._envs if row not in new_rows])
        self._envs = {new_rows[row]: env for row, env in self._envs.items()}
        self._streams.renumber(new_rows)

    @abc.abstractmethod
    def attach(self, columns: dict[str, Any], progress: np.ndarray, own_limit: int | None) -> None:
        """Write in these arrays from now on. `SharedBuffers.columns` lists them."""

    @abc.abstractmethod
    def reset(self, rows: list[int], seeds: list[int | None]) -> None:
        """Start an episode in each of these envs."""

    def begin(self, rows: list[int]) -> None:  # noqa: B027 (most envs need the stepper's thread)
        """Start what can run in the background of a `step` that is to come."""

    @abc.abstractmethod
    def step(self, rows: list[int], autoreset: bool, on_next: OnNext = None) -> None:
        """Step these envs with the actions in memory.

        It may call `on_next` with each row in turn, once all the rows before it are written.
        """

    def _heed_alarm(self) -> None:
        for check in tuple(self.alarm):
            check()

    def render(self, row: int) -> np.ndarray | None:
        """One env's picture, if it gives one."""
        self._progress[0] = 2 * row
        (frame,) = [self.draw(self._envs[one]) for one in self._streams.each([row], look=True)]
        return None if frame is None else np.array(frame)
