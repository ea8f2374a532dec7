"""One Atari game on a thread of its own, and the colour twin that draws it.

A pool of ale-py's steps all its envs or none. A pool of one for each env can be paused, reset
and mixed with other games freely, and still runs in C++ without the GIL.
"""

import array
import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .fire_reset import UNPREDICTABLE, StickyDraws
from .options import Options

INFO_KEYS = ("lives", "frame_number", "episode_frame_number")
MAX_REPLAY = 30_000  # Steps: more than the longest game at the default settings.
NOOP, FIRE = 0, 1  # Among the console's 18 actions.
_MAX_STARTS = 200  # For one game. Enough for a FIRE that is swallowed 9 times in 10.
_RESET = -1  # In a replay's log, in place of an action.


class Frame(NamedTuple):
    """What an emulator shows after a step or a reset."""

    obs: np.ndarray  # A stack of one.
    lives: int
    frame_number: int
    episode_frame_number: int
    score: int = 0
    game_over: bool = False
    out_of_frames: bool = False


class Emulator:
    """ale-py's emulator and preprocessing for one env. Its thread ends when it is dropped.

    ale-py's waits have no timeout, and never end after an action out of range or with nothing sent.
    So both raise here instead.

    Attributes:
        actions: the console's action at each place of the game's set.
    """

    def __init__(self, rom: str, options: Options) -> None:
        self._pool = _ale_py().ALEVectorInterface(
            rom_path=_rom_path(rom),
            num_envs=1,
            num_threads=1,
            frame_skip=options.frameskip,
            stack_num=1,
            img_height=options.img_height,
            img_width=options.img_width,
            grayscale=options.grayscale,
            maxpool=options.maxpool,
            noop_max=options.noop_max,
            use_fire_reset=options.use_fire_reset,
            repeat_action_probability=options.repeat_action_probability,
            full_action_space=options.full_action_space or options.continuous,
            max_episode_steps=options.max_num_frames_per_episode,
            # Each of these would lose something: the score, the rest of the game, the last info.
            reward_clipping=False,
            episodic_life=False,
            autoreset_mode="NextStep",
        )
        self.actions = [action.value for action in self._pool.get_action_set()]
        self._num_actions = len(self.actions)
        self._stickiness = options.repeat_action_probability
        fires = options.use_fire_reset and FIRE in self.actions and rom not in UNPREDICTABLE
        self._may_miss_fire = fires and 0 < self._stickiness < 1
        self._draws: StickyDraws | None = None
        self._is_busy = False  # Set before each call, since a Ctrl-C lands just after one.

    def reset(self, seed: int | None = None) -> Frame:
        """Start a new game. A seed, below 2**31, also loads the ROM again, which is slow."""
        if self._is_busy:
            self.recv()
        if seed is not None and self._may_miss_fire:
            self._draws = StickyDraws(seed, self._stickiness)
        for _ in range(_MAX_STARTS):
            frame, seed = self._start(seed), None
            counts = frame.frame_number, frame.episode_frame_number
            if self._draws is None or self._draws.fire_landed(*counts):
                break
        return frame

    def _start(self, seed: int | None) -> Frame:
        obs, info = self._pool.reset([0], [-1 if seed is None else seed])
        return Frame(obs[0], *_counts(info))

    def send(self, action: int, paddle_strength: float) -> None:
        """Start a step, and return at once."""
        if not 0 <= action < self._num_actions:
            raise IndexError(f"The game has {self._num_actions} actions, and was sent {action}.")
        self._is_busy = True
        self._pool.send([action], [paddle_strength])

    def recv(self) -> Frame:
        """Wait for the step that was sent."""
        if not self._is_busy:
            raise RuntimeError("No step was sent to this emulator.")
        self._is_busy = False
        obs, score, game_over, out_of_frames, info = self._pool.recv()
        return Frame(obs[0], *_counts(info), score.item(), game_over.item(), out_of_frames.item())

    def step(self, action: int, paddle_strength: float) -> Frame:
        """`send`, then `recv`."""
        self.send(action, paddle_strength)
        return self.recv()


def _counts(info: dict[str, np.ndarray]) -> tuple[int, int, int]:
    return info["lives"].item(), info["frame_number"].item(), info["episode_frame_number"].item()


class Replay:
    """The full colour screen of an emulator, which itself shows only preprocessed frames.

    A game is decided by its seed and its actions. So steps are only noted, which costs nothing,
    and a twin without preprocessing catches up when somebody wants to look.
    """

    def __init__(self, rom: str, options: Options, seed: int) -> None:
        self._rom, self._options, self._seed = rom, options, seed
        self._log: array.array[float] | None = array.array("f")  # Pairs: action, paddle strength.
        self._twin: Emulator | None = None

    def note_step(self, action: int, paddle_strength: float) -> None:
        """Remember a step, unless the twin is too far behind ever to catch up."""
        if self._log is not None:
            self._log.extend((action, paddle_strength))
            if len(self._log) > 2 * MAX_REPLAY:
                self._log = self._twin = None

    def note_reset(self) -> None:
        """Remember a reset without a seed."""
        self.note_step(_RESET, 0.0)

    def screen(self) -> np.ndarray | None:
        """The RGB screen now, or None if over `MAX_REPLAY` steps have gone by unseen."""
        # If this is interrupted, nobody knows where the twin stands, so it stays given up.
        log, self._log = self._log, None
        if log is None:
            return None
        if self._twin is None:
            height, width = screen_size(self._rom)
            raw = dataclasses.replace(
                self._options, img_height=height, img_width=width, grayscale=False, maxpool=False
            )
            self._twin = Emulator(self._rom, raw)
            self._frame = self._twin.reset(self._seed)
        for action, strength in zip(map(int, log[::2]), log[1::2], strict=True):
            is_reset = action == _RESET
            self._frame = self._twin.reset() if is_reset else self._twin.step(action, strength)
        self._log = array.array("f")
        return self._frame.obs[0].copy()


@functools.cache
def screen_size(rom: str) -> tuple[int, int]:
    """The height and width of a game's screen. Most are 210 by 160."""
    console = _ale_py().ALEInterface()
    console.loadROM(str(_rom_path(rom)))
    return tuple(console.getScreenDims())


@functools.cache
def _rom_path(rom: str) -> Path:
    return _ale_py().roms.get_rom_path(rom)


def _ale_py() -> Any:
    """`rom_name` has named the extra, if it is missing. Workers load this module without that."""
    import ale_py.roms

    return ale_py
