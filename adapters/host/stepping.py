"""`Stepper`: runs some envs one after another, in a worker or in the parent.

Numbers go straight into the results. All else is reported as *events*, tuples of built-in types:

- `("failure", row, error's class name, text)`: the env raised, and has been dropped.
- `("text", row, episode, step, "info" or "reset_info", path, string)`
- `("spill", row, episode, step, "info" or "reset_info", path, pickled value, form)`
- `("limit", row)`: the env's own time limit came before the batch's.
- `("notice", SPARE, text or an env's own warning)`: for the user, once for each batch.
- `("draws", SPARE, ...)` and `("built", SPARE, ...)`: see `GlobalStreams`.
"""

import abc
import contextlib
import contextvars
import functools
import pickle
import reprlib
import threading
import traceback
import warnings
from typing import Any

import cloudpickle
import numpy as np

from . import surroundings
from .global_streams import GlobalStreams, States
from .info_writing import Form, InfoWriter, Path
from .writing import ContractError, action_reader, as_flag, as_reward, obs_writer, with_undeclared

SPARE = -1  # The row of the spare env, which has no place in the results.
IDLE = -1  # Otherwise the progress marker is twice the row being stepped, plus 1 in a reset.
_LARGEST = 2**31 - 1  # The counters only label spilled infos, so they may start again.
_TRIAL_CALLS = 32  # With no probe, these show whether the envs draw from a global generator.

Event = tuple[Any, ...]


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
        events.append(("notice", SPARE, text))


def _relay(warning: surroundings.Relayed) -> bool:
    if (events := getattr(_running, "events", None)) is not None:
        text, classes, *_ = warning  # A factory may have loaded a second copy of this module.
        events.append(("notice", SPARE, text if classes[0][1] == "EnvNotice" else warning))
    return events is not None


