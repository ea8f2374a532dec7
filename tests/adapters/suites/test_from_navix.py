import jax
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters import from_navix
from tests.adapters.suites.side_by_side import KEY, side_by_side

pytestmark = [pytest.mark.suites, pytest.mark.lax_promotion]


@pytest.mark.parametrize(
    ("name", "view"),
    [("Navix-Dynamic-Obstacles-5x5-v0", "symbolic"), ("Navix-LavaGapS5-v0", "rgb")],
)
def test_episodes_equal_the_original(name, view):
    import navix

    keywords = {"max_steps": 12, "observation_fn": getattr(navix.observations, view)}
    original = navix.make(name, **keywords)

    def start(ours):
        cache = navix.rendering.cache.RenderingCache.init(ours.state.grid)
        world = ours.state.replace(cache=cache)
        return ours.replace(state=world, observation=original.observation_fn(world))

    def step(theirs, ours, action):
        theirs = original.step(theirs, action)
        flags = {"done": theirs.is_done(), "terminated": theirs.is_termination()}
        return theirs, {"next_obs": theirs.observation, "reward": theirs.reward, **flags}

    ts = side_by_side(jaxenvs.make_vec(f"navix/{name}", 8, **keywords), start, step, 40)
    np.testing.assert_array_equal(ts.truncated, ts.episode_length == 12)
    assert ts.terminated.any()
    assert ts.truncated.any()


def test_a_start_and_its_picture_are_the_originals():
    import navix

    original = navix.make("Navix-DoorKey-5x5-v0")
    env, theirs = from_navix(original), jax.jit(original.reset)(KEY)
    state, ts = jax.jit(env.reset)(KEY)
    np.testing.assert_array_equal(ts.obs, theirs.observation)
    assert jaxenvs.contains(env.observation_space, ts.obs)
    np.testing.assert_array_equal(env.render(state), navix.observations.rgb(theirs.state))


def test_the_limit_can_be_raised():
    envs = jaxenvs.make_vec("navix/Navix-Empty-8x8-v0", 1, max_steps=2, max_episode_steps=4)
    traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 8)[1]
    assert np.flatnonzero(traj.done).tolist() == [3, 7]


def test_bad_arguments_are_refused():
    with pytest.raises(jaxenvs.UsageError, match=r"'max_step'\. Did you mean 'max_steps'"):
        jaxenvs.make("navix/Navix-Empty-5x5-v0", max_step=3)
    with pytest.raises(jaxenvs.UsageError, match=r"navix\.make"):
        from_navix("Navix-Empty-5x5-v0")
