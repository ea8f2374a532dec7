"""Whether a game's opening FIRE reached the console.

ale-py presses FIRE for one frame, which a sticky action swallows like any other, and it does not
say when. But its choice follows from the seed: the generator is a Mersenne Twister, and each frame
that is played draws one number for each of two players. The tests hold this to every game.
"""

import numpy as np

# Their resets play frames of their own, which cannot be told from those that follow.
UNPREDICTABLE = ("berzerk", "double_dunk")
_DRAWS_PER_FRAME = 2


class StickyDraws:
    """A copy of the generator behind an emulator's sticky actions, from its seeded reset on."""

    def __init__(self, seed: int, probability: float) -> None:
        self._bits = np.random.MT19937()
        np.random.RandomState(self._bits).seed(seed)  # NumPy's old seeding is that of C++.
        self._threshold = float(np.float32(probability)) * 2**32
        self._start: int | None = None  # The frame at which the last game began.
        self._menu_frames = 0  # A reset spends these on choosing a mode, and draws nothing.

    def fire_landed(self, frame_number: int, episode_frame_number: int) -> bool:
        """Whether the game that shows these counts got its FIRE. Call it after every reset."""
        start = frame_number - episode_frame_number
        if self._start is None:
            self._menu_frames = start  # Loading the ROM is a reset too.
        else:
            played = (start - self._start - self._menu_frames) % 2**32  # The counts are int32.
            self._bits.random_raw(_DRAWS_PER_FRAME * played - 1, output=False)
        self._start = start
        return self._bits.random_raw() >= self._threshold