class Stepper(abc.ABC):
    """Its methods are called by name, with `call`. A subclass knows one library's envs.

    An env has `close`, and a `step` that gives observation, reward, both flags and an info dict.

    Args:
        in_worker: whether the process is the envs' own.
    """

    action_space: Any  # Known once an env is built.
    observation_space: Any

    def __init__(self, in_worker: bool = False) -> None:
        self._in_worker = in_worker
        self.alarm: list[Any] = []  # Functions that may stop a call between two envs.
        self._parent: surroundings.Snapshot | None = None
        self._context = contextvars.copy_context()  # `np.seterr` holds on XLA's threads too.
        self._streams = GlobalStreams(lambda kind, *rest: self._events.append((kind, SPARE, *rest)))
        self._streams.is_alone = in_worker
        if in_worker:
            surroundings.relay_warnings(_relay)
        self._envs: dict[int, Any] = {}
        self._events: list[Event] = []
        self._progress: Any = [IDLE]
        self._next_resets: dict[int, dict[str, Any]] = {}

    @abc.abstractmethod
    def make_env(self) -> tuple[Any, tuple[Any, ...]]:
        """A new env, and what the parent needs to know of it."""

    @abc.abstractmethod
    def reset_env(self, env: Any, seed: int | None, options: Any = None) -> tuple[Any, Any]:
        """Start an episode: its first observation and its info."""

    @abc.abstractmethod
    def access_env(self, env: Any, operation: str, name: str, args: Any, kwargs: Any) -> Any:
        """Do what a `jaxenvs.core.attributes.Access` says."""

    @abc.abstractmethod
    def announce_limit(self, env: Any) -> None:
        """Say that the next step is the last that the batch allows."""

    @abc.abstractmethod
    def five_values(self, result: Any) -> tuple[Any, Any, bool, bool, Any]:
        """The usual five values, from a step that gave four."""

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
        self._events = _running.events = []
        try:
            result = self._context.run(getattr(self, method), *arguments)
        except Exception as error:
            result = None
            self._events.append(("failure", SPARE, *self.describe(error)))
        finally:
            _running.events = None
        self._progress[0] = IDLE
        return result, self._events

    def _fail(self, row: int, error: Exception) -> None:
        self._events.append(("failure", row, *self.describe(error)))
        self.drop([row])

    def prepare(
        self,
        parent: surroundings.Snapshot,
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
            surroundings.follow(self._parent or parent, parent)
            self._parent = parent

    def build(self, rows: list[int], to_set: Any = None) -> list[tuple[Any, ...]]:
        """Make the envs that these rows lack, with each row's attributes, and give their traits."""
        built = []
        for row in [row for row in rows if row not in self._envs]:
            try:
                with self._streams.building(row):
                    self._envs[row], traits = self.make_env()
                for access in (to_set or {}).get(row, ()):
                    self._access(row, access)
            except Exception as error:
                self._fail(row, error)
                break
            built.append(traits)
        return built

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

    def attach(self, columns: dict[str, Any], progress: np.ndarray, own_limit: int | None) -> None:
        """Write in these arrays from now on. `SharedBuffers.columns` lists them."""
        self._actions, self._own_limit = columns["actions"], own_limit
        self._obs = obs_writer(columns["obs"], self.observation_space, columns["obs_mask"])
        self._final_obs = obs_writer(columns["final_obs"], self.observation_space)
        self._info, self._reset_info = (
            InfoWriter(columns[name], functools.partial(self._hand_over, name))
            for name in ("info", "reset_info")
        )
        # A memoryview reads and writes one number several times faster than an array.
        self._progress = progress.data
        self._episodes, self._steps = columns["episodes"].data, columns["steps"].data
        self._step_ids, self._reset_ids = (ids.data for ids in columns["spill_ids"])
        names = ("at_limit", "reward", "terminated", "truncated")
        self._cells = [columns[name].data for name in names]

    def reset(self, rows: list[int], seeds: list[int | None]) -> None:
        """Start an episode in each of these envs."""
        given = {row: seed for row, seed in zip(rows, seeds, strict=True) if seed is not None}
        for row in rows:
            if (seed := self._next_resets.get(row, {}).get("seed", given.get(row))) is not None:
                self._streams.seed(row, seed)
        for row in self._streams.each(rows, look=bool(given)):
            self._heed_alarm()
            try:
                self._reset(row, given.get(row))
            except Exception as error:
                self._fail(row, error)

    def _heed_alarm(self) -> None:
        for check in tuple(self.alarm):
            check()

    def _reset(self, row: int, seed: int | None) -> None:
        self._progress[0] = 2 * row + 1
        if self._next_resets and row in self._next_resets:
            obs, info = self.reset_env(
                self._envs[row], **{"seed": seed} | self._next_resets.pop(row)
            )
        else:
            obs, info = self.reset_env(self._envs[row], seed)
        self._episodes[row] = (self._episodes[row] + 1) & _LARGEST
        self._steps[row] = self._reset_ids[row] = 0
        undeclared = self._obs.write(row, obs)
        if undeclared or type(info) is not dict:
            info = with_undeclared(info, undeclared)
        self._reset_info.write(row, info)

    def step(self, rows: list[int], autoreset: bool) -> None:
        """Step these envs with the actions in memory. This loop is the hot path."""
        read_action = action_reader(self._actions, self.action_space)
        envs, progress, steps, spill_ids = self._envs, self._progress, self._steps, self._step_ids
        write_obs, write_info, alarm = self._obs.write, self._info.write, self.alarm
        with_info = self._info.has_columns  # With none, an empty info has nothing to clear.
        at_limit, rewards, terminations, truncations = self._cells
        for row in self._streams.each(rows):
            if alarm:
                self._heed_alarm()
            progress[0], spill_ids[row] = 2 * row, 0
            try:
                is_last = at_limit[row]
                if is_last:
                    self.announce_limit(envs[row])
                result = envs[row].step(read_action(row))
                if len(result) == 4:
                    result = self.five_values(result)
                obs, reward, terminated, truncated, info = result
                steps[row] = (steps[row] + 1) & _LARGEST
                rewards[row] = reward if type(reward) is float else as_reward(reward)
                if terminated is not False:
                    terminated = as_flag(terminated, "terminated")
                if truncated is not False:
                    truncated = as_flag(truncated, "truncated")
                terminations[row] = terminated
                truncations[row] = truncated or is_last
                done = terminated or truncated or is_last
                undeclared = self._final_obs.write(row, obs) if done else write_obs(row, obs)
                if undeclared or type(info) is not dict:
                    info = with_undeclared(info, undeclared)
                if info or with_info:
                    write_info(row, info)
                if done:
                    if truncated and not is_last and steps[row] == self._own_limit:
                        self._events.append(("limit", row))
                    if autoreset:
                        self._reset(row, None)
                    else:
                        write_obs(row, obs)
            except Exception as error:
                self._fail(row, error)

    def render(self, row: int) -> np.ndarray | None:
        """One env's picture, if it gives one."""
        self._progress[0] = 2 * row
        (frame,) = [self.draw(self._envs[one]) for one in self._streams.each([row], look=True)]
        return None if frame is None else np.array(frame)

    def access(self, accesses: dict[int, Any]) -> dict[int, tuple[str | None, Any]]:
        """For each row up to the first that fails: how it failed or None, and the result.

        An access that comes pickled gets a pickled result. An env that raises here is kept.
        """
        replies: dict[int, tuple[str | None, Any]] = {}
        for row in self._streams.each(list(accesses)):
            access = accesses[row]
            try:
                result = self._access(row, access)
                replies[row] = None, cloudpickle.dumps(result) if type(access) is bytes else result
            except Exception as error:
                kind = "missing" if isinstance(error, MissingAttributeError) else "raised"
                return replies | {row: (kind, self.describe(error)[1])}
        return replies

    def _access(self, row: int, access: Any) -> Any:
        operation, name, args, kwargs = pickle.loads(access) if type(access) is bytes else access
        if operation == "next_reset":
            self._next_resets[row] = dict(kwargs)
            return None
        if row not in self._envs:
            raise RefusalError("It was lost in an earlier call. Call reset to replace it.")
        self._progress[0] = 2 * row
        return self.access_env(self._envs[row], operation, name, args, kwargs)

    def _hand_over(self, name: str, row: int, path: Path, value: Any, form: Form | None) -> None:
        place = row, self._episodes[row], self._steps[row], name
        if form is None:
            self._events.append(("text", *place, path, str.__str__(value)))
        else:
            self._events.append(("spill", *place, tuple(map(str, path)), _snapshot(value), form))


def _snapshot(value: Any) -> bytes:
    """The value as it is now, since the env may go on to change it."""
    with contextlib.suppress(Exception):
        return cloudpickle.dumps(value)
    with contextlib.suppress(Exception):
        return pickle.dumps(repr(value))
    return pickle.dumps(reprlib.repr(value))  # It is nested past Python's recursion limit.
