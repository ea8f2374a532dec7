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

import cloudpickle
import gymnasium
import numpy as np

from jaxenvs.core.backend import Task
from jaxenvs.core.errors import (
    EnvError,
    EnvWarning,
    UsageError,
    check_choice,
    whole_number,
)

from ..host import cores, schema, shipping
from ..host.backend import CallbackBackend
from ..host.pool import WorkerPool, Workers
from ..host.protocol import HostResults
from ..host.runners import LocalRunner, WorkerRunner
from ..host.shared_buffers import SharedBuffers, open_shared_file
from ..host.spills import Spills
from . import factories, info_probe, sources
from .goals import host_goals
from .stepper import GymStepper, in_worker

_MODULES = ("attributes", "crafter_env", "old_api", "sources", "spare_env", "stepper")
LIGHT_MODULES = tuple(f"{__package__}.{name}" for name in _MODULES)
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
        pool = Workers(label)
        on_failure.callback(pool.close)
        add_runners = functools.partial(_add_runners, pool, resolved.factory, num_envs, timeout)
        needs_spare = probe_steps != 0 or num_envs == 0
        probed = None
        if needs_spare and num_envs and (workers or (workers is None and isolates)):
            add_runners(workers or 1)  # The spare, too, is kept out of this process.
        if needs_spare:
            runner = (
                pool.runners[0] if pool.runners else LocalRunner([], GymStepper(resolved.factory))
            )
            probed = info_probe.probe(pool, runner, probe_steps, resolved.max_episode_steps)
            forms += probed.forms
        if workers is None:
            workers = _choose_workers(resolved.factory, num_envs, probed, isolates)
        add_runners(workers)
        traits = _build_envs(pool, num_envs, probed)

        task = _task(resolved, traits)
        pool.name = task.name
        pool.own_limit = None if resolved.max_episode_steps else task.max_episode_steps
        optional = ["restarted"] * (on_error == "restart")
        optional += ["obs_mask"] * _has_dict(task.observation_space)
        infos = schema.template_of(forms, can_spill=True)
        results = HostResults(num_envs, task.observation_space, infos, optional)
        buffers = SharedBuffers(results, task.action_space, len(pool.runners), pool.descriptor)
        backend = GymnasiumBackend(task, WorkerPool(pool, buffers, Spills(task.name)))
        backend.make_spare = functools.partial(sources.build, resolved.factory)
        backend.goals = host_goals(task.observation_space, backend.make_spare)
        pool.warn()
        on_failure.pop_all()
    return backend


def _check_options(workers: int | None, timeout: Any, on_error: Any) -> None:
    check_choice("on_error", on_error, _ON_ERROR)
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
    factory: Callable[[], Any], num_envs: int, probed: info_probe.InfoProbe | None, isolates: bool
) -> int:
    cost = probed.step_seconds if probed else None
    count = cores.default_workers(num_envs, cores.usable_cores(), cost)
    if isolates:
        return max(count, 1)
    if probed and probed.traits.uses_jax:  # JAX work inside a callback can deadlock.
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


def _add_runners(
    pool: Workers, factory: Callable[[], Any], num_envs: int, timeout: float | None, workers: int
) -> None:
    """Bring the pool up to this many workers, or give it the runner in this process."""
    count = min(workers, num_envs)
    if num_envs and not count:
        pool.runners.append(LocalRunner([], GymStepper(factory)))
    if count <= len(pool.runners):
        return
    make_stepper = functools.partial(in_worker, shipping.pack_factory(factory), _specs())
    setup = shipping.pack_setup(make_stepper, LIGHT_MODULES, spins=count <= cores.usable_cores())
    if pool.descriptor is None:
        pool.descriptor = open_shared_file()
    for core in cores.cores_for(count)[len(pool.runners) :]:
        runner = WorkerRunner([], setup, pool.descriptor, timeout and float(timeout), core)
        pool.runners.append(runner)


def _specs() -> dict[str, bytes]:
    """Gymnasium's registry, since a factory may use an id that only this process registered."""
    specs = {}
    for name, spec in list(gymnasium.registry.items()):
        with contextlib.suppress(Exception):  # An unrelated id must not stop this batch.
            specs[name] = cloudpickle.dumps(spec)
    return specs


def _build_envs(
    pool: Workers, num_envs: int, probed: info_probe.InfoProbe | None
) -> sources.Traits:
    """Share the rows out, build their envs side by side, and give the traits that all have."""
    shares = np.array_split(np.arange(num_envs), len(pool.runners)) if num_envs else []
    for runner, rows in zip(pool.runners, shares, strict=True):
        runner.rows = rows.tolist()
        runner.post("build", runner.rows)
    everyone = [probed.traits] if probed else []
    for runner in pool.runners:
        everyone += info_probe.collect_traits(pool, runner)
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
