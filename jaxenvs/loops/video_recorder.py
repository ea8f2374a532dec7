"""The frames that `evaluate` records."""

import numpy as np
from jaxtyping import Array, Bool, Int32, PyTree

from jaxenvs.core.vec_env import VecEnv
from jaxenvs.numerics import placement

_MOST_ENVS = 9
_MOST_FRAMES = 1_000
_MOST_BYTES = 10**9


class VideoRecorder:
    """The frames of a few envs' first episodes. One that has ended holds its last picture."""

    def __init__(self, envs: VecEnv, quota: np.ndarray, *, enabled: bool) -> None:
        self._envs, self._env_ids = envs, np.flatnonzero(quota)[:_MOST_ENVS]
        self._was_playing, self._bytes = np.ones(len(self._env_ids), bool), 0
        self.frames: list[list[np.ndarray]] = []
        self.is_recording = enabled

    def capture(
        self, state: PyTree, finished: Int32[Array, " envs"], first: Bool[Array, " envs"]
    ) -> None:
        """Add a frame, given each env's count of finished episodes and `ts.first`."""
        counts, is_new = (
            np.asarray(rows)[self._env_ids]
            for rows in placement.gather((finished, first), self._envs.mesh)
        )
        playing = counts == 0
        # An ending can be shown only if the next episode has not replaced it.
        shown = np.flatnonzero(playing | (self._was_playing & ~is_new))
        if len(shown):
            pictures = {
                tile: self._envs.render(state, self._env_ids[tile]) for tile in shown.tolist()
            }
            held = dict(enumerate(self.frames[-1])) if self.frames else {}
            self.frames.append(list((held | pictures).values()))
            self._bytes += sum(picture.nbytes for picture in pictures.values())
        has_room = len(self.frames) < _MOST_FRAMES and self._bytes < _MOST_BYTES
        self._was_playing, self.is_recording = playing, bool(playing.any()) and has_room
