"""`Workers`: a pool's runners, what they must be told, and the warnings that they bring."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np

from jaxenvs.core.errors import EnvError, EnvWarning, UsageError

from . import cores, global_rngs, process_settings
from .dispatch import BoardDispatcher, Dispatcher, LocalDispatcher
from .runners import LocalRunner, Runner, stop_all
from .shared_buffers import SharedBuffers, open_shared_file
from .step_flags import StepFlags
from .stepper import Event
from .worker_process import WorkerLostError, WorkerRunner

_MOST_NOTICES = 256


@dataclasses.dataclass
class Workers:
    """What a pool owns, and hands on in `take`."""

    name: str
    runners: list[Runner] = dataclasses.field(default_factory=list)
    descriptor: int | None = None  # Of the shared memory's file, if there are workers.
    wake_fd: int | None = None  # An eventfd that wakes them all.
    timeout: float | None = None
    own_limit: int | None = None  # Warn if the envs stop here while the batch would go on.
    is_probed: bool = True
    generators: set[str] = dataclasses.field(default_factory=set)  # Global ones that envs use.
    built: global_rngs.States = dataclasses.field(default_factory=dict)  # As env 0 left them.
    notices: list[str | process_settings.Relayed] = dataclasses.field(default_factory=list)
    _noted: set[str | process_settings.Relayed] = dataclasses.field(default_factory=set)
    _origin: global_rngs.States = dataclasses.field(default_factory=global_rngs.get_states)
    _float_errors: object = dataclasses.field(default_factory=process_settings.float_errors)

    def start(self, count: int, setup: tuple[bytes, bytes]) -> None:
        """Bring the workers up to this many. `setup` is from `pack_setup`."""
        if self.descriptor is None:
            self.descriptor = open_shared_file()
            self.wake_fd = os.eventfd(0) if hasattr(os, "eventfd") else None
        shared = tuple(one for one in (self.wake_fd, self.descriptor) if one is not None)
        for core in cores.cores_for(count)[len(self.runners) :]:
            self.runners.append(WorkerRunner(setup, shared, self.timeout, core))

    def share_out(self, num_envs: int) -> list[list[int]]:
        """Give each runner a run of rows."""
        shares = [rows.tolist() for rows in np.array_split(np.arange(num_envs), len(self.runners))]
        for runner, rows in zip(self.runners, shares, strict=True):
            runner.rows = rows
        return shares

    def dispatcher(self, buffers: SharedBuffers) -> Dispatcher:
        """What has these runners step."""
        if self.runners and isinstance(self.runners[0], LocalRunner):
            return LocalDispatcher(self.runners[0])
        workers = [runner for runner in self.runners if isinstance(runner, WorkerRunner)]
        return BoardDispatcher(workers, StepFlags(buffers.flags), self.wake_fd, self.timeout)

    def prepare(self, runner: Runner) -> None:
        """Post the call that brings a runner up to date with this process."""
        streams = self._origin, self.generators, self.is_probed
        runner.post("prepare", process_settings.snapshot(), self._float_errors, *streams)

    def collect_built(self, runner: Runner, advice: str = "") -> list[tuple[Any, ...]]:
        """Collect the calls up to one of "build": the new envs' traits, or else an error."""
        name = self.name
        try:
            replies = [runner.collect() for _ in range(len(runner.pending))]
        except WorkerLostError as lost:
            raise EnvError(f"A worker {lost} while it built {name}.{advice}") from None
        for _, _, kind, text in self.hear([event for _, events in replies for event in events]):
            if kind == "RefusalError":
                raise UsageError(text)
            if kind == "TypeError":
                raise UsageError(f"{name} could not be built. Check its keywords.\n{text}")
            raise EnvError(f"{name} could not be built:\n{text}")
        return replies[-1][0]

    def hear(self, events: list[Event]) -> list[Event]:
        """Take in the events that concern all envs, and give the others."""
        others = []
        for event in events:
            kind = event[0]
            if kind == "notice":
                self.note(event[2])
            elif kind == "built":
                self.built = event[2]
            elif kind == "draws":
                self._note_draws(*event[2:])
            else:
                others.append(event)
        return others

    def _note_draws(self, generator: str, is_in_time: bool) -> None:
        self.generators.add(generator)
        if not is_in_time:
            self.note(
                f"It drew from the global generator of {generator}, which the key had not seeded, "
                "so this run may not repeat. Runs from the next reset on will. To avoid this, "
                "draw from self.np_random."
            )

    def note(self, notice: str | process_settings.Relayed) -> None:
        """Queue a warning of ours, or an env's own, unless it was queued before."""
        if notice not in self._noted:
            self.notices.append(notice)
            if len(self._noted) < _MOST_NOTICES:
                self._noted.add(notice)

    def warn(self) -> None:
        """Give the warnings that are due."""
        while self.notices:
            notice = self.notices.pop(0)
            if isinstance(notice, str):
                warnings.warn(f"{self.name}: {notice}", EnvWarning, stacklevel=1)
            else:
                process_settings.repeat_warning(*notice)

    def close(self) -> None:
        """Stop the runners and close the files."""
        try:
            stop_all(self.runners)
        finally:
            for descriptor in {self.descriptor, self.wake_fd} - {None}:
                os.close(descriptor)  # type: ignore[arg-type]
            self.runners, self.descriptor, self.wake_fd = [], None, None
