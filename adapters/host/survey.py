"""Learning about an env before the batch exists: its traits, its infos and the cost of a step."""

import dataclasses
import itertools
import math
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path as FilePath
from typing import Any

from jaxenvs.core import spaces
from jaxenvs.core.errors import EnvError, UsageError

from .info_writing import Form, Path
from .runners import Runner, WorkerLostError
from .sources import Traits
from .stepping import SPARE

# By default a probe sees an ending, since some keys come only then. Most limits are 1,000 or less.
_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS = 100, 1_100, 10
_MOST_KEYS = 1_024  # More are made up as the env goes, and would never come again.
# A worker must be given about this much of each batch step, to repay the messages that it costs.
_SECONDS_FOR_A_WORKER = 0.0005


@dataclasses.dataclass
class Survey:
    """What a spare env showed."""

    traits: Traits
    forms: list[tuple[Path, Form]] = dataclasses.field(default_factory=list)
    step_seconds: float | None = None


def collect_traits(runner: Runner, name: str) -> list[Traits]:
    """Collect a call of "build". Unsupported spaces and failures are refused."""
    try:
        built, events = runner.collect()
    except WorkerLostError as lost:
        raise EnvError(f"A worker {lost} while it built {name}. Try workers=0.") from None
    for _, _, kind, text in events:
        if kind == "RefusalError":
            raise UsageError(text)
        if kind == "TypeError":
            raise UsageError(f"{name} could not be built. Check its keywords.\n{text}")
        raise EnvError(f"{name} could not be built:\n{text}")
    traits = [Traits(*one) for one in built]
    for one in traits[:1]:
        spaces.layout(one.observation_space, f"The observation_space of {name}")
        spaces.layout(one.action_space, f"The action_space of {name}")
    return traits


def survey(runner: Runner, name: str, steps: int | None, limit: int | None) -> Survey:
    """Build a spare env, step it `steps` times (None: until it has ended), and close it.

    A spare that raises, dies or hangs only ends the probe. If the real envs do the same, that is
    reported with their indices, or cured by `on_error`.
    """
    runner.post("build", [SPARE])
    found = Survey(collect_traits(runner, name)[0])
    costs: list[float] = []
    try:
        if steps != 0:
            _probe(runner, name, steps, limit, found.forms, costs)
        runner.call("drop", [SPARE])
    except WorkerLostError:
        runner.revive()
    paths = set(itertools.islice(dict.fromkeys(path for path, _ in found.forms), _MOST_KEYS))
    found.forms = [(path, form) for path, form in found.forms if path in paths]
    found.step_seconds = statistics.median(costs) if costs else None
    return found


def _probe(
    runner: Runner,
    name: str,
    steps: int | None,
    limit: int | None,
    forms: list[tuple[Path, Form]],
    costs: list[float],
) -> None:
    def call(*arguments: Any) -> Any:
        result, events = runner.call("probe", *arguments)
        if events and events[0][2] == "ContractError":
            raise EnvError(f"In {name}, {events[0][3]}")
        return result

    length, has_ended, deadline = 0, False, math.inf
    for count in range(_MOST_STEPS if steps is None else steps):
        is_enough = has_ended and count >= _FEWEST_STEPS
        if steps is None and (is_enough or time.monotonic() > deadline):
            return
        if length == 0:
            if (new := call("reset", count == 0)) is None:
                return
            forms += new
            deadline = min(deadline, time.monotonic() + _MOST_SECONDS)
        if (result := call("step", length + 1 == limit)) is None:
            return
        new, done, seconds = result
        forms += new
        costs.append(seconds)
        length, has_ended = 0 if done else length + 1, has_ended or done


def usable_cores() -> int:
    """The cores that this process may use, with a container's quota taken into account."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, FilePath("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # No file, or "max".
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def cores_for(workers: int) -> Sequence[int | None]:
    """A core for each worker if they fill all, so that two never queue for one. Else Nones."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores if len(cores) == workers else [None] * workers


def default_workers(num_envs: int, cores: int, step_seconds: float | None) -> int:
    """As many workers as pay for themselves. One alone never does, since the parent waits."""
    count = min(num_envs, cores)
    if step_seconds is not None:
        count = min(count, int(num_envs * step_seconds / _SECONDS_FOR_A_WORKER))
    return count if count > 1 else 0
