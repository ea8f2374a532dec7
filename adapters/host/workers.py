"""`Workers`: a pool's runners, what they must be told, and the warnings that they bring."""

import dataclasses
import os
import warnings

from jaxenvs.core.errors import EnvWarning

from . import global_streams, surroundings
from .runners import Runner, stop_all
from .stepping import Event

_MOST_NOTICES = 256


@dataclasses.dataclass
class Workers:
    """What a pool owns, and hands on in `take`."""

    name: str
    runners: list[Runner] = dataclasses.field(default_factory=list)
    descriptor: int | None = None  # Of the shared memory's file, if there are workers.
    own_limit: int | None = None  # Warn if the envs stop here while the batch would go on.
    is_probed: bool = True
    generators: set[str] = dataclasses.field(default_factory=set)  # Global ones that envs use.
    built: global_streams.States = dataclasses.field(default_factory=dict)  # As env 0 left them.
    notices: list[str | surroundings.Relayed] = dataclasses.field(default_factory=list)
    _noted: set[str | surroundings.Relayed] = dataclasses.field(default_factory=set)
    _origin: global_streams.States = dataclasses.field(default_factory=global_streams.get_states)
    _float_errors: object = dataclasses.field(default_factory=surroundings.float_errors)

    def prepare(self, runner: Runner) -> None:
        """Post the call that brings a runner up to date with this process."""
        streams = self._origin, self.generators, self.is_probed
        runner.post("prepare", surroundings.snapshot(), self._float_errors, *streams)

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

    def note(self, notice: str | surroundings.Relayed) -> None:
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
                surroundings.repeat_warning(*notice)

    def close(self) -> None:
        """Stop the runners and close the file."""
        try:
            stop_all(self.runners)
        finally:
            if self.descriptor is not None:
                os.close(self.descriptor)
            self.runners, self.descriptor = [], None
