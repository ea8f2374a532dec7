import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters import from_jaxmarl
from jaxenvs.registry import suites
from tests.adapters.suites.side_by_side import KEY, assert_close, assert_draws, side_by_side

pytestmark = [pytest.mark.suites, pytest.mark.lax_promotion]


def make(name, **keywords):
    suites.ids_of("jaxmarl")  # Imported plainly, it would replace pytest's streams.
    import jaxmarl

    return jaxmarl.make(name, **keywords)


def stacked(original, by_agent):
    rows = [jnp.asarray(by_agent[agent]) for agent in original.agents]
    shape = np.max([row.shape for row in rows], 0).astype(int)
    padded = [jnp.zeros(shape, row.dtype).at[*map(slice, row.shape)].set(row) for row in rows]
    return jnp.stack(padded)


def play(name, steps, more=lambda *_: {}, tolerance=1e-5, **keywords):
    original = make(name, **keywords)
    envs = jaxenvs.make_vec(f"jaxmarl/{name}", 3, **keywords)
    assert envs.agents == tuple(original.agents)

    def step(theirs, ours, actions):
        actions = dict(zip(original.agents, actions, strict=True))
        obs, theirs, rewards, dones, _ = original.step_env(ours.step_key, theirs, actions)
        expected = {"next_obs": stacked(original, obs), "reward": stacked(original, rewards)}
        return theirs, expected | {"done": dones["__all__"]} | more(original, theirs, obs, dones)

    return side_by_side(envs, lambda ours: ours.suite, step, steps, tolerance)


@pytest.mark.parametrize(
    ("name", "keywords", "length"),
    [
        ("MPE_simple_spread_v3", {}, 26),
        ("MPE_simple_speaker_listener_v4", {"max_steps": 4}, 5),  # Its agents' spaces differ.
        ("overcooked", {"max_steps": 45}, 45),  # Its observations show the last 40 steps.
        ("coin_game", {"num_inner_steps": 3, "num_outer_steps": 2}, 6),
    ],
)
def test_envs_that_only_time_ends_equal_the_original_and_truncate(name, keywords, length):
    ts = play(name, 2 * length + 1, tolerance=1e-4, **keywords)
    assert set(ts.episode_length[ts.truncated].tolist()) == {length}
    assert not ts.terminated.any()
    assert not ts.agent_terminated.any()


def test_the_switch_riddle_equals_the_original_and_ends_in_both_ways():
    ts = play("switch_riddle", 300)
    np.testing.assert_array_equal(ts.terminated, ts.reward[..., 0] != 0)
    assert (ts.truncated & ~ts.terminated).any()


def test_hanabi_equals_the_original_and_is_turn_based():
    def more(original, state, obs, dones):
        legal = stacked(original, original.get_legal_moves(state))
        return {"next_action_mask": legal, "next_acting": (legal[:, -1] == 0) & ~dones["__all__"]}

    ts = play("hanabi", 70, more)
    assert (ts.acting.sum(-1) == 1).all()
    assert not ts.truncated.any()


def test_smax_equals_the_original_with_deaths_masks_and_a_world_state():
    def more(original, state, obs, dones):
        return {
            "next_action_mask": stacked(original, original.get_avail_actions(state)),
            "next_global_obs": obs["world_state"],
            "next_acting": ~stacked(original, dones) & ~state.state.done,
        }

    ts = play("HeuristicEnemySMAX", 70, more, 1e-3, num_allies=2, num_enemies=3)
    assert (ts.agent_terminated.any(-1) & ~ts.done).any()
    assert ts.terminated.any()


@pytest.mark.parametrize(("name", "keywords"), [("SMAX", {"num_allies": 2}), ("jaxnav", {})])
def test_a_timeout_is_a_truncation_on_the_originals_step(name, keywords):
    ts = play(name, 8, tolerance=1e-3, max_steps=2, **keywords)
    assert ts.truncated.any()
    assert not ts.terminated.any()


def test_mabrax_keeps_the_last_observation():
    original = make("hopper_3x1", auto_reset=False)
    env = jaxenvs.make("jaxmarl/hopper_3x1", episode_length=1)
    actions = dict.fromkeys(original.agents, jnp.ones(1))
    theirs = original.step_env(KEY, original.reset(KEY)[1], actions)[0]
    _, ts = jax.jit(env.step)(env.reset(KEY)[0], jnp.ones((3, 1)))
    assert_close(ts.obs, theirs, 1e-4)
    assert (ts.terminated, ts.truncated) == (False, True)


def test_the_limit_can_be_raised_and_the_original_is_unchanged():
    original = make("MPE_simple_v3", max_steps=2)
    envs = jaxenvs.make_vec(from_jaxmarl(original), 1, max_episode_steps=5)
    traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 10)[1]
    assert np.flatnonzero(traj.done).tolist() == [4, 9]
    assert original.max_steps == 2


def test_a_subclass_keeps_the_limit_that_its_rewards_read():
    class PaidTheLimit(type(make("MPE_simple_v3"))):
        def rewards(self, state):
            return dict.fromkeys(self.agents, jnp.float32(self.max_steps))

    envs = jaxenvs.make_vec(from_jaxmarl(PaidTheLimit(max_steps=2)), 1)
    traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 6)[1]
    assert (traj.reward == 2).all()
    assert np.flatnonzero(traj.truncated).tolist() == [2, 5]
    assert not traj.terminated.any()


def test_unknown_keywords_and_wrappers_are_refused():
    assert len(jaxenvs.make("jaxmarl/MPE_simple_spread_v3", num_agents=2, damping=0.1).agents) == 2
    for name in ("MPE_simple_spread_v3", "switch_riddle"):  # The first would swallow it.
        with pytest.raises(jaxenvs.UsageError, match=r"'num_agent'\. Did you mean 'num_agents'"):
            jaxenvs.make(f"jaxmarl/{name}", num_agent=4)
    from jaxmarl.wrappers.baselines import LogWrapper

    with pytest.raises(jaxenvs.UsageError, match=r"LogWrapper.*jaxenvs\.wrappers"):
        from_jaxmarl(LogWrapper(make("switch_riddle")))


@pytest.mark.parametrize(
    "name",
    [
        *("MPE_simple_reference_v3", "HeuristicEnemySMAX", "overcooked", "overcooked_v2"),
        *("jaxnav", "storm", "storm_2p", "storm_np"),
    ],
)
def test_render(name):
    assert_draws(f"jaxmarl/{name}")


def test_a_renderer_that_only_prints_or_is_out_of_date_is_refused():
    with pytest.raises(jaxenvs.EnvError, match="matplotlib<3"):
        assert_draws("jaxmarl/coin_game")
    with pytest.raises(jaxenvs.EnvError, match="SwitchRiddle has no renderer"):
        assert_draws("jaxmarl/switch_riddle")
