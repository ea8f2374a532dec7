import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxenvs
from jaxenvs.adapters.suites.brax import from_brax
from tests.adapters.suites.side_by_side import side_by_side

pytestmark = [pytest.mark.suites, pytest.mark.lax_promotion]
KEY = jax.random.key(0)


def create(name="inverted_pendulum", **options):
    from brax import envs

    return envs.create(name, backend="spring", **options)


def load(name="CartpoleBalance", **overrides):
    from mujoco_playground import registry

    return registry.load(name, config_overrides={"impl": "jax", **overrides})


def push(envs, steps):
    def policy(key, ts):
        return jnp.ones(envs.action_space.shape)

    return jaxenvs.rollout(envs, policy, envs.reset(KEY), KEY, steps)[1]


def assert_same_episode(env, original, steps):
    """Gives the last time step. `original` has no wrappers."""
    (state, ts), theirs = jax.jit(env.reset)(KEY), jax.jit(original.reset)(KEY)
    step, their_step = jax.jit(env.step), jax.jit(original.step)
    space = env.action_space
    space.seed(0)
    for _ in range(steps):
        np.testing.assert_allclose(ts.obs, theirs.obs, atol=1e-4)
        action = space.sample()
        (state, ts), theirs = step(state, action), their_step(theirs, action)
        assert float(ts.reward) == pytest.approx(float(theirs.reward), abs=1e-4)
        assert ts.terminated == bool(theirs.done)
        assert theirs.metrics
        for name, value in theirs.metrics.items():
            assert float(ts.info[name]) == pytest.approx(float(value), abs=1e-4)
    return state, ts


def test_a_brax_episode_equals_the_original():
    original = create("reacher", episode_length=8)
    env = from_brax(original)
    assert env.observation_space == Box(-np.inf, np.inf, (11,), np.float32)
    assert env.action_space == Box(-1, 1, (2,), np.float32)
    _, ts = assert_same_episode(env, original.unwrapped, 8)
    assert ts.truncated
    assert not ts.terminated


def test_a_fall_terminates_starts_are_fresh_and_the_limit_can_be_raised():
    env = from_brax(create(episode_length=1, batch_size=5))
    traj = push(jaxenvs.make_vec(env, 2, max_episode_steps=100), 20)
    assert not traj.truncated.any()
    assert (traj.terminated.sum(0) >= 2).all()
    assert (abs(traj.next_obs[traj.terminated][:, 1]) > 0.2).all()
    starts = traj.obs[traj.first]
    assert len(np.unique(starts, axis=0)) == len(starts) > 4


def test_the_model_can_be_traced():
    env = from_brax(create())

    @jax.jit
    def speed(gain):
        actuator = env.params.actuator.replace(gear=env.params.actuator.gear * gain)
        changed = env.replace(params=env.params.replace(actuator=actuator))
        return changed.step(changed.reset(KEY)[0], jnp.full(1, 0.3))[1].obs[2]

    assert speed(2.0) > 1.5 * speed(1.0) > 0


def test_other_wrappers_are_kept_and_the_original_is_unchanged():
    from brax.envs import Wrapper

    class Paid(Wrapper):
        def step(self, state, action):
            return self.env.step(state, action).replace(reward=jnp.float32(7))

    from brax import envs

    original = Paid(envs.create("fast", episode_length=2))
    inner = original.env
    traj = push(jaxenvs.make_vec(from_brax(original), 1), 4)
    assert traj.reward.ravel().tolist() == [7] * 4
    assert traj.truncated.ravel().tolist() == [False, True] * 2
    assert original.env is inner


def test_what_cannot_be_kept_is_refused():
    with pytest.raises(jaxenvs.UsageError, match=r"make_vec\(\.\.\., action_repeat=2\)"):
        from_brax(create(action_repeat=2))
    with pytest.raises(jaxenvs.UsageError, match=r"brax\.envs\.create"):
        from_brax("ant")


def test_a_playground_episode_equals_the_original():
    from mujoco_playground import wrapper

    original = load(episode_length=5)
    assert from_brax(original).max_episode_steps == 5
    env = from_brax(wrapper.wrap_for_brax_training(original, episode_length=6))
    state, ts = assert_same_episode(env, original, 6)
    assert ts.truncated
    assert "rng" not in ts.info
    assert jaxenvs.rekey(state, KEY).inner.info["rng"] != state.inner.info["rng"]


