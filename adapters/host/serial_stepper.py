"""`SerialStepper`: runs envs with Gymnasium's five values, one after another."""

import abc
import contextlib
import functools
import pickle
import reprlib
from collections.abc import Iterable
from typing import Any

import cloudpickle

from .events import LimitHit, NewString, Spilled
from .info_writing import Form, InfoWriter, Path
from .stepper import OnNext, RefusalError, Stepper
from .writing import action_reader, as_flag, as_reward, obs_writer, with_undeclared

_LARGEST = 2**31 - 1  # The counters only label spilled infos, so they may start again.


class SerialStepper(Stepper):
    """An env has `close`, and a `step` that gives observation, reward, both flags and an info."""

    action_space: Any  # Known once an env is built.
    observation_space: Any

    def __init__(self, in_worker: bool = False) -> None:
        super().__init__(in_worker)
        self._next_resets: dict[int, dict[str, Any]] = {}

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

    def attach(self, rows: list[int], columns: dict[str, Any], own_limit: int | None) -> None:
        self._read_actions = action_reader(columns["actions"], self.action_space)
        self._own_limit = own_limit
        self._obs = obs_writer(columns["obs"], self.observation_space, columns["obs_mask"])
        self._final_obs = obs_writer(columns["final_obs"], self.observation_space)
        self._info, self._reset_info = (
            InfoWriter(columns[name], functools.partial(self._hand_over, name))
            for name in ("info", "reset_info")
        )
        # A memoryview reads and writes one number several times faster than an array.
        self._progress = columns["progress"].data
        self._episodes, self._steps = columns["episodes"].data, columns["steps"].data
        self._step_ids, self._reset_ids = (ids.data for ids in columns["spill_ids"])
        names = ("at_limit", "reward", "terminated", "truncated")
        self._cells = [columns[name].data for name in names]

    def reset(self, rows: list[int], seeds: list[int | None], options: dict[int, Any]) -> None:
        for row, own in options.items():
            self._next_resets.setdefault(row, {})["options"] = own
        given = {row: seed for row, seed in zip(rows, seeds, strict=True) if seed is not None}
        for row in rows:
            if (seed := self._next_resets.get(row, {}).get("seed", given.get(row))) is not None:
                self._rngs.seed(row, seed)
        for row in self._rngs.each(rows, look=bool(given)):
            self._heed_alarm()
            try:
                self._reset(row, given.get(row))
            except Exception as error:
                self._fail(row, error)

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

    def step(self, rows: list[int], autoreset: bool, on_next: OnNext = None) -> None:
        """This loop is the hot path."""
        first = min(rows)
        actions = self._read_actions(first, max(rows) + 1)
        envs, progress, steps, spill_ids = self._envs, self._progress, self._steps, self._step_ids
        write_obs, write_info, alarm = self._obs.write, self._info.write, self.alarm
        with_info = self._info.has_columns  # With none, an empty info has nothing to clear.
        at_limit, rewards, terminations, truncations = self._cells
        for row in self._rngs.each(rows):
            if on_next:
                on_next(row)
            if alarm:
                self._heed_alarm()
            progress[0], spill_ids[row] = 2 * row, 0
            try:
                is_last = at_limit[row]
                if is_last:
                    self.announce_limit(envs[row])
                result = envs[row].step(actions[row - first])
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
                        self.events.append(LimitHit(row))
                    if autoreset:
                        self._reset(row, None)
                    else:
                        write_obs(row, obs)
            except Exception as error:
                self._fail(row, error)

    def _set_up(self, row: int, accesses: Iterable[Any]) -> None:
        for access in accesses:
            self._access(row, access)

    def access(self, accesses: dict[int, Any]) -> dict[int, Any]:
        """The result for each row, up to the first that fails. An env that raises here is kept.

        An access that comes pickled gets a pickled result.
        """
        results = {}
        for row in self._rngs.each(list(accesses)):
            access = accesses[row]
            try:
                result = self._access(row, access)
                results[row] = cloudpickle.dumps(result) if type(access) is bytes else result
            except Exception as error:
                self._report(row, error)
                break
        return results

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
        place = row, self._episodes[row], self._steps[row]
        if form is None:
            self.events.append(NewString(place, name, path, str.__str__(value)))
        else:
            self.events.append(Spilled(place, name, tuple(map(str, path)), _snapshot(value), form))


def _snapshot(value: Any) -> bytes:
    """The value as it is now, since the env may go on to change it."""
    with contextlib.suppress(Exception):
        return cloudpickle.dumps(value)
    with contextlib.suppress(Exception):
        return pickle.dumps(repr(value))
    return pickle.dumps(reprlib.repr(value))  # It is nested past Python's recursion limit.
