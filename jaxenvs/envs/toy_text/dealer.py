"""Speed trick: the dealer's whole turn as one draw.

The deck is infinite, so how the dealer ends depends on the card showing alone. Its exact odds are
worked out once from the rules, which saves a loop whose length differs between a batch's envs.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.envs.toy_text import chance

STANDS_ON = 17
NATURAL, BUST = 22, 23  # The endings that follow the plain totals, 17 to 21.
_DECK = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10)


@functools.cache
def _odds(points: int, has_ace: bool, cards: int) -> np.ndarray:
    """The probability of each ending, from a hand whose aces count as 1 in `points`."""
    total = points + 10 if has_ace and points <= 11 else points
    if total < STANDS_ON:
        draws = [_odds(points + card, has_ace or card == 1, cards + 1) for card in _DECK]
        return np.mean(draws, axis=0)
    ending = BUST if total > 21 else NATURAL if total == 21 and cards == 2 else total
    return np.arange(STANDS_ON, BUST + 1) == ending


def play(key: jax.Array, showing: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next key, and the dealer's ending: a total from 17 to 21, `NATURAL` or `BUST`."""
    key, draw = chance.fraction(key)
    odds = np.stack([_odds(card, card == 1, 1) for card in range(1, 11)])
    ending = jnp.int32(STANDS_ON)
    for threshold in odds.cumsum(axis=1).T[:-1]:
        ending += (draw >= jnp.asarray(threshold, jnp.float32)[showing - 1]).astype(jnp.int32)
    return key, ending
