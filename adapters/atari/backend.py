"""Atari games, on ale-py's emulator. `make_vec` calls `make_backend`."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import Backend, Task
from jaxenvs.core.errors import MissingExtraError, import_extra
from jaxenvs.core.info import padding
from jaxenvs.core.memory import check_fits

from ..host import cores
from ..host.infos import Spills
from ..host.local_envs import LocalEnvs
from ..host.pool import Pool
from ..host.pool_context import PoolContext
from ..host.protocol import HostEnvs, HostResults
from ..host.stepper import Call
from ..host.worker_pool import WorkerPool
from ..host.worker_process import live_workers
from .console import ALE_PY
from .frame_stack import StackingBackend
from .options import RAM_BYTES, Options, rom_name
from .stepper import COUNTS, AtariStepper

_EMULATOR_BYTES, _WORKER_BYTES = 1_500_000, 60_000_000
_OBS_COPIES = 4  # The old stack and the new, and two in a time step.


def make_backend(source: str, num_envs: int, env_kwargs: Mapping[str, Any]) -> Backend:
    """`num_envs` envs of one game, named by its id or its ROM."""
    rom, options = rom_name(source), Options.from_keywords(env_kwargs)
    if (version := import_extra("ale_py", "atari").__version__) != ALE_PY:
        raise MissingExtraError(
            f"Atari games need ale-py {ALE_PY}, not {version}. Install the extra "
            "jaxenvs[atari]: in a clone, pip install '.[atari]'."
        )
    shape, workers = options.obs_shape, _count_workers(num_envs, options.num_threads)
    check_fits(
        f"A batch of {num_envs:,} envs of {source}, with observations of shape {shape},",
        num_envs * (_EMULATOR_BYTES + _OBS_COPIES * math.prod(shape)) + workers * _WORKER_BYTES,
        "Use fewer envs, or lower stack_num, img_height or img_width.",
        host=True,
    )
    context, make = PoolContext(source), functools.partial(AtariStepper, rom, options, workers > 0)
    with contextlib.ExitStack() as on_failure:
        pool = _GamesInWorkers(context, make, workers) if workers else _LocalGames(context, make())
        on_failure.callback(pool.close)
        pool.share_out(num_envs)
        traits = pool.build(pool.shares) or [make().make_env()[1]]  # The batch may have no envs.
        num_actions, game_bytes, variation = traits[0]
        pool.rom, pool.options = rom, dataclasses.replace(options, **variation)
        action_space: Space[Any] = Discrete(num_actions)
        if options.continuous:
            action_space = Box(*np.array([[0, -np.pi, 0], [1, np.pi, 1]], np.float32))

        frame_space = Box(0, 255, (1, *shape[1:]), np.uint8)
        optional = ["score"] * options.reward_clipping + ["life_lost"] * options.episodic_life
        infos = dict.fromkeys(COUNTS, jax.ShapeDtypeStruct((), np.int32))
        infos |= {"ram": jax.ShapeDtypeStruct((RAM_BYTES,), np.uint8)} if options.ram_info else {}
        results = HostResults(num_envs, frame_space, padding.template(infos), optional)
        for key in infos:
            results.info.mask[key][:] = results.reset_info.mask[key][:] = True
        words = jax.ShapeDtypeStruct((2,), np.uint32)
        saved = {"game": jax.ShapeDtypeStruct((game_bytes,), np.uint8), "key": words, "seed": words}
        pool.start(results, action_space, Spills(source), saved=saved)
        task = Task(source, frame_space, action_space, ends_by_itself=True)
        backend = StackingBackend(task, pool, options.stack_num)
        on_failure.pop_all()
    return backend


def _count_workers(num_envs: int, threads: int) -> int:
    """The emulator holds the GIL, so only workers can run side by side."""
    usable = cores.usable_cores()
    if not num_envs or usable == 1 or os.name != "posix":
        return 0
    room = 2 * usable - len(live_workers.running)  # A mix of many games fills the cores anyway.
    return max(1, min(num_envs, usable, threads or usable, room))


class _Games(Pool):
    rom: str
    options: Options

    def snapshot(self) -> dict[str, np.ndarray]:
        calls = {share: Call(AtariStepper.snapshot, rows) for share, rows in enumerate(self.shares)}
        self._raise_any(self._causes_in(self._call_each(calls, patience=0)))
        return self._buffers.saved

    def restore(self, saved: dict[str, np.ndarray], mask: np.ndarray) -> None:
        chosen, with_seed = mask.nonzero()[0].tolist(), "seed" in saved
        for name, row in itertools.product(saved, chosen):  # A mask would make one more copy.
            self._buffers.saved[name][row] = saved[name][row]
        shares = self._by_share(chosen)
        calls = {one: Call(AtariStepper.restore, shares[one], with_seed) for one in shares}
        self._raise_any(self._causes_in(self._call_each(calls, patience=0)))

    def _example_snapshot(self) -> dict[str, np.ndarray]:
        return self._buffers.saved

    def _snapshot_format(self) -> str:
        return f"{self.rom}, {self.options.mode}, {self.options.difficulty}, ale-py {ALE_PY}"

    def _snapshot_in_words(self) -> str:
        names = ("mode", "difficulty", "ram_info", "obs_shape")
        words = ", ".join(f"{name}={getattr(self.options, name)}" for name in names)
        return f"{self.rom} ({words}) on ale-py {ALE_PY}"

    def _shared_settings(self) -> dict[str, str]:
        options = dataclasses.asdict(self.options)
        del options["num_threads"]
        return {f"the option {name}": str(value) for name, value in options.items()}

    def _advice(self) -> str:
        return ""

    def _access(self, task: str, accesses: Mapping[int, Access]) -> dict[int, Any]:
        return HostEnvs._access(self, task, accesses)


class _LocalGames(_Games, LocalEnvs):
    pass


class _GamesInWorkers(_Games, WorkerPool):
    pass
