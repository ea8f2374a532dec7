"""Crafter as a Gymnasium env."""

import sys
from typing import Any, ClassVar

import gymnasium
import numpy as np

from jaxenvs.core.errors import import_extra

from . import old_api

DEFAULT_LENGTH = 10_000


class Crafter(gymnasium.Env[np.ndarray, Any]):
    """One `crafter.Env`, seeded by `reset`. Death is termination.

    Observations are uint8 images `(64, 64, 3)`, there are 17 actions, and infos are the game's.

    Args:
        game: the `crafter.Env`.
        wrappers: any round it in the game's own API, such as `crafter.Recorder`, outermost first.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"]}  # type: ignore[misc]
    render_mode = "rgb_array"

    def __init__(self, game: Any, *wrappers: Any) -> None:
        self._game, self._layers = game, (*wrappers, game)
        self._outer = outer = self._layers[0]
        self.observation_space = _observation_space(outer.observation_space, game)
        self.action_space = old_api.modern_space(outer.action_space)
        # The game picks a creature to despawn from a set, whose order follows memory addresses.
        # Sorting it, for this game alone, is what makes a seed repeat.
        balance = game._balance_chunk
        game._balance_chunk = lambda chunk, things: balance(chunk, sorted(things, key=_position))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:  # A world comes from these two, and the game has no method for them.
            self._game._seed, self._game._episode = seed, 0
            if callable(getattr(self._outer, "seed", None)):
                self._outer.seed(seed)
        return old_api.reset(self._outer, None, self.observation_space)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        result = self._outer.step(action)
        if len(result) == 5:
            return result
        obs, reward, done, info = result
        is_dead, is_late = bool(self._game._player.health <= 0), _is_out_of_time(self._game)
        if done and (is_dead or is_late):
            return obs, reward, is_dead, is_late, info
        return old_api.five_values(result)  # Any ending is a wrapper's own.

    def render(self) -> Any:
        # At night a picture draws its noise from the world's generator, which would alter the run.
        generator = self._game._world.random
        before = generator.get_state()
        frame = self._game.render()
        generator.set_state(before)
        return frame

    def close(self) -> None:
        if callable(getattr(self._outer, "close", None)):
            self._outer.close()
        for layer in filter(_is_recorder, self._layers):
            if file := vars(layer).get("_file"):  # A recorder has no way to close it.
                file.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self._outer, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        for layer in self._layers:
            if name in vars(layer) and not hasattr(self, name):
                setattr(layer, name, value)
                return True
        return super().set_wrapper_attr(name, value, force=force)


class _ForRecorder:
    """What `make_crafter` gave, with any wrappers, in the old API that a recorder calls."""

    def __init__(self, env: gymnasium.Env[Any, Any], game: Any) -> None:
        self._modern, self._game = env, game
        self._next_seed: int | None = None
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.close = env.close

    def seed(self, seed: int) -> None:
        self._next_seed = seed

    def reset(self) -> Any:
        seed, self._next_seed = self._next_seed, None
        return self._modern.reset(seed=seed)[0]

    def step(self, action: int) -> tuple[Any, Any, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._modern.step(action)
        if truncated and not terminated and not _is_out_of_time(self._game):
            info = {**info, "TimeLimit.truncated": True}
        return obs, reward, terminated or truncated, info

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_game"), name)


def _observation_space(declared: Any, game: Any) -> Any:
    space = old_api.modern_space(declared)
    if space is declared or space.shape != game.observation_space.shape or len(space.shape) != 3:
        return space
    # The game declares its images as width by height, but gives them as height by width.
    low, high = space.low.swapaxes(0, 1), space.high.swapaxes(0, 1)
    return gymnasium.spaces.Box(low, high, dtype=space.dtype)


def _is_out_of_time(game: Any) -> bool:
    return bool(game._length and game._step >= game._length)


def _is_recorder(layer: object) -> bool:
    return any(kind.__module__ == "crafter.recorder" for kind in type(layer).__mro__)


def _position(thing: Any) -> tuple[int, ...]:
    return tuple(thing.pos)


def adapt(env: Any) -> Any:
    """A factory's env, made a Gymnasium env if it is Crafter in the old API, wrapped or not."""
    crafter = sys.modules.get("crafter")
    if crafter is None or isinstance(env, gymnasium.Env):
        return env
    *wrappers, core = old_api.layers(env)
    if isinstance(core, Crafter):
        old = [layer for layer in wrappers if not isinstance(layer, gymnasium.Env)]
        if not _is_recorder(old[-1]):
            return env
        old[-1]._env = _ForRecorder(old[-1]._env, core._game)
        return _adapt_game(core._game, *old)
    is_game = isinstance(core, getattr(crafter, "Env", ())) and not old_api.takes_seed(core)
    return _adapt_game(core, *wrappers) if is_game else env


def _adapt_game(game: Any, *wrappers: Any) -> gymnasium.Env[np.ndarray, int]:
    """A `crafter.Env` as a Gymnasium env, whose `length` truncates episodes."""
    env = Crafter(game, *wrappers)
    return gymnasium.wrappers.TimeLimit(env, int(game._length)) if game._length else env


def make_crafter(**options: Any) -> gymnasium.Env[np.ndarray, int]:
    """Crafter as a Gymnasium env, to wrap in a factory.

    Args:
        **options: for `crafter.Env`.
    """
    return _adapt_game(import_extra("crafter", "crafter").Env(**options))
