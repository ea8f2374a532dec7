"""`AtariStepper`: some envs of one game, here or in a worker."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..host.stepper import OnNext, Stepper
from . import console
from .console import FIRE, NOOP
from .game import Controls, Game
from .images import Images
from .options import Options

COUNTS = ("lives", "frame_number", "episode_frame_number")
# The console's action for each push of the stick, by y and then x, from -1. The button adds 8.
_STICK = (9, 5, 8), (4, NOOP, 3), (7, 2, 6)


class AtariStepper(Stepper):
    """Writes each env's newest frame as its observation. The stack is kept on the device."""

    def __init__(self, rom: str, options: Options, in_worker: bool) -> None:
        super().__init__(in_worker)
        self._rom, self._options = rom, options
        self._palettes: dict[bool, np.ndarray] = {}  # By whether it is grey.
        self._images: Images | None = None  # Those of the latest env.

    def make_env(self) -> tuple[Game, tuple[int, int, dict[str, Any]]]:
        options = self._options
        loaded = console.load(self._rom, options.mode, options.difficulty)
        self._palettes = self._palettes or {grey: loaded.palette(grey) for grey in (False, True)}
        if options.obs_type is None and (self._images is None or self._images.is_full):
            palette = self._palettes[options.grayscale]
            self._images = Images(loaded.screen.shape, options.obs_shape[1:], palette)
        game = Game(loaded, options, self._images)
        return game, (len(game.actions), game.saved_bytes, loaded.variation)

    def draw(self, env: Game) -> np.ndarray:
        return self._palettes[False][env.console.screen]

    def attach(self, rows: list[int], columns: dict[str, Any], own_limit: int | None) -> None:
        self._actions, self._obs, self._final_obs, self._saved = (
            columns[name] for name in ("actions", "obs", "final_obs", "saved")
        )
        self._progress = columns["progress"].data
        self._info, self._reset_info = map(_info_cells, (columns["info"], columns["reset_info"]))
        names = ("at_limit", "reward", "terminated", "truncated", "score", "life_lost")
        self._cells: list[Any] = [getattr(columns[name], "data", None) for name in names]

    def _each(self, rows: list[int]) -> Iterator[tuple[int, Game]]:
        for row in rows:
            if self.alarm:
                self._heed_alarm()
            self._progress[0] = 2 * row
            yield row, self._envs[row]

    def _showing(self, rows: list[int]) -> Iterator[tuple[int, Game]]:
        """As `_each`, and write the observations after each run of envs that share `Images`."""
        for _, run in itertools.groupby(rows, lambda row: self._envs[row].images):
            yield from self._each(own := list(run))
            self._show(own, self._obs)

    def _show(self, rows: list[int], column: np.ndarray) -> None:
        if images := self._envs[rows[0]].images:
            images.update()
        for row in rows:
            column[row] = self._envs[row].frame

    def reset(self, rows: list[int], seeds: list[int | None], options: dict[int, Any]) -> None:
        for (row, game), seed in zip(self._showing(rows), seeds, strict=True):
            game.reset(seed)
            _write_info(row, game, self._reset_info)

    def step(self, rows: list[int], autoreset: bool, on_next: OnNext = None) -> None:
        at_limit, rewards, terminations, truncations, scores, lives_lost = self._cells
        for row, game in self._showing(rows):
            lives = game.lives
            score, game_over, out_of_frames = game.step(self._controls(row, game))
            # Some games show 0 lives a while before they are over. That is one ending, not two.
            life_lost = lives_lost is not None and 0 < game.lives < lives
            truncated = out_of_frames or at_limit[row]
            is_over = game_over or truncated

            _write_info(row, game, self._info)
            terminations[row], truncations[row] = game_over or life_lost, truncated
            if scores is None:
                rewards[row] = score
            else:
                rewards[row], scores[row] = max(-1, min(1, score)), score
            if lives_lost is not None:
                lives_lost[row] = life_lost and not is_over
            if is_over or life_lost:
                self._show([row], self._final_obs)
                if is_over and autoreset:
                    game.reset(None)
                if autoreset or life_lost:  # After a lost life, the next episode starts right here.
                    _write_info(row, game, self._reset_info)

    def _controls(self, row: int, game: Game) -> Controls:
        if not self._options.continuous:
            return game.actions[self._actions[row]], 1.0
        radius, angle, fire = self._actions[row].astype(np.float32)
        threshold = self._options.continuous_action_threshold
        pushes = radius * np.cos(angle), radius * np.sin(angle)
        x, y = (1 + int(push > threshold) - int(push < -threshold) for push in pushes)
        stick = _STICK[y][x]
        pressed = (stick + 8 if stick else FIRE) if fire > threshold else stick
        # Skiing and Lost Luggage forbid the button, and the console then ignores the stick too.
        return pressed if pressed in game.actions else NOOP, float(radius)

    def snapshot(self, rows: list[int]) -> None:
        """Write these envs' games in the shared memory."""
        for row, game in self._each(rows):
            _write_info(row, game, self._reset_info)  # A copy's episode starts right here.
            game.save(self._saved["game"][row])
            self._saved["key"][row] = divmod(game.key, 2**32)
            self._saved["seed"][row] = game.seed, game.episode

    def restore(self, rows: list[int], with_seed: bool) -> None:
        """Undo `snapshot`."""
        for row, game in self._each(rows):
            game.restore(self._saved["game"][row])
            high, low = self._saved["key"][row].tolist()
            game.key = high << 32 | low
            if with_seed:
                game.seed, game.episode = self._saved["seed"][row].tolist()


def _info_cells(info: list[Any]) -> list[Any]:
    """A memoryview writes one number several times faster than an array."""
    values = {path[0]: column for path, _, column, *_ in info}
    return [*(values[key].data for key in COUNTS), values.get("ram")]


def _write_info(row: int, game: Game, cells: list[Any]) -> None:
    (lives, frames, episode_frames, ram), ale = cells, game.console.ale
    lives[row] = game.lives
    frames[row], episode_frames[row] = ale.getFrameNumber(), ale.getEpisodeFrameNumber()
    if ram is not None:
        ale.getRAM(ram[row])
