"""Atari games, on ale-py's C++ emulator and preprocessing."""

import math
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from jaxenvs.core.backend import Backend, Task
from jaxenvs.core.errors import EnvWarning, import_extra
from jaxenvs.core.memory import check_fits

from ..host.backend import CallbackBackend
from ..host.cores import usable_cores
from ..host.protocol import HostEnvs, HostResults
from . import emulator
from .emulator import INFO_KEYS, NOOP, Emulator, Frame, Replay, screen_size
from .options import Options, rom_name

_EMULATOR_BYTES = 1_300_000
_OBS_COPIES = 6  # Two each in ale-py, in the results and in a time step.


def make_backend(source: str, num_envs: int, env_kwargs: Mapping[str, Any]) -> Backend:
    """`num_envs` envs of one game, named by its id or its ROM."""
    rom, options = rom_name(source), Options.from_keywords(env_kwargs)
    shape = options.obs_shape
    check_fits(
        f"A batch of {num_envs:,} envs of {source}, with observations of shape {shape},",
        num_envs * (_EMULATOR_BYTES + _OBS_COPIES * math.prod(shape)),
        "Use fewer envs, or lower stack_num, img_height or img_width.",
        host=True,
    )
    emulators = [Emulator(rom, options) for _ in range(max(num_envs, 1))]
    observation_space = Box(0, 255, shape, np.uint8)
    action_space: Space[Any] = Discrete(len(emulators[0].actions))
    if options.continuous:
        action_space = Box(*np.array([[0, -np.pi, 0], [1, np.pi, 1]], np.float32))

    infos = dict.fromkeys(INFO_KEYS, np.int32(0))
    optional = ["score"] * options.reward_clipping + ["life_lost"] * options.ends_on_life_loss
    results = HostResults(num_envs, observation_space, infos, optional)
    for key in INFO_KEYS:
        results.info.mask[key][:] = results.reset_info.mask[key][:] = True
    games = [_Game(one) for one in emulators[:num_envs]]
    task = Task(source, observation_space, action_space, ends_by_itself=True)
    return CallbackBackend(task, _AtariEnvs(rom, options, games, results))


def emulator_seed(words: np.ndarray) -> int:
    """ale-py's seed for an env's two words. It reads a negative one as none."""
    return int(words[0]) >> 1


class _Game:
    """What is kept of one env."""

    replay: Replay

    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        self.lives = 0


class _Order(NamedTuple):
    """A step that was sent."""

    action: int
    paddle_strength: float
    at_limit: bool
    autoreset: bool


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


