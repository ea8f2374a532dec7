import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters import from_pgx
from tests.adapters.suites.side_by_side import KEY, assert_draws, side_by_side

pytestmark = [pytest.mark.suites, pytest.mark.lax_promotion]


def make(name):
    import pgx

    return pgx.make(name)


def with_observation(original):
    return lambda ours: ours.suite.replace(observation=original.observe(ours.suite))


@pytest.mark.filterwarnings("ignore:.*`player_id` in `observe`:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "steps"), [("connect_four", 90), ("leduc_holdem", 20), ("sparrow_mahjong", 70)]
)
def test_games_of_several_players_equal_the_original(name, steps):
    original, envs = make(name), jaxenvs.make_vec(f"pgx/{name}", 4)
    players = jnp.arange(original.num_players)
    assert envs.agents == tuple(f"player_{index}" for index in range(len(players)))

    def step(game, ours, actions):
        game = original.step(game, actions[game.current_player], ours.step_key)
        is_to_move = players == game.current_player
        return game, {
            "next_obs": jnp.stack([original.observe(game, player) for player in players]),
            "reward": game.rewards,
            "done": game.terminated,
            "next_acting": is_to_move & ~game.terminated,
            "next_action_mask": jnp.where(is_to_move[:, None], game.legal_action_mask, True),
        }

    ts = side_by_side(envs, with_observation(original), step, steps)
    assert not ts.truncated.any()
    assert (ts.acting.sum(-1) == 1).all()
    assert ts.acting[ts.first].any(0).all()  # Anyone may start.


@pytest.mark.parametrize(("name", "steps"), [("2048", 500), ("minatar-breakout", 80)])
def test_games_of_one_player_are_plain_envs_that_equal_the_original(name, steps):
    original, envs = make(name), jaxenvs.make_vec(f"pgx/{name}", 3)
    assert envs.agents is None

    def step(game, ours, action):
        game = original.step(game, action, ours.step_key)
        outcome = {"reward": game.rewards[0], "done": game.terminated}
        return game, {
            "next_obs": game.observation,
            "next_action_mask": game.legal_action_mask,
            **outcome,
        }

    assert not side_by_side(envs, with_observation(original), step, steps).truncated.any()


def test_a_start_is_the_originals_and_chance_differs_by_step_and_key():
    original = make("2048")
    state, ts = from_pgx(original).reset(KEY)
    np.testing.assert_array_equal(ts.obs, original.init(KEY).observation)
    others = state.then(state.suite), jaxenvs.rekey(state, KEY)
    assert all(other.step_key != state.step_key for other in others)


def test_freeways_timer_is_a_truncation():
    env = jaxenvs.make("pgx/minatar-freeway")
    state, _ = env.reset(KEY)
    late = state.replace(suite=state.suite.replace(_terminate_timer=jnp.int32(0)))
    _, ts = jax.jit(env.step)(late, 0)
    assert (ts.terminated, ts.truncated) == (False, True)


def test_keywords_go_to_the_game():
    env = jaxenvs.make("pgx/go_9x9", history_length=2)
    assert env.observation_space.shape == (9, 9, 5)
    with pytest.raises(jaxenvs.UsageError, match=r"no keyword 'comi'\. Did you mean 'komi'"):
        jaxenvs.make("pgx/go_9x9", comi=6.5)
    with pytest.raises(jaxenvs.UsageError, match=r"pgx\.make"):
        from_pgx("hex")


@pytest.mark.parametrize("name", ["connect_four", "gardner_chess", "minatar-breakout"])
def test_render(name):
    assert_draws(f"pgx/{name}")
