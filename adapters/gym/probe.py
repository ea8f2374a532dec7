"""Learning about an env before the batch exists: its traits, its infos and the cost of a step."""

import collections
import dataclasses
import math
import statistics
import time
from typing import Any

import numpy as np

from jaxenvs.core import spaces
from jaxenvs.core.errors import EnvError

from ..host.info_writing import Form, Path
from ..host.runners import LocalRunner, Runner
from ..host.stepping import SPARE
from ..host.worker_runner import WorkerLostError
from ..host.workers import Workers
from .sources import Traits

# By default a probe sees an ending, since some keys come only then. Most limits are 1,000 or less.
_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS = 100, 1_100, 10
_MOST_KEYS = 1_024  # With more, those seen once are taken to be made up as the env goes.
_MOST_BYTES = 2**26  # Of one value. A column would hold as much for every env and step.


@dataclasses.dataclass
class InfoProbe:
    """What a probe env showed. `spread` is as `cores.default_workers` takes it."""

    forms: list[tuple[Path, Form]]
    step_seconds: float | None = None
    spread: float = 0


def collect_traits(pool: Workers, runner: Runner) -> list[Traits]:
    """Collect the calls up to one of "build". Unsupported spaces and failures are refused."""
    name = pool.name
    traits = [Traits(*one) for one in pool.collect_built(runner, " Try workers=0.")]
    for one in traits[:1]:
        spaces.layout(one.observation_space, f"The observation_space of {name}")
        spaces.layout(one.action_space, f"The action_space of {name}")
    return traits


def probe(pool: Workers, runner: Runner, steps: int | None, limit: int | None) -> InfoProbe:
    """Step the probe env `steps` times (None: until it has ended), and close it.

    One that raises, dies or hangs only ends the probe. If the real envs do the same, that is
    reported with their indices, or cured by `on_error`.
    """
    forms: list[tuple[Path, Form]] = []
    costs: list[float] = []
    try:
        if steps != 0:
            _explore(pool, runner, steps, limit, forms, costs)
        pool.hear(runner.call("drop", [SPARE])[1])
    except WorkerLostError:
        runner.revive()
    except BaseException:
        if isinstance(runner, LocalRunner):  # The user's global generators must come back.
            runner.call("drop", [SPARE])
        raise
    if not costs:
        return InfoProbe(_worth_columns(forms))
    usual = sorted(costs)[
        : max(1, len(costs) * 19 // 20)
    ]  # The slowest may be the machine's fault.
    spread = statistics.pstdev(usual) / (statistics.fmean(usual) or 1)
    return InfoProbe(_worth_columns(forms), statistics.median(costs), spread)


def _worth_columns(forms: list[tuple[Path, Form]]) -> list[tuple[Path, Form]]:
    forms = [(path, form) for path, form in forms if _size(form) <= _MOST_BYTES]
    counts = collections.Counter(path for path, _ in forms)
    paths = list(counts)
    if len(paths) > _MOST_KEYS:
        paths = sorted((path for path in paths if counts[path] > 1), key=len)[:_MOST_KEYS]
    kept = set(paths)
    return [(path, form) for path, form in dict.fromkeys(forms) if path in kept]


def _size(form: Form) -> int:
    return math.prod(form[1]) * np.dtype(form[2]).itemsize if form[0] == "array" else 0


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
        for _, _, kind, text in pool.hear(events):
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
