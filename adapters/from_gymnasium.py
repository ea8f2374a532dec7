"""Gymnasium envs, and envs with Gym's old API, as a backend. `make_vec` calls `make_backend`."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from jaxenvs.core.backend import Task
from jaxenvs.core.errors import EnvError, EnvWarning, UsageError, suggest, whole_number

from .host import factories, schema, shipping, sources, survey
from .host.backend import CallbackBackend
from .host.goals import host_goals
from .host.memory import Memory, open_shared_file
from .host.pool import Crew, Pool
from .host.protocol import Board
from .host.runners import LocalRunner, WorkerRunner
from .host.spills import Spills

_ON_ERROR = ("raise", "restart")


class GymnasiumBackend(CallbackBackend):
    """A pool of Gymnasium envs.

    Attributes:
        make_spare: builds one more env in this process, as the workers do. The caller closes it.
    """

    make_spare: Callable[[], gymnasium.Env[Any, Any]]


def make_backend(
    source: Any,
    num_envs: int,
    env_kwargs: dict[str, Any],
    *,
    workers: int | None = None,
    timeout: float | None = None,
    on_error: str = "raise",
    info_spec: Mapping[str, Any] | None = None,
    probe_steps: int | None = None,
) -> GymnasiumBackend:
    """The backend for an id or a factory. `make_vec` describes the options."""
    workers = None if workers is None else whole_number("workers", workers, 0)
    probe_steps = None if probe_steps is None else whole_number("probe_steps", probe_steps, 0)
    _check_options(workers, timeout, on_error)
    forms = list(schema.declared_forms({} if info_spec is None else info_spec))
    resolved = factories.resolve(source, env_kwargs)
    label = resolved.id or f"the env of {getattr(source, '__name__', 'the factory')}"
    # Only a worker can be timed out, or outlive a crash, so these options ask for one.
    isolates = os.name == "posix" and (timeout is not None or on_error == "restart")

    with contextlib.ExitStack() as on_failure:
        crew = Crew(label)
        on_failure.callback(crew.close)
        hire = functools.partial(_hire, crew, resolved.factory, num_envs, timeout)
        needs_spare = probe_steps != 0 or num_envs == 0
        found = None
        if needs_spare and num_envs and (workers or (workers is None and isolates)):
            hire(workers or 1)  # The spare, too, is kept out of this process.
        if needs_spare:
            runner = crew.runners[0] if crew.runners else LocalRunner([], resolved.factory)
            found = survey.survey(runner, label, probe_steps, resolved.max_episode_steps)
            forms += found.forms
        if workers is None:
            workers = _choose_workers(resolved.factory, num_envs, found, isolates)
        hire(workers)
        traits = _build_envs(crew, num_envs, found)

        task = _task(resolved, traits)
        crew.name = task.name
        crew.own_limit = None if resolved.max_episode_steps else task.max_episode_steps
        optional = ["restarted"] * (on_error == "restart")
        optional += ["obs_mask"] * _has_dict(task.observation_space)
        board = Board(num_envs, task.observation_space, schema.template_of(forms), optional)
        memory = Memory(board, task.action_space, len(crew.runners), crew.descriptor)
        backend = GymnasiumBackend("gymnasium", task, Pool(crew, memory, Spills(task.name)))
        backend.make_spare = functools.partial(sources.build, resolved.factory)
        backend.goals = host_goals(task.observation_space, backend.make_spare)
        on_failure.pop_all()
    return backend


def _check_options(workers: int | None, timeout: Any, on_error: Any) -> None:
    if on_error not in _ON_ERROR:
        hint = suggest(str(on_error), _ON_ERROR)
        raise UsageError(f"on_error is {on_error!r}, not 'raise' or 'restart'.{hint}")
    if timeout is not None:
        is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
        if not is_number or not 0 < timeout < math.inf:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if workers == 0:
            raise UsageError(
                "timeout= needs a worker, since an env that hangs in this process cannot be "
                "stopped. Pass workers=1 or more, or leave timeout out."
            )
    if os.name != "posix" and (workers or timeout):
        raise UsageError("Workers need Linux or macOS. Pass workers=0, and no timeout.")


def _choose_workers(
    factory: Callable[[], Any], num_envs: int, found: survey.Survey | None, isolates: bool
) -> int:
    cost = found.step_seconds if found else None
    count = survey.default_workers(num_envs, survey.usable_cores(), cost)
    if isolates:
        return max(count, 1)
    if found and found.traits.uses_jax:  # JAX work inside a callback can deadlock.
        count = max(count, 1)
    if not count or os.name != "posix":
        return 0
    if not shipping.can_ship(factory):
        warnings.warn(
            "The factory cannot be pickled, so its envs run one after another in this process. "
            "Pass workers=2 to see why, or workers=0 to accept it.",
            EnvWarning,
            stacklevel=1,
        )
        return 0
    return count


def _hire(
    crew: Crew, factory: Callable[[], Any], num_envs: int, timeout: float | None, workers: int
) -> None:
    """Bring the crew up to this many workers, or give it the runner in this process."""
    count = min(workers, num_envs)
    if num_envs and not count:
        crew.runners.append(LocalRunner([], factory))
    if count <= len(crew.runners):
        return
    setup = shipping.pack_setup(factory, spins=count <= survey.usable_cores())
    if crew.descriptor is None:
        crew.descriptor = open_shared_file()
    for core in survey.cores_for(count)[len(crew.runners) :]:
        runner = WorkerRunner([], setup, crew.descriptor, timeout and float(timeout), core)
        crew.runners.append(runner)


def _build_envs(crew: Crew, num_envs: int, found: survey.Survey | None) -> sources.Traits:
    """Share the rows out, build their envs side by side, and give the traits that all have."""
    shares = np.array_split(np.arange(num_envs), len(crew.runners)) if num_envs else []
    for runner, rows in zip(crew.runners, shares, strict=True):
        runner.rows = rows.tolist()
        runner.post("build", runner.rows)
    everyone = [found.traits] if found else []
    for runner in crew.runners:
        everyone += survey.collect_traits(runner, crew.name)
    first = everyone[0]
    for other in everyone[1:]:
        for name in ("observation_space", "action_space"):
            if getattr(other, name) != getattr(first, name):
                raise EnvError(
                    f"Copies of {first.name} differ in {name}: {getattr(first, name)} and "
                    f"{getattr(other, name)}. Give make_vec a list, with a factory for each kind."
                )
    if len({(one.own_limit, one.limit_shows) for one in everyone}) > 1:
        limits = [one.own_limit or 0 for one in everyone]
        return first._replace(own_limit=max(limits) if all(limits) else None, limit_shows=False)
    return first


def _task(source: factories.Source, traits: sources.Traits) -> Task:
    task = Task(
        source.id or traits.name,
        traits.observation_space,
        traits.action_space,
        source.max_episode_steps,
        source.ends_by_itself or traits.own_limit is not None,
    )
    if task.max_episode_steps is None and traits.limit_shows:
        # With the env's own limit as the batch's default, a longer one shows when it is cut short.
        return dataclasses.replace(task, max_episode_steps=traits.own_limit)
    return task


def _has_dict(space: gymnasium.Space[Any]) -> bool:
    if isinstance(space, gymnasium.spaces.Tuple):
        return any(map(_has_dict, space.spaces))
    return isinstance(space, gymnasium.spaces.Dict)
