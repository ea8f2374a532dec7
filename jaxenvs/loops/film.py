"""The pictures that `evaluate` takes."""

import jax
import numpy as np

from jaxenvs.core import placement
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv

_MOST_ENVS = 9
_MOST_FRAMES = 1_000
_MOST_BYTES = 10**9


class Film:
    """The frames of a few envs' first episodes. One that has ended holds its last picture."""

    def __init__(self, envs: VecEnv, quota: np.ndarray, *, enabled: bool) -> None:
        self._envs, self._cast = envs, np.flatnonzero(quota)[:_MOST_ENVS]
        self._was_playing, self._bytes = np.ones(len(self._cast), bool), 0
        self.frames: list[list[np.ndarray]] = []
        self.rolling = enabled

    def shoot(self, state: PyTree, finished: jax.Array, first: jax.Array) -> None:
        """Add a frame, given each env's count of finished episodes and `ts.first`."""
        counts, is_new = (
            np.asarray(rows)[self._cast]
            for rows in placement.gather((finished, first), self._envs.mesh)
        )
        playing = counts == 0
        # An ending can be shown only if the next episode has not replaced it.
        shown = np.flatnonzero(playing | (self._was_playing & ~is_new))
        if len(shown):
            pictures = {tile: self._envs.render(state, self._cast[tile]) for tile in shown.tolist()}
            held = dict(enumerate(self.frames[-1])) if self.frames else {}
            self.frames.append(list((held | pictures).values()))
            self._bytes += sum(picture.nbytes for picture in pictures.values())
        has_room = len(self.frames) < _MOST_FRAMES and self._bytes < _MOST_BYTES
        self._was_playing, self.rolling = playing, bool(playing.any()) and has_room
