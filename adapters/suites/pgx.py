"""Pgx's games as a `jaxenvs.Env`, or with several players a `jaxenvs.MultiAgentEnv`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, MultiAgentEnv, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep

from .drawing import rasterize
from .keywords import check_keywords, construct, keywords_of
from .support import KeyedState, is_instance, unbounded

_ENDS_BY_TIMER = ("minatar-freeway",)  # Pgx calls it a termination, but no observation shows it.


def from_pgx(env: Any) -> Env[Any]:
    """A Pgx game, with its legal actions as masks.

    A game of one player is a plain env. Any other is a turn-based `MultiAgentEnv`, whose agents
    "player_0", "player_1" and so on are Pgx's player ids. Pgx draws which of them starts. Each has
    its own observation, and only the mask of the one to move rules anything out.

    Args:
        env: what `pgx.make` gave.
    """
    if not is_instance(env, "pgx", "Env"):
        raise UsageError(f"from_pgx takes an env, not a {type(env).__name__}. Use pgx.make(id).")
    start = jax.eval_shape(lambda: env.init(jax.random.key(0)))
    source = _Source(env, start.observation, len(start.legal_action_mask))
    return PgxEnv(source) if env.num_players == 1 else PgxPlayersEnv(source)


def ids() -> list[str]:
    """What may follow "pgx/"."""
    import pgx

    return list(pgx.available_envs())


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "pgx/" id. Keywords go to the game's class."""
    import pgx

    env = pgx.make(name)
    if keywords:
        check_keywords(f"pgx/{name}", keywords, keywords_of(type(env)))
        of_id = {"size": env._game.size} if name.startswith("go_") else {}
        env = construct(f"pgx/{name}", type(env), of_id | keywords)
    return from_pgx(env)


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    env: Any
    observation: jax.ShapeDtypeStruct
    num_actions: int


class PgxEnv(Env[KeyedState]):
    """What `from_pgx` gives for one player. It keeps the suite's `State`, less the observation."""

    source: _Source = static()

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return unbounded(self.source.observation)

    @property
    def action_space(self) -> spaces.Space[Any]:
        return spaces.Discrete(self.source.num_actions)

    def reset(self, key: PRNGKeyArray) -> tuple[KeyedState, TimeStep]:
        key = as_key(key)
        game = self.source.env.init(key)
        return KeyedState.start(game.replace(observation=None), key), self._time_step(game)

    def step(self, state: KeyedState, action: Int[Array, "..."]) -> tuple[KeyedState, TimeStep]:
        # No step reads the observation. And Pgx branches on the flags, which under `vmap` would
        # select between two whole states unless they are constants.
        blank = jnp.zeros_like(self.source.observation)
        game = state.suite.replace(observation=blank, terminated=np.False_, truncated=np.False_)
        game = self.source.env.step(game, self._move(game, action), state.step_key)
        return state.then(game.replace(observation=None)), self._time_step(game)

    def _move(self, game: Any, action: jax.Array) -> jax.Array:
        return action

    def _time_step(self, game: Any) -> TimeStep:
        flags = game.terminated, game.truncated
        if self.source.env.id in _ENDS_BY_TIMER:
            flags = False, game.terminated | game.truncated
        mask = game.legal_action_mask
        return TimeStep(game.observation, game.rewards[0], *flags, action_mask=mask)

    def render(self, state: KeyedState) -> UInt8[np.ndarray, "height width 3"]:
        game = state.suite.replace(observation=self.source.env.observe(state.suite))
        return rasterize(game.to_svg())


class PgxPlayersEnv(PgxEnv, MultiAgentEnv[KeyedState]):
    """What `from_pgx` gives for several players."""

    turn_based = True

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"player_{index}" for index in range(self.source.env.num_players))

    def _move(self, game: Any, action: jax.Array) -> jax.Array:
        return jnp.asarray(action)[game.current_player]

    def _time_step(self, game: Any) -> TimeStep:
        env = self.source.env
        players = jnp.arange(env.num_players, dtype=game.current_player.dtype)
        acting = players == game.current_player
        # The public `observe` warns when it is given a player.
        obs = jax.vmap(lambda player: env._observe(game, player))(players)
        # In a card game the legal moves would show the others a hand.
        mask = game.legal_action_mask[None] | ~acting[:, None]
        flags = game.terminated, game.truncated
        return TimeStep(obs, game.rewards, *flags, acting=acting, action_mask=mask)
