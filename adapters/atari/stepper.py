"""`AtariStepper`: some envs of one game, here or in a worker. Each emulates on a thread."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from ..host.stepper import OnNext, Stepper
from .emulator import INFO_KEYS, NOOP, Emulator, Frame, Replay
from .options import Options


class _Game:
    """What is kept of one env."""

    replay: Replay

    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        self.lives = 0

    def close(self) -> None:
        vars(self).clear()  # Dropping an emulator is the only way to end its thread.


class _Background:
    """Threads for ale-py's resets, which block. None starts until needed, and exit joins them."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._executor: ThreadPoolExecutor | None = None
        self._calls: list[Future[None]] = []

    def run(self, fn: Callable[..., None], *arguments: object) -> None:
        self._executor = self._executor or ThreadPoolExecutor(self._threads)
        self._calls.append(self._executor.submit(fn, *arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor is not None:
            try:
                for call in self._calls:
                    call.result()
            finally:  # After a Ctrl-C, do not load hundreds more ROMs.
                self._executor.shutdown(cancel_futures=True)


class AtariStepper(Stepper):
    """Writes each env's newest frame as its observation. The stack is kept on the device.

    Args:
        threads: how many envs may emulate at once, or 0 for all.
        cores: how many may reset at once.
    """

    def __init__(
        self, rom: str, options: Options, threads: int, cores: int, in_worker: bool
    ) -> None:
        super().__init__(in_worker)
        self._rom, self._options = rom, options
        self._threads, self._reset_threads = threads or math.inf, min(threads or cores, cores)
        # Steps that are begun, by row, oldest first. One waits only if `threads` are running.
        self._running: dict[int, tuple[int, float]] = {}
        self._waiting: dict[int, tuple[int, float]] = {}

    def make_env(self) -> tuple[_Game, int]:
        emulator = Emulator(self._rom, self._options)
        return _Game(emulator), len(emulator.actions)

    def draw(self, env: _Game) -> np.ndarray | None:
        return env.replay.screen()

    def attach(self, rows: list[int], columns: dict[str, Any], own_limit: int | None) -> None:
        self._actions, self._obs, self._final_obs = (
            columns[name] for name in ("actions", "obs", "final_obs")
        )
        # A memoryview reads and writes one number several times faster than an array.
        self._info, self._reset_info = (
            [values.data for key in INFO_KEYS for path, _, values, *_ in info if path == (key,)]
            for info in (columns["info"], columns["reset_info"])
        )
        names = ("at_limit", "reward", "terminated", "truncated", "score", "life_lost")
        self._cells: list[Any] = [getattr(columns[name], "data", None) for name in names]

    def reset(self, rows: list[int], seeds: list[int | None], options: dict[int, Any]) -> None:
        self._running.clear()
        self._waiting.clear()
        with _Background(self._reset_threads) as background:
            for row, seed in zip(rows, seeds, strict=True):
                background.run(self._new_game, row, seed)

    def begin(self, rows: list[int]) -> None:
        if self._options.continuous:
            self._waiting |= {row: self._controls(row) for row in rows}
        else:
            actions = self._actions.data
            self._waiting |= {row: (actions[row], 1.0) for row in rows}
        self._start_waiting()

    def step(self, rows: list[int], autoreset: bool, on_next: OnNext = None) -> None:
        running, waiting = self._running, self._waiting
        if rows[0] not in running and rows[0] not in waiting:
            self.begin(rows)
        with _Background(self._reset_threads) as background:
            for row in rows:
                if self._finish(row, *running.pop(row)) and autoreset:
                    background.run(self._new_game, row)
                if waiting:
                    self._start_waiting()

    def _controls(self, row: int) -> tuple[int, float]:
        """A continuous action's place in the game's set, and the strength of a paddle's turn."""
        from ale_py import AtariEnv

        radius, angle, fire = self._actions[row].astype(np.float32)
        threshold = self._options.continuous_action_threshold
        x, y = (
            int(math.copysign(abs(push) > threshold, push))
            for push in (radius * np.cos(angle), radius * np.sin(angle))
        )
        pressed = AtariEnv.map_action_idx(x, y, bool(fire > threshold)).value
        # Skiing and Lost Luggage forbid the button, and the console then ignores the stick too.
        legal = self._envs[row].emulator.actions
        return legal.index(pressed if pressed in legal else NOOP), float(radius)

    def _start_waiting(self) -> None:
        while self._waiting and len(self._running) < self._threads:
            row = next(iter(self._waiting))
            controls = self._running[row] = self._waiting.pop(row)
            self._envs[row].emulator.send(*controls)

    def _finish(self, row: int, action: int, paddle_strength: float) -> bool:
        """Wait for one step and write it down. Says whether the game is over."""
        at_limit, rewards, terminations, truncations, scores, lives_lost = self._cells
        game = self._envs[row]
        frame = game.emulator.recv()
        game.replay.note_step(action, paddle_strength)
        # Some games show 0 lives a while before they are over. That is one ending, not two.
        life_lost = lives_lost is not None and 0 < frame.lives < game.lives
        truncated = frame.out_of_frames or at_limit[row]
        is_over = frame.game_over or truncated

        self._show(row, frame, self._info)
        terminations[row], truncations[row] = frame.game_over or life_lost, truncated
        if scores is None:
            rewards[row] = frame.score
        else:
            rewards[row], scores[row] = max(-1, min(1, frame.score)), frame.score
        if lives_lost is not None:
            lives_lost[row] = life_lost and not is_over
        if is_over or life_lost:
            self._final_obs[row] = frame.obs
        if life_lost:  # The next life's episode starts right here.
            self._show(row, frame, self._reset_info)
        return is_over

    def _show(self, row: int, frame: Frame, info: list[Any]) -> None:
        self._obs[row], self._envs[row].lives = frame.obs, frame.lives
        info[0][row], info[1][row], info[2][row] = frame[1:4]

    def _new_game(self, row: int, seed: int | None = None) -> None:
        game = self._envs[row]
        self._show(row, game.emulator.reset(seed), self._reset_info)
        if seed is None:
            game.replay.note_reset()
        else:
            game.replay = Replay(self._rom, self._options, seed)
