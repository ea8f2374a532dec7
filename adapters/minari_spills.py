"""Finding the rows that a host batch's spilled infos belong to.

A spill names its episode by number, counted from `reset`, and a transition does not. So episodes
are counted here too, which is exact if every one since `reset` is added before the next `reset`.
Where that is seen to fail, values are left out with a warning, not put in the wrong row.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxenvs.core.backend import SpilledInfo
from jaxenvs.core.faults import Fault
from jaxenvs.core.info import Info
from jaxenvs.core.vec_env import VecEnv

from . import minari_values
from .minari_episodes import HostTransition

_Place = tuple[int, int]  # Episode and step.


class _Track(NamedTuple):
    """One env's progress."""

    episode: int | None = -1  # None once steps have gone by unseen.
    step: int = 0
    waiting: tuple[SpilledInfo, ...] = ()


class Match(NamedTuple):
    """A chunk's spills as text `[T, N]`, and the matcher's state after it."""

    resets: np.ndarray
    steps: np.ndarray
    warning: str
    tracks: list[_Track]
    seen: list[Any]
    run: int


class SpillMatcher:
    """`match` changes nothing, so that a chunk can still be refused; `accept` moves on."""

    def __init__(self, envs: VecEnv) -> None:
        self._envs: Any = envs
        while hasattr(self._envs, "envs"):  # Wrappers change no info.
            self._envs = self._envs.envs
        self._run = -1
        self._tracks: list[_Track] = []
        self._seen: list[Any] = []

    def accept(self, match: Match) -> None:
        """Move past the chunk."""
        self._tracks, self._seen, self._run = match.tracks, match.seen, match.run

    def match(self, traj: HostTransition) -> Match:
        """Find the spills of a chunk of NumPy arrays `[T, N]`."""
        run, spilled = self._envs.latest_run()
        goes_on = run == self._run
        log: list[list[SpilledInfo]] = [[] for _ in range(self._envs.num_envs)]
        for spill in spilled:
            log[spill.env].append(spill)
        seen = [[spill[1:4] for spill in spills] for spills in log]
        resets, steps = (np.full(traj.valid.shape, "", object) for _ in range(2))
        counted = traj.valid | (traj.fault & int(Fault.RESTARTED) != 0)
        tracks, lost = [], []
        for env, track in enumerate(self._tracks if goes_on else [_Track()] * len(log)):
            known = _overlap(self._seen[env], seen[env]) if goes_on else 0
            track = track._replace(waiting=(*track.waiting, *log[env][known:]))
            if len(times := np.flatnonzero(counted[:, env])):
                first, length = traj.first[times, env], traj.episode_length[times, env]
                track, found, missed = self._advance(track, first, length, traj.valid[times, env])
                lost += missed
                for (row, is_reset), spills in found.items():
                    values = [(_path(spill.key, traj.info), spill.value) for spill in spills]
                    (resets if is_reset else steps)[times[row], env] = minari_values.dumps(values)
            tracks.append(track)
        warning = ""
        if lost:
            warning = (
                f"{len(lost)} spilled info values, such as {lost[0].key!r} of env {lost[0].env}, "
                "match no recorded step and were left out. Record every step from envs.reset on, "
                "or give these keys columns with make_vec(..., info_spec=...)."
            )
        return Match(resets, steps, warning, tracks, seen, run)

    def _advance(
        self, track: _Track, first: np.ndarray, length: np.ndarray, valid: np.ndarray
    ) -> tuple[_Track, dict[tuple[int, bool], list[SpilledInfo]], list[SpilledInfo]]:
        """One env's next track, its spills by row and kind, and those that belong to no row."""
        episode = track.episode
        if valid[0] and not first[0]:
            follows = episode != -1 and 0 < length[0] - track.step <= self._envs.action_repeat
            episode = episode if follows else None
        if episode is None:
            return _Track(None), {}, list(track.waiting)

        episodes = (episode + np.cumsum(first)).tolist()
        rows = {(episodes[row], 0): (row, True) for row in np.flatnonzero(first).tolist()}
        for row in np.flatnonzero(valid).tolist():
            rows[episodes[row], int(length[row])] = row, False
        end = episodes[-1], int(length[-1])
        found: dict[tuple[int, bool], list[SpilledInfo]] = {}
        lost, waiting = [], []
        for spill in track.waiting:
            if _place(spill) in rows:
                found.setdefault(rows[_place(spill)], []).append(spill)
            elif _place(spill) > end:
                waiting.append(spill)
            elif self._envs.action_repeat == 1:  # Otherwise only the last inner step has an info.
                lost.append(spill)
        return _Track(*end, tuple(waiting)), found, lost


def _place(spill: SpilledInfo) -> _Place:
    return spill.episode, spill.step


def _overlap(old: list[Any], new: list[Any]) -> int:
    """How many of a log's entries were in it before, given that the oldest may have gone."""
    for dropped in range(len(old)):
        if new and old[dropped] == new[0] and old[dropped:] == new[: len(old) - dropped]:
            return len(old) - dropped
    return 0


def _path(key: str, info: Info) -> list[str]:
    """A "/" joins nested keys, unless a column shows that it is part of one."""
    head, _, rest = key.partition("/")
    if key in info or not rest or (head in info and not isinstance(info[head], Info)):
        return [key]
    return [head, *_path(rest, info[head])] if head in info else key.split("/")