def test_playgrounds_action_repeat_is_that_of_its_trainer():
    from brax.envs.wrappers.training import EpisodeWrapper

    original = load(action_repeat=3, episode_length=7)
    env = from_brax(original)
    assert env.max_episode_steps == 3
    trainer = EpisodeWrapper(original, 7, 3)
    state, theirs = jax.jit(env.reset)(KEY)[0], jax.jit(trainer.reset)(KEY)
    step, their_step = jax.jit(env.step), jax.jit(trainer.step)
    for force in (1.0, -0.5, 0.2):
        action = jnp.full(1, force)
        (state, ts), theirs = step(state, action), their_step(theirs, action)
        np.testing.assert_allclose(ts.obs, theirs.obs, atol=1e-4)
        assert float(ts.reward) == pytest.approx(float(theirs.reward), abs=1e-4)
        assert (ts.terminated, ts.truncated) == (False, bool(theirs.done))
    assert ts.truncated
    assert from_brax(EpisodeWrapper(original, 7, 1)).max_episode_steps == 7


def test_a_repeated_action_stops_at_an_ending():
    from mujoco_playground import wrapper

    class EndsAtFour(wrapper.Wrapper):
        def step(self, state, action):
            time = state.data.time + 1
            data, done = state.data.replace(time=time), jnp.float32(time == 4)
            return state.replace(data=data, reward=time, done=done)

    traj = push(jaxenvs.make_vec(from_brax(EndsAtFour(load(action_repeat=3))), 2), 4)
    assert traj.reward[:, 0].tolist() == [1 + 2 + 3, 4] * 2
    assert traj.terminated[:, 0].tolist() == [False, True] * 2


def test_the_shortest_of_two_limits_counts():
    from brax.envs.wrappers.training import EpisodeWrapper

    assert from_brax(EpisodeWrapper(create(episode_length=3), 9, 1)).max_episode_steps == 3


def test_a_users_autoreset_and_a_lost_override_are_warned_of():
    from brax.envs import Wrapper
    from brax.envs.wrappers.training import EpisodeWrapper

    class FreshAutoReset(Wrapper):
        pass

    class Shaped(EpisodeWrapper):
        def step(self, state, action):
            return super().step(state, action).replace(reward=jnp.float32(7))

    bare = create().unwrapped
    with pytest.warns(jaxenvs.EnvWarning, match="FreshAutoReset is kept"):
        from_brax(FreshAutoReset(bare))
    with pytest.warns(jaxenvs.EnvWarning, match=r"Shaped\.step is never called"):
        from_brax(Shaped(bare, 5, 1))


def test_a_playground_batch_resets_to_fresh_starts():
    traj = push(jaxenvs.make_vec(from_brax(load(episode_length=2)), 2), 4)
    assert traj.truncated[:, 0].tolist() == [False, True] * 2
    assert len(np.unique(traj.obs[traj.first], axis=0)) == 4
    assert traj.info.mask["reward/upright"].all()


def beside(original, envs, steps, limit):
    def step(theirs, ours, action):
        state, count = original.step(theirs[0], action), theirs[1] + 1
        flags = {"terminated": state.done != 0, "done": (state.done != 0) | (count == limit)}
        return (state, count), {"next_obs": state.obs, "reward": state.reward, **flags}

    return side_by_side(envs, lambda ours: (ours, jnp.int32(0)), step, steps, 1e-3)


def test_a_brax_batch_by_id_equals_the_original_through_several_episodes():
    keywords = {"backend": "spring", "episode_length": 20}
    envs = jaxenvs.make_vec("brax/inverted_pendulum", 8, env_kwargs=keywords)
    ts = beside(create().unwrapped, envs, 60, 20)
    assert ts.terminated.any()
    assert ts.truncated.any()


def test_a_playground_batch_by_id_equals_the_original_through_several_episodes():
    envs = jaxenvs.make_vec("playground/CartpoleBalance", 2, episode_length=4)
    assert not beside(load(), envs, 9, 4).terminated.any()


def test_bad_keywords_and_downloads_are_refused():
    with pytest.raises(jaxenvs.UsageError, match=r"'episode_len'\. Did you mean 'episode_length'"):
        jaxenvs.make("brax/fast", episode_len=3)  # That env swallows any keyword.
    with pytest.raises(jaxenvs.UsageError, match=r"'ctrl_d'\. Did you mean 'ctrl_dt'"):
        jaxenvs.make("playground/CartpoleBalance", ctrl_d=0.02)
    with pytest.raises(jaxenvs.UsageError, match=r"downloads.*registry\.load\('Go1Getup'\)"):
        jaxenvs.make("playground/Go1Getup")


def test_both_suites_render():
    # MuJoCo chooses its OpenGL backend when it is imported.
    program = (
        "from tests.adapters.suites.side_by_side import assert_draws\n"
        "print(assert_draws('brax/inverted_pendulum', env_kwargs={'backend': 'spring'}).shape)\n"
        "print(assert_draws('playground/PendulumSwingup').shape)"
    )
    environment = {"MUJOCO_GL": "egl", **os.environ}
    shown = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert shown.count("(240, 320, 3)") == 2
