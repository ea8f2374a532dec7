"""Goal strategies: which row of its episode a transition takes its new goal from."""

import jax
import jax.numpy as jnp

from jaxenvs.numerics.multiply import top_word
from jaxenvs.replay.episodes import Episodes, following

STRATEGIES = ("future", "final", "episode")


def choose_goals(
    episodes: Episodes,
    strategy: str,
    env: jax.Array,
    slot: jax.Array,
    episode: jax.Array,
    bits: jax.Array,
) -> jax.Array:
    """For these rows, the slots that give their new goals. `bits` are random words."""
    cursor = jax.tree.map(lambda values: values.at[env].get(mode="clip"), episodes.cursor)

    def rows_since(entry: jax.Array) -> jax.Array:
        return cursor.clock - episodes.bounds.at[env, entry].get(mode="clip")

    def mirror(value: jax.Array) -> jax.Array:
        """From a slot to the count of later rows in its ring, and back."""
        latest = jnp.where(cursor.head > value, cursor.head, cursor.head + episodes.slots) - 1
        return latest - value

    later = rows_since(following(episode, episodes.slots + 1))
    if strategy == "final":
        return mirror(later)
    if strategy == "future":
        reach = mirror(slot) + 1
    else:
        reach = jnp.minimum(rows_since(episode), cursor.size)
    return mirror(later + top_word(bits, reach - later))