class _AtariEnvs(HostEnvs):
    def __init__(
        self, rom: str, options: Options, games: list[_Game], results: HostResults
    ) -> None:
        super().__init__(results)
        self._rom, self._options, self._games = rom, options, games
        self._info, self._reset_info = dict(results.info), dict(results.reset_info)  # For speed.
        self._threads = options.num_threads or len(games)
        self._reset_threads = min(self._threads, usable_cores())
        # Steps in flight, by env, oldest first. One waits only if `num_threads` are running.
        self._running: dict[int, _Order] = {}
        self._waiting: dict[int, _Order] = {}

    def reset(self, seeds: np.ndarray) -> None:
        self._running.clear()
        self._waiting.clear()
        self._new_games(dict(enumerate(map(emulator_seed, seeds))))

    def reset_where(self, mask: np.ndarray) -> None:
        self._new_games(dict.fromkeys(np.flatnonzero(mask).tolist()))

    def send(self, actions: Any, active: np.ndarray, at_limit: np.ndarray, autoreset: bool) -> None:
        actions, limits = actions.tolist(), at_limit.tolist()
        for env in active.nonzero()[0].tolist():
            action, strength = self._controls(env, actions[env])
            self._waiting[env] = _Order(action, strength, limits[env], autoreset)
        self._start_waiting()

    def recv(self, mask: np.ndarray) -> None:
        with _Background(self._reset_threads) as background:
            for wanted in mask.nonzero()[0].tolist():
                while wanted in self._running or wanted in self._waiting:
                    env = wanted if wanted in self._running else next(iter(self._running))
                    if self._finish(env, self._running.pop(env)):
                        background.run(self._new_game, env)
                    self._start_waiting()

    def _controls(self, env: int, action: Any) -> tuple[int, float]:
        """An action as its place in the game's set, and the strength of a paddle's turn."""
        if not self._options.continuous:
            return action, 1.0
        radius, angle, fire = np.array(action, np.float32)
        threshold = self._options.continuous_action_threshold
        x, y = (
            int(math.copysign(abs(push) > threshold, push))
            for push in (radius * np.cos(angle), radius * np.sin(angle))
        )
        joystick = import_extra("ale_py", "atari").AtariEnv.map_action_idx
        pressed = joystick(x, y, bool(fire > threshold)).value
        # Skiing and Lost Luggage forbid the button, and the console then ignores the stick too.
        legal = self._games[env].emulator.actions
        return legal.index(pressed if pressed in legal else NOOP), float(radius)

    def _start_waiting(self) -> None:
        while self._waiting and len(self._running) < self._threads:
            env = next(iter(self._waiting))
            order = self._running[env] = self._waiting.pop(env)
            self._games[env].emulator.send(order.action, order.paddle_strength)

    def _finish(self, env: int, order: _Order) -> bool:
        """Wait for one step and write it down. Says whether a new game must follow."""
        results, game = self.results, self._games[env]
        frame = game.emulator.recv()
        game.replay.note_step(order.action, order.paddle_strength)
        # Some games show 0 lives a while before they are over. That is one ending, not two.
        life_lost = self._options.ends_on_life_loss and 0 < frame.info["lives"] < game.lives
        truncated = frame.out_of_frames or order.at_limit
        is_over = frame.game_over or truncated

        self._show(env, frame, self._info)
        results.terminated[env], results.truncated[env] = frame.game_over or life_lost, truncated
        if self._options.reward_clipping:
            results.reward[env], results.score[env] = max(-1, min(1, frame.score)), frame.score
        else:
            results.reward[env] = frame.score
        if self._options.ends_on_life_loss:
            results.life_lost[env] = life_lost and not is_over
        if is_over or life_lost:
            results.final_obs[env] = frame.obs
        if life_lost:  # The next life's episode starts right here.
            self._show(env, frame, self._reset_info)
        return is_over and order.autoreset

    def _show(self, env: int, frame: Frame, info: dict[str, np.ndarray]) -> None:
        self.results.obs[env] = frame.obs
        self._games[env].lives = frame.info["lives"]
        for key, value in frame.info.items():
            info[key][env] = value

    def _new_games(self, seeds: Mapping[int, int | None]) -> None:
        with _Background(self._reset_threads) as background:
            for env, seed in seeds.items():
                background.run(self._new_game, env, seed)

    def _new_game(self, env: int, seed: int | None = None) -> None:
        game = self._games[env]
        self._show(env, game.emulator.reset(seed), self._reset_info)
        if seed is None:
            game.replay.note_reset()
        else:
            game.replay = Replay(self._rom, self._options, seed)

    def take(self, indices: np.ndarray) -> HostEnvs:
        kept = [self._games[env] for env in indices]
        self.close()
        return _AtariEnvs(self._rom, self._options, kept, self.results.take(indices))

    def render(self, index: int) -> np.ndarray:
        screen = self._games[index].replay.screen()
        if screen is not None:
            return screen
        warnings.warn(
            f"Env {self.rows[index]} went over {emulator.MAX_REPLAY:,} steps without being "
            "rendered, too many to replay in colour, so this is its observation. Call reset, "
            "or render it more often.",
            EnvWarning,
            stacklevel=4,
        )
        return _stretch(self.results.obs[index, -1], *screen_size(self._rom))

    def close(self) -> None:
        self._games = []  # Dropping an emulator is the only way to end its thread.


def _stretch(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """A grey or colour image as an RGB one of this size, by the nearest pixels."""
    rows = np.arange(height) * image.shape[0] // height
    columns = np.arange(width) * image.shape[1] // width
    return np.broadcast_to(np.atleast_3d(image)[rows][:, columns], (height, width, 3)).copy()
