"""Learning about an env before the batch exists: its traits, its infos and the cost of a step."""

import dataclasses
import itertools
import math
import statistics
import time
from typing import Any

from jaxenvs.core import spaces
from jaxenvs.core.errors import EnvError, UsageError

from ..host.info_writing import Form, Path
from ..host.pool import Workers
from ..host.runners import Runner, WorkerLostError
from ..host.stepping import SPARE
from .sources import Traits

# By default a probe sees an ending, since some keys come only then. Most limits are 1,000 or less.
_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS = 100, 1_100, 10
_MOST_KEYS = 1_024  # More are made up as the env goes, and would never come again.


@dataclasses.dataclass
class InfoProbe:
    """What a spare env showed."""

    traits: Traits
    forms: list[tuple[Path, Form]] = dataclasses.field(default_factory=list)
    step_seconds: float | None = None


def collect_traits(pool: Workers, runner: Runner) -> list[Traits]:
    """Collect a call of "build". Unsupported spaces and failures are refused."""
    name = pool.name
    try:
        built, events = runner.collect()
    except WorkerLostError as lost:
        raise EnvError(f"A worker {lost} while it built {name}. Try workers=0.") from None
    for kind, text in pool.failures_in(events):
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


def probe(pool: Workers, runner: Runner, steps: int | None, limit: int | None) -> InfoProbe:
    """Build a spare env, step it `steps` times (None: until it has ended), and close it.

    A spare that raises, dies or hangs only ends the probe. If the real envs do the same, that is
    reported with their indices, or cured by `on_error`.
    """
    runner.post("build", [SPARE])
    found = InfoProbe(collect_traits(pool, runner)[0])
    costs: list[float] = []
    try:
        if steps != 0:
            _explore(pool, runner, steps, limit, found.forms, costs)
        runner.call("drop", [SPARE])
    except WorkerLostError:
        runner.revive()
    paths = set(itertools.islice(dict.fromkeys(path for path, _ in found.forms), _MOST_KEYS))
    found.forms = [(path, form) for path, form in found.forms if path in paths]
    found.step_seconds = statistics.median(costs) if costs else None
    return found


def _explore(
    pool: Workers,
    runner: Runner,
    steps: int | None,
    limit: int | None,
    forms: list[tuple[Path, Form]],
    costs: list[float],
) -> None:
    def call(*arguments: Any) -> Any:
        result, events = runner.call("probe", *arguments)
        for kind, text in pool.failures_in(events):
            if kind == "ContractError":
                raise EnvError(f"In {pool.name}, {text}")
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
