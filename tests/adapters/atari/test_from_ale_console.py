"""The Atari backend against Gymnasium's `AtariEnv`, which plays the console frame by frame."""

import pickle
import re

import gymnasium
import jax
import numpy as np
import pytest
from ale_py import Action, AtariEnv

import jaxenvs
from jaxenvs.adapters.atari.fire_reset import UNPREDICTABLE
from tests.adapters.atari.test_from_ale import KEY, play, seeds, start  # noqa: F401

GAMES = [spec.kwargs["game"] for name, spec in gymnasium.registry.items() if name[:4] == "ALE/"]
RAW = {"grayscale": False, "maxpool": False, "stack_num": 1, "noop_max": 0}
STICKY, FRAMES, LIMIT = 0.5, 4, 8


def next_action_lands(ale):
    """Whether the next frame takes a new action, by the generator in the console's saved state."""
    saved = pickle.dumps(ale.cloneState(include_rng=True))
    *key, position = map(int, re.findall(rb"(?:\d+ ){624}\d+", saved)[-1].split()[-625:])
    bits = np.random.MT19937()
    key[0] %= 2**32  # The bytes before it may look like digits.
    bits.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    return bits.random_raw() / 2**32 >= STICKY


def new_game(console, game):
    """Reset, and press FIRE if the game has it, until a press lands."""
    while True:
        screen, _ = console.reset()
        if "FIRE" not in console.get_action_meanings():
            return screen
        lands = next_action_lands(console.ale)
        console.ale.act(Action.FIRE)
        if lands or game in UNPREDICTABLE:
            return console.ale.getScreenRGB()


def assert_plays_as_gymnasium(game, given_seeds, games, **options):
    options["repeat_action_probability"] = STICKY
    console = AtariEnv(game, frameskip=1, **options)
    height, width, _ = console.observation_space.shape
    options |= {"img_height": height, "img_width": width, "max_episode_steps": LIMIT, **RAW}
    with jaxenvs.make_vec(game, backend="ale", **options) as envs:
        assert envs.single_action_space == console.action_space
        state, ts = start(envs)
        console.ale.setInt("random_seed", given_seeds[game][0])
        console.load_game()
        console.action_space.seed(0)
        for t in range(games * LIMIT):
            if t % LIMIT == 0:
                np.testing.assert_array_equal(ts.obs[0, 0], new_game(console, game))
            action = console.action_space.sample()
            screens, rewards, *_, infos = zip(*map(console.step, [action] * FRAMES), strict=True)
            state, ts = envs.step(state, np.array([action]))
            ts = jax.device_get(ts)
            np.testing.assert_array_equal(ts.next_obs[0, 0], screens[-1])
            assert (ts.reward[0], ts.info.to_list()[0]) == (sum(rewards), infos[-1])


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("skiing", {"continuous": True}),  # These two forbid the button.
        ("lost_luggage", {"continuous": True, "continuous_action_threshold": 0.2}),
        ("skiing", {"full_action_space": True}),
        ("pong", {"continuous": True}),  # A paddle turns as hard as it is pushed.
        ("air_raid", {}),  # Its reset goes through a menu.
    ],
    ids=str,
)
def test_unusual_games_play_as_in_gymnasium(game, options, seeds):  # noqa: F811
    assert_plays_as_gymnasium(game, seeds, 6, **options)


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("game", GAMES)
def test_every_game_plays_as_in_gymnasium(game, continuous, seeds):  # noqa: F811
    assert_plays_as_gymnasium(game, seeds, 4, continuous=continuous)


@pytest.mark.parametrize("sticky", [0.25, 0.8])
def test_every_game_of_breakout_starts_with_a_served_ball(sticky):
    options = {"repeat_action_probability": sticky, "max_episode_steps": 50}
    with jaxenvs.make_vec("ALE/Breakout-v5", 2, **options) as envs:
        _, steps = play(envs, envs.reset(KEY)[0], np.zeros((400, 2), int))
    has_played = (steps.info["lives"] < 5) | (steps.episode_return > 0)
    assert has_played[steps.truncated].tolist() == [True] * 16
