import jax
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters import from_xminigrid
from tests.adapters.suites.side_by_side import KEY, side_by_side

pytestmark = [pytest.mark.suites, pytest.mark.lax_promotion]


def make(name, **keywords):
    import xminigrid

    return xminigrid.make(name, **keywords)


@pytest.mark.parametrize("name", ["MiniGrid-EmptyRandom-5x5", "MiniGrid-MemoryS8"])
def test_episodes_equal_the_original(name):
    original, params = make(name, max_steps=30)

    def step(theirs, ours, action):
        theirs = original.step(params, theirs, action)
        flags = {"done": theirs.last(), "terminated": theirs.discount == 0}
        return theirs, {"next_obs": theirs.observation, "reward": theirs.reward, **flags}

    envs = jaxenvs.make_vec(f"xminigrid/{name}", 8, max_steps=30)
    ts = side_by_side(envs, lambda ours: ours, step, 100)
    np.testing.assert_array_equal(ts.truncated, ts.episode_length == 30)
    assert ts.terminated.any()
    assert ts.truncated.any()


def test_a_start_and_its_picture_are_the_originals():
    original, params = make("MiniGrid-DoorKey-5x5")
    env, theirs = from_xminigrid(original, params), original.reset(params, KEY)
    state, ts = env.reset(KEY)
    np.testing.assert_array_equal(ts.obs, theirs.observation)
    np.testing.assert_array_equal(env.render(state), original.render(params, theirs))


def test_the_autoreset_is_bypassed_other_wrappers_are_kept_and_the_limit_can_be_raised():
    from xminigrid.wrappers import DirectionObservationWrapper, GymAutoResetWrapper

    original, params = make("MiniGrid-Empty-8x8", max_steps=2)
    env = from_xminigrid(DirectionObservationWrapper(GymAutoResetWrapper(original)), params)
    envs = jaxenvs.make_vec(env, 1, max_episode_steps=4)
    state, ts = envs.reset(KEY)
    for _ in range(3):
        state, ts = envs.step(state, [1])  # A right turn.
        assert not ts.done
    assert envs.snapshot(state).env.state.step_num == 3
    assert ts.obs["direction"].shape == (1, 4)
    assert envs.step(state, [1])[1].truncated


def test_the_ruleset_can_be_drawn_for_each_episode():
    from xminigrid.core.goals import AgentHoldGoal

    name = "xminigrid/XLand-MiniGrid-R1-9x9"
    params = jaxenvs.make(name).params

    def draw(key):
        goal = AgentHoldGoal(tile=jax.random.randint(key, (2,), 3, 6, "uint8")).encode()
        return {"params": params.replace(ruleset=params.ruleset.replace(goal=goal))}

    envs = jaxenvs.make_vec(name, 8, randomize=draw)
    goals = envs.snapshot(envs.reset(KEY)[0]).env.state.goal_encoding
    assert len(np.unique(goals, axis=0)) > 1


def test_bad_arguments_are_refused():
    with pytest.raises(jaxenvs.UsageError, match=r"'viewsize'\. Did you mean 'view_size'"):
        jaxenvs.make("xminigrid/MiniGrid-Empty-5x5", viewsize=3)
    with pytest.raises(jaxenvs.UsageError, match=r"xminigrid\.make"):
        from_xminigrid(make("MiniGrid-Empty-5x5"), None)
