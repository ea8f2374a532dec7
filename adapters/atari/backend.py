"""Atari games, on ale-py's C++ emulator and preprocessing. `make_vec` calls `make_backend`."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import Backend, Task
from jaxenvs.core.errors import EnvWarning
from jaxenvs.core.memory import check_fits

from ..host import cores, worker_process
from ..host.infos import Spills
from ..host.pool import WorkerPool
from ..host.protocol import HostEnvs, HostResults
from ..host.runners import LocalRunner
from ..host.shared_buffers import SharedBuffers
from ..host.worker_process import live_workers
from ..host.workers import Workers
from . import emulator
from .emulator import INFO_KEYS, Emulator, screen_size
from .frame_stack import StackingBackend
from .options import Options, rom_name
from .settings import Settings
from .stepper import AtariStepper

_EMULATOR_BYTES, _WORKER_BYTES = 1_300_000, 60_000_000
_OBS_COPIES = 4  # The old stack and the new, and two in a time step.
_FEWEST_IN_A_WORKER = 4
# With fewer envs times cores, the Python that workers would share out costs less than they do.
_LEAST_FOR_WORKERS = 64


def make_backend(source: str, num_envs: int, env_kwargs: Mapping[str, Any]) -> Backend:
    """`num_envs` envs of one game, named by its id or its ROM."""
    rom, options = rom_name(source), Options.from_keywords(env_kwargs)
    shape, workers = options.obs_shape, _count_workers(num_envs, options.num_threads)
    check_fits(
        f"A batch of {num_envs:,} envs of {source}, with observations of shape {shape},",
        num_envs * (_EMULATOR_BYTES + _OBS_COPIES * math.prod(shape)) + workers * _WORKER_BYTES,
        "Use fewer envs, or lower stack_num, img_height or img_width.",
        host=True,
    )
    with contextlib.ExitStack() as on_failure:
        pool = Workers(source)
        on_failure.callback(pool.close)
        _add_runners(pool, rom, Settings(**dataclasses.asdict(options)), workers)
        counts = _build(pool, num_envs) or [len(Emulator(rom, options).actions)]
        action_space: Space[Any] = Discrete(counts[0])
        if options.continuous:
            action_space = Box(*np.array([[0, -np.pi, 0], [1, np.pi, 1]], np.float32))

        frame_space = Box(0, 255, (1, *shape[1:]), np.uint8)
        optional = ["score"] * options.reward_clipping + ["life_lost"] * options.ends_on_life_loss
        infos = dict.fromkeys(INFO_KEYS, np.int32(0))
        results = HostResults(num_envs, frame_space, infos, optional)
        for key in INFO_KEYS:
            results.info.mask[key][:] = results.reset_info.mask[key][:] = True
        buffers = SharedBuffers(results, action_space, len(pool.runners), pool.descriptor)
        task = Task(source, frame_space, action_space, ends_by_itself=True)
        backend = StackingBackend(task, _Games(pool, buffers, Spills(source)), options.stack_num)
        on_failure.pop_all()
    return backend


def _count_workers(num_envs: int, threads: int) -> int:
    """Workers share out the Python round each emulator, and load their ROMs side by side."""
    usable = cores.usable_cores()
    is_small = num_envs < 2 * _FEWEST_IN_A_WORKER or num_envs * usable < _LEAST_FOR_WORKERS
    if is_small or usable == 1 or os.name != "posix":
        return 0
    # Threads fill the cores anyway, so a mix of many games need not have a worker on each for each.
    room = 2 * usable - len(live_workers.running)
    return max(1, min(num_envs // _FEWEST_IN_A_WORKER, usable, threads or usable, room))


def _add_runners(pool: Workers, rom: str, settings: Settings, workers: int) -> None:
    shares = max(workers, 1)
    limits = settings.num_threads // shares, math.ceil(cores.usable_cores() / shares)
    make = functools.partial(AtariStepper, rom, settings, *limits, in_worker=workers > 0)
    if workers:
        pool.start(workers, worker_process.pack_setup(make))
    else:
        pool.runners.append(LocalRunner([], make()))


def _build(pool: Workers, num_envs: int) -> list[int]:
    """Make the emulators, and give the number of actions of each."""
    for runner, rows in zip(pool.runners, pool.share_out(num_envs), strict=True):
        pool.prepare(runner)
        runner.post("build", rows)
    return [count for runner in pool.runners for (count,) in pool.collect_built(runner)]


class _Games(WorkerPool):
    def _advice(self) -> str:
        return ""

    def _access(self, task: str, accesses: Mapping[int, Access]) -> dict[int, Any]:
        return HostEnvs._access(self, task, accesses)

    def _instead_of_picture(self, index: int) -> np.ndarray:
        warnings.warn(
            f"Env {self.rows[index]} went over {emulator.MAX_REPLAY:,} steps without being "
            "rendered, too many to replay in colour, so this is its observation. Call reset, "
            "or render it more often.",
            EnvWarning,
            stacklevel=6,
        )
        return _stretch(self.results.obs[index, -1], *screen_size(rom_name(self._workers.name)))


def _stretch(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """A grey or colour image as an RGB one of this size, by the nearest pixels."""
    rows = np.arange(height) * image.shape[0] // height
    columns = np.arange(width) * image.shape[1] // width
    return np.broadcast_to(np.atleast_3d(image)[rows][:, columns], (height, width, 3)).copy()
