"""Goal strategies: which row of its episode a transition takes its new goal from."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.core.conform import real_number
from jaxenvs.core.errors import UsageError, check_choice
from jaxenvs.core.trees import describe, is_traced
from jaxenvs.numerics import threefry
from jaxenvs.numerics.multiply import top_word
from jaxenvs.replay.episodes import Episodes

Strategy = str | Callable[[jax.Array, jax.Array, jax.Array], Any]
STRATEGIES = ("future", "final", "episode", "geometric")


def check_strategy(strategy: Strategy) -> None:
    """Refuse a strategy that cannot work."""
    if callable(strategy):
        try:
            inspect.signature(strategy).bind(None, None, None)
        except TypeError as error:
            raise UsageError(f"A goal strategy must take (key, step, length): {error}.") from None
        word = jax.ShapeDtypeStruct((1,), np.uint32)
        jax.eval_shape(lambda *arguments: _ask(strategy, *arguments), word, word, word)
    else:
        check_choice("strategy", strategy, STRATEGIES)


def as_gamma(gamma: object) -> Any:
    """A float from 0 to 1, or a traced scalar."""
    return 0.99 if gamma is None else real_number("gamma", gamma, 0, 1, may_be_traced=True)


def choose_goals(
    episodes: Episodes,
    strategy: Strategy,
    gamma: Any,
    env: jax.Array,
    slot: jax.Array,
    episode: jax.Array,
    bits: jax.Array,
) -> jax.Array:
    """For these rows, the slots that give their new goals. `bits` are random words."""
    # A row's age is the count of later rows in its ring.
    own, last = episodes.mirror(env, slot), episodes.rows_after(env, episode)
    size = episodes.cursor.size.at[env].get(mode="clip")
    oldest = jnp.minimum(episodes.rows_since(env, episode), size) - 1
    if callable(strategy):
        age = oldest - _ask(strategy, bits, oldest - own, oldest - last + 1)
    elif strategy == "final":
        age = last
    elif strategy == "geometric" and (is_traced(gamma) or gamma < 1):
        age = own - _geometric(bits, own - last + 1, gamma)
    else:
        age = last + top_word(bits, (oldest if strategy == "episode" else own) - last + 1)
    return episodes.mirror(env, age)


def _geometric(bits: jax.Array, count: jax.Array, gamma: Any) -> jax.Array:
    """A number k below `count`, with a chance in proportion to `gamma ** k`."""
    # Finite and below 0, so that the formula also serves 0 and 1.
    if is_traced(gamma):
        rate = jnp.log(jnp.clip(gamma.astype(np.float32), 1e-30)).clip(max=-1e-20)
    else:
        rate = math.log(max(gamma, 1e-30))  # type: ignore[assignment]
    uniform = (bits >> 8).astype(np.float32) * 2.0**-24
    steps = jnp.log1p(uniform * jnp.expm1(rate * count.astype(np.float32))) / rate
    return jnp.minimum(steps.astype(np.uint32), count - 1)


def _ask(strategy: Any, bits: jax.Array, step: jax.Array, length: jax.Array) -> jax.Array:
    """The steps that a user's function picks, kept inside their episodes."""

    def ask_one(word: jax.Array, step: jax.Array, length: jax.Array) -> jax.Array:
        picked = strategy(threefry.wrap(word, step), step.astype(np.int32), length.astype(np.int32))
        is_array = isinstance(picked, int | np.integer | np.ndarray | jax.Array)
        if (
            not is_array
            or jnp.shape(picked)
            or not jnp.issubdtype(jnp.result_type(picked), np.integer)
        ):
            raise UsageError(
                f"A goal strategy must be a function (key, step, length) that returns one integer, "
                f"the step whose result is the goal. This one returned {describe(picked)}."
            )
        return jnp.minimum(jnp.maximum(picked, 0).astype(np.uint32), length - 1)

    return jax.vmap(ask_one)(bits.ravel(), step.ravel(), length.ravel()).reshape(step.shape)
