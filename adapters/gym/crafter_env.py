"""Crafter as a Gymnasium env. Workers load this, so it imports neither JAX nor `jaxenvs`."""

import sys
from typing import Any, ClassVar

import gymnasium
import numpy as np

DEFAULT_LENGTH = 10_000


class Crafter(gymnasium.Env[np.ndarray, Any]):
    """One `crafter.Env`, seeded by `reset`. Death is termination.

    Observations are uint8 images `(64, 64, 3)`, there are 17 actions, and infos are the game's.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"]}  # type: ignore[misc]
    render_mode = "rgb_array"

    def __init__(self, game: Any) -> None:
        self._game = game
        width, height, channels = map(int, game.observation_space.shape)
        # The game declares its images as width by height, but gives them as height by width.
        self.observation_space = gymnasium.spaces.Box(0, 255, (height, width, channels), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(game.action_space.n)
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
        return self._game.reset(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, _, info = self._game.step(action)
        return obs, reward, info["discount"] == 0, False, info

    def render(self) -> Any:
        # At night a picture draws its noise from the world's generator, which would alter the run.
        generator = self._game._world.random
        before = generator.get_state()
        frame = self._game.render()
        generator.set_state(before)
        return frame


def _position(thing: Any) -> tuple[int, ...]:
    return tuple(thing.pos)


def adapt_game(game: Any) -> gymnasium.Env[np.ndarray, int]:
    """A `crafter.Env` as a Gymnasium env, whose `length` truncates episodes."""
    env = Crafter(game)
    return gymnasium.wrappers.TimeLimit(env, int(game._length)) if game._length else env


def make_crafter(**options: Any) -> gymnasium.Env[np.ndarray, int]:
    """Crafter as a Gymnasium env, to wrap in a factory.

    Args:
        **options: for `crafter.Env`.
    """
    try:
        import crafter
    except ImportError:
        from jaxenvs.core.errors import import_extra

        crafter = import_extra("crafter", "crafter")
    return adapt_game(crafter.Env(**options))


def adapt(env: Any) -> Any:
    """A factory's env, made a Gymnasium env if it is Crafter. Any other is left as it is."""
    is_crafter = type(env) is getattr(sys.modules.get("crafter"), "Env", None)
    return adapt_game(env) if is_crafter else env
