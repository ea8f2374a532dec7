"""One Atari env: a console, with its sticky actions, idle starts and frame skip."""

import struct

import numpy as np

from .console import FIRE, NOOP, Console
from .images import Images
from .options import Options

# Knuth's 64-bit linear generator. Only its high bits are used, and its whole state is one key.
_MULTIPLIER, _INCREMENT, _MODULUS = 6364136223846793005, 1442695040888963407, 2**64
_PLAY = struct.Struct("<qdq")  # The held action, its paddle strength and the frames played.

Controls = tuple[int, float]  # One of the console's actions, and how hard it turns a paddle.
_IDLE: Controls = NOOP, 1.0


class Game:
    """It plays as an env of ale-py's `AtariVectorEnv` does, with chance of its own.

    Attributes:
        frame: the newest RAM, or the newest image once `images` is updated.
        key: the state of the running game's generator.
        seed, episode: decide the key of the next game.
    """

    def __init__(self, console: Console, options: Options, images: Images | None) -> None:
        self.console, self._options, ale = console, options, console.ale
        is_full = options.full_action_space or options.continuous
        actions = ale.getLegalActionSet() if is_full else ale.getMinimalActionSet()
        self.actions = [action.value for action in actions]
        self.images, self.frame = images, ale.getRAM()
        if images is not None:
            screens, self.frame = images.add()
            console.screen, console.earlier = screens
        self._sticks_below = int(options.repeat_action_probability * _MODULUS)
        self.key = self.seed = self.episode = self.lives = self._played = 0
        self._held = _IDLE

    def reset(self, seed: int | None) -> None:
        """Start a new game. After a seed, nothing depends on the games before."""
        console, options = self.console, self._options
        if seed is not None:
            self.seed, self.episode = seed, 0
        words = np.random.SeedSequence([self.seed, self.episode]).generate_state(2, np.uint64)
        self.key, chance = words.tolist()
        self.episode += 1
        idle_frames = chance % max(options.noop_max, 1)

        console.reset(afresh=seed is not None)
        self._held = _IDLE
        if options.use_fire_reset and FIRE in self.actions:
            if options.repeat_action_probability < 1:  # If it stuck, Breakout would not serve.
                self._held = FIRE, 1.0
            console.act(*self._held)
            idle_frames -= 1
        for _ in range(idle_frames):
            self._play(_IDLE)
            if console.ale.game_over():
                console.reset()
                self._held = _IDLE
        self._played = 0
        self._look(pools=False)

    def step(self, controls: Controls) -> tuple[int, bool, bool]:
        """Play up to `frameskip` frames: their score, and whether the game is over or cut short."""
        options, is_over = self._options, self.console.ale.game_over
        frames_left = options.max_num_frames_per_episode - self._played
        score, frames, game_over = self._play(controls), 1, is_over()
        while frames < options.frameskip and frames < frames_left and not game_over:
            score, frames, game_over = score + self._play(controls), frames + 1, is_over()
        self._played += frames
        self._look(pools=options.maxpool and frames > 1)
        return score, game_over, frames >= frames_left and not game_over

    def _play(self, controls: Controls) -> int:
        self.key = (self.key * _MULTIPLIER + _INCREMENT) % _MODULUS
        if self.key >= self._sticks_below:
            self._held = controls
        return self.console.act(*self._held)

    def _look(self, pools: bool) -> None:
        console = self.console
        self.lives = console.ale.lives()
        if self.images is None:
            console.ale.getRAM(self.frame)
        elif not pools:
            console.earlier[:] = console.screen

    @property
    def saved_bytes(self) -> int:
        """The length of what `save` writes."""
        return _PLAY.size + self.console.saved_bytes

    def save(self, out: np.ndarray) -> None:
        """Write the running game, but for its `key`, into these bytes."""
        _PLAY.pack_into(out.data, 0, *self._held, self._played)
        self.console.save(out[_PLAY.size :])

    def restore(self, saved: np.ndarray) -> None:
        """Undo `save`. `frame` is out of date until the next step."""
        action, strength, self._played = _PLAY.unpack_from(saved.data)
        self._held = action, strength
        self.console.restore(saved[_PLAY.size :])
        self.lives = self.console.ale.lives()
