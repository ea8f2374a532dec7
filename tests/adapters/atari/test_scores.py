"""`human_normalized`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters import human_normalized
from jaxenvs.adapters.atari.scores import SCORES
from tests.adapters.atari.games import GAMES


def test_it_takes_ids_and_roms_and_numbers_of_any_kind():
    assert human_normalized("ALE/Breakout-v5", 401.2) == pytest.approx(13.872, abs=1e-3)
    assert human_normalized("skiing", [[-17098.1, -4336.9]]).tolist() == [[0, 1]]
    scores = jax.jit(human_normalized, static_argnums=0)(
        "ALE/MsPacman-v5", jnp.array([0.0, 3629.45])
    )
    np.testing.assert_allclose(scores, [-0.04625, 0.5], atol=1e-5)


def test_the_human_beats_random_play_in_each_of_57_games():
    assert len(SCORES.keys() & GAMES) == 57
    assert all(random < human for random, human in SCORES.values())


@pytest.mark.parametrize(
    ("game", "message"), [("ALE/Tetris-v5", "not among the 57"), ("Pong", "Did you mean 'pong'")]
)
def test_another_game_is_refused(game, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        human_normalized(game, 0.0)


@pytest.mark.parametrize(
    "arguments",
    [(["pong", "breakout"], [1, 2]), (np.ones(2), "pong"), ("pong", None), ("pong", "3")],
)
def test_it_says_what_it_takes(arguments):
    with pytest.raises(jaxenvs.UsageError, match=r"one game's id and then its scores.*by_task"):
        human_normalized(*arguments)
