"""Blackjack-v1 (Sutton and Barto 2018, example 5.1)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete, Tuple
from jaxtyping import Array, Bool, Int, Int32, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.timestep import TimeStep
from jaxenvs.envs.toy_text import chance, dealer, drawing

RANKS = 13


class BlackjackState(NamedTuple):
    """What the table shows. The dealer's other cards are drawn only when the player sticks."""

    total: Int32[Array, ""]
    showing: Int32[Array, ""]
    usable_ace: Bool[Array, ""]  # An ace counts as 11 in the total.
    is_natural: Bool[Array, ""]  # The player holds just an ace and a ten.
    dealer_ending: Int32[Array, ""]  # 0 until the dealer has played.
    key: PRNGKeyArray


class Blackjack(Env[BlackjackState]):
    """Get nearer to 21 than the dealer, who draws to 17 from an infinite deck.

    - Observation: three ints `[]`: the player's total, the dealer's card (1 is an ace), and
      whether the player has an ace that counts as 11.
    - Action: 0 sticks, 1 hits.
    - Reward: 1, 0 or -1 at the end. With `sab` (the book's rules, as in the id), a natural beats
      all but a natural. Without it, `natural` makes a win with one pay 1.5.
    - Start: two cards each.
    - Ends: terminates when the player sticks or passes 21. The id has no limit.
    """

    natural: bool = static(False)
    sab: bool = static(True)

    @property
    def observation_space(self) -> Tuple:
        return Tuple((Discrete(32), Discrete(11), Discrete(2)))

    @property
    def action_space(self) -> Discrete:
        return Discrete(2)

    def reset(self, key: PRNGKeyArray) -> tuple[BlackjackState, TimeStep]:
        key, deal = chance.below(key, RANKS**3)
        first, second, showing = (_value(deal // RANKS**place % RANKS) for place in range(3))
        total, usable_ace = _count(first + second, (first == 1) | (second == 1))
        state = BlackjackState(total, showing, usable_ace, total == 21, jnp.int32(0), key)
        return state, TimeStep(obs=_observe(state))

    def step(
        self, state: BlackjackState, action: Int[Array, ""]
    ) -> tuple[BlackjackState, TimeStep]:
        # Only one of the two happens, so they can share a draw.
        _, rank = chance.below(state.key, RANKS)
        key, ending = dealer.play(state.key, state.showing)

        hits, card = jnp.asarray(action, jnp.int32) == 1, _value(rank)
        points = jnp.where(state.usable_ace, state.total - 10, state.total)
        total, usable_ace = _count(points + card, state.usable_ace | (card == 1))
        state = BlackjackState(
            total=jnp.where(hits, total, state.total),
            showing=state.showing,
            usable_ace=jnp.where(hits, usable_ace, state.usable_ace),
            is_natural=state.is_natural & ~hits,
            dealer_ending=jnp.where(hits, 0, ending),
            key=key,
        )
        bust = state.total > 21
        reward = jnp.where(bust, -1, jnp.where(hits, 0, self._settle(state)))
        return state, TimeStep(obs=_observe(state), reward=reward, terminated=bust | ~hits)

    def render(self, state: BlackjackState) -> UInt8[np.ndarray, "height width 3"]:
        ending = int(state.dealer_ending)
        rival = {0: None, dealer.NATURAL: 21}.get(ending, ending)
        return drawing.blackjack(
            int(state.total), bool(state.usable_ace), int(state.showing), rival
        )

    def _settle(self, state: BlackjackState) -> jax.Array:
        """The reward once the dealer has played."""
        ending = state.dealer_ending
        rival = jnp.where(ending == dealer.BUST, 0, jnp.minimum(ending, 21))
        reward = jnp.sign(state.total - rival).astype(jnp.float32)
        if self.sab:
            return jnp.where(state.is_natural & (ending != dealer.NATURAL), 1, reward)
        if self.natural:
            return jnp.where(state.is_natural & (reward == 1), 1.5, reward)
        return reward


def _value(rank: jax.Array) -> jax.Array:
    return jnp.minimum(rank + 1, 10)


def _count(points: jax.Array, has_ace: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A hand's total from its `points` with aces as 1, and whether one of them counts as 11."""
    usable_ace = has_ace & (points <= 11)
    return jnp.where(usable_ace, points + 10, points), usable_ace


def _observe(state: BlackjackState) -> tuple[jax.Array, jax.Array, jax.Array]:
    return state.total, state.showing, state.usable_ace.astype(jnp.int32)
