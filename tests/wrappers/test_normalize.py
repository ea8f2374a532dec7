"""The normalisers and their statistics."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import jaxenvs
from jaxenvs import wrappers
from tests.fakes import Counter, Wanderer
from tests.host_fakes import GymCounter
from tests.wrappers.fakes import (
    BOTH,
    FIRST,
    KEY,
    NEXT_OBS,
    PUSH,
    RETURNS,
    VALID,
    Mirror,
    Row,
    play,
)


def assert_moments(moments, values):
    values = np.asarray(values, np.float64)
    assert moments.count == len(values)
    assert_allclose(moments.mean, values.mean(axis=0), rtol=1e-5, atol=1e-7)
    assert_allclose(moments.var, values.var(axis=0), rtol=1e-5)


def test_each_real_observation_counts_once(counters):
    state, ts = play(wrappers.NormalizeObservation(counters))
    values = np.array([0, 0, 0, 0, *NEXT_OBS[VALID]])  # Two starts, an autoreset, a partial reset.
    assert_moments(wrappers.statistics(state).observation, values)
    assert_allclose(ts.obs[-1], (1 - values.mean()) / values.std(), rtol=1e-4)
    so_far = np.array([0, 0, 1, 1, 2, 3, 2, 0])
    assert_allclose(ts.next_obs[3], (NEXT_OBS[3] - so_far.mean()) / so_far.std(), rtol=1e-5)
    # A row that a call left alone keeps its observation, though the statistics moved.
    assert ts.obs[2, 1] == ts.next_obs[2, 1] == ts.obs[1, 1]
    assert ts.obs[4, 0] == ts.next_obs[4, 0] == ts.obs[3, 0]


def test_rewards_are_scaled_by_the_spread_of_discounted_returns(counters):
    state, ts = play(wrappers.NormalizeReward(counters, gamma=0.5))
    returns = np.array([1, 1, 1.5, 1.75, 1.5, 1, 1])
    assert_moments(wrappers.statistics(state).reward, returns)
    assert_allclose(ts.reward[-1], 1 / returns.std(), rtol=1e-5)
    assert ts.reward[1].tolist() == [1, 1]  # There is no spread yet.
    assert not ts.reward[~VALID].any()
    assert_array_equal(ts.episode_return, RETURNS)


def test_paused_steps_are_not_counted(counters):
    envs = wrappers.NormalizeReward(counters)
    state, _ = envs.reset(KEY)
    for call in range(12):
        state, _ = envs.step(state, PUSH, FIRST if call < 6 else BOTH)
    assert wrappers.statistics(state).reward.count == 18


def test_without_autoreset_a_last_observation_counts_once():
    envs = wrappers.NormalizeObservation(jaxenvs.make_vec(Counter(2), 2, autoreset=False))
    assert_moments(wrappers.statistics(play(envs)[0]).observation, [0, 1, 2, 0, 1, 2, 0, 1])


def test_faulted_rows_are_skipped():
    envs = wrappers.TransformObservation(jaxenvs.make_vec(Mirror(limit=9), 2), jnp.sqrt)
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs), gamma=1.0)
    state, _ = envs.reset(KEY)
    for actions in ([4, -1], [np.nan, 9], [16, 25]):
        state, ts = jax.jit(envs.step)(state, np.float32(actions)[:, None])
    stats = wrappers.statistics(state)
    assert_moments(stats.observation, [[0], [0], [2], [3], [4], [5]])
    assert_moments(stats.reward, [4, 9, 20, 34])
    assert not ts.fault.any()


class Fragile(GymCounter):
    def step(self, action):
        if action == 1:
            raise RuntimeError("dropped")
        return super().step(action)


def test_a_restarted_env_starts_its_stack_and_return_afresh():
    with jaxenvs.make_vec(
        Fragile,
        2,
        workers=0,
        on_error="restart",
        probe_steps=0,
        info_spec={"start": 1, "action": 0, "score": 0.0},
    ) as raw:
        envs = wrappers.NormalizeReward(wrappers.FrameStack(raw, 2), gamma=1.0)
        state, _ = envs.step(envs.reset(KEY)[0], PUSH)
        with pytest.warns(jaxenvs.EnvWarning):
            state, ts = jax.block_until_ready(envs.step(state, np.int32([1, 0])))
        assert ts.obs.tolist() == ts.next_obs.tolist() == [[0, 0], [1, 2]]
        state, ts = envs.step(state, PUSH)
        assert ts.next_obs.tolist() == [[0, 1], [2, 3]]
        assert_moments(wrappers.statistics(state).reward, [1, 1, 2, 1, 3])


def test_a_lost_life_counts_its_frame_once_and_keeps_the_totals():
    with jaxenvs.make_vec("ALE/Breakout-v5", 1, episodic_life=True) as raw:
        envs = wrappers.NormalizeObservation(raw)
        policy = jaxenvs.random_policy(raw)
        _, plain = jaxenvs.rollout(raw, policy, raw.reset(KEY), KEY, 80)
        (state, last), traj = jaxenvs.rollout(envs, policy, envs.reset(KEY), KEY, 80)
    assert (traj.done & ~traj.episode_done).any()
    assert_array_equal(traj.episode_length, plain.episode_length)
    assert not last.first.any()
    new_frames = (plain.obs[1:] != plain.next_obs[:-1]).any(axis=(1, 2, 3, 4)).sum()
    assert wrappers.statistics(state).observation.count == 81 + int(new_frames)


def test_padding_is_neither_counted_nor_shifted():
    envs = wrappers.NormalizeObservation(jaxenvs.make_vec([Row(1), Row(2, base=10.0)], 1))
    state, _ = envs.reset(KEY)
    for _ in range(2):
        state, ts = envs.step(state, PUSH)
    moments = wrappers.statistics(state).observation
    assert moments.count.tolist() == [8, 4]
    assert_allclose(moments.mean, [6.25, 10.75])
    assert ts.obs[0, 1] == ts.next_obs[0, 1] == 0


class Forgetful(gymnasium.Env):
    """Reports "extra" only in its steps, the last of them too."""

    observation_space = Dict(n=Discrete(9), extra=Box(0, 9, ()))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.n = 0
        return {"n": 0}, {}

    def step(self, action):
        self.n += 1
        return {"n": self.n, "extra": np.float32(2 * self.n)}, 0.0, self.n == 2, False, {}


def test_a_key_that_a_host_env_leaves_out_is_not_counted():
    with wrappers.NormalizeObservation(jaxenvs.make_vec(Forgetful, 2, workers=0)) as envs:
        state, _ = envs.reset(KEY)
        for _ in range(2):
            state, ts = envs.step(state, PUSH)
    moments = wrappers.statistics(state).observation
    assert (moments.count["extra"], moments.mean["extra"], moments.mean["n"]) == (4, 3, None)
    assert ts.next_obs["n"].tolist() == [2, 2]
    assert_allclose(ts.next_obs["extra"], 1)
    assert ts.obs["extra"].tolist() == [0, 0]


def test_statistics_have_no_batch_axis_and_load_frozen_into_one_env(tmp_path):
    def wrap(envs, stats=None):
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, stats), stats=stats)

    envs = wrap(jaxenvs.make_vec("Pendulum-v1", 8))
    (state, _), _ = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 20)
    stats = wrappers.statistics(state)
    assert stats.observation.mean.shape == stats.observation.var.shape == (3,)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "stats", stats)
        loaded = checkpointer.restore(tmp_path / "stats")

    raw = jaxenvs.make_vec("Pendulum-v1", 1)
    frozen, torque = wrap(raw, loaded), np.ones((1, 1), np.float32)
    state, ts = frozen.step(frozen.reset(KEY)[0], torque)
    _, plain = raw.step(raw.reset(KEY)[0], torque)
    mean, var = np.asarray(stats.observation.mean), np.asarray(stats.observation.var)
    assert_allclose(ts.obs, (np.asarray(plain.obs) - mean) / np.sqrt(var), rtol=1e-5)
    assert_allclose(ts.reward, plain.reward / np.sqrt(stats.reward.var), rtol=1e-5)
    jax.tree.map(assert_array_equal, wrappers.statistics(state), stats)

    def policy(key, ts):
        return torque

    assert jaxenvs.evaluate(frozen, policy, KEY, episodes=1).returns[0] < -200
    with pytest.raises(jaxenvs.UsageError, match="stats"):
        jaxenvs.evaluate(wrappers.FrameStack(envs, 2), policy, KEY, episodes=1)


def test_learning_shows_through_the_stack(native_counters):
    stats = wrappers.Moments(0.0, 1.0, 5)
    learning = wrappers.NormalizeReward(native_counters)
    assert wrappers.FrameStack(learning, 2).is_learning
    assert wrappers.NormalizeObservation(learning, stats).is_learning
    assert wrappers.NormalizeObservation(native_counters, stats, keep_learning=True).is_learning
    assert not wrappers.Wrapper(wrappers.NormalizeObservation(native_counters, stats)).is_learning


def test_statistics_still_move_after_billions_of_values(native_counters):
    before, steps = 2.0**32, 30_000
    start = wrappers.Moments(mean=1000.0, var=1e6, count=before)
    envs = wrappers.NormalizeObservation(native_counters, start, keep_learning=True)
    state, _ = jax.lax.scan(
        lambda state, _: (envs.step(state, PUSH)[0], None), envs.reset(KEY)[0], length=steps
    )
    values = np.array([0.0, 0.0] + [1, 2, 3, 0] * (2 * steps // 3))
    count = before + len(values)
    mean = (1000 * before + values.sum()) / count
    var = ((1e6 + (1000 - mean) ** 2) * before + ((values - mean) ** 2).sum()) / count
    moments = wrappers.statistics(state).observation
    assert_allclose(float(moments.count) - before, len(values), atol=256)  # Half a float32 step.
    assert_allclose(float(moments.mean) - 1000, mean - 1000, rtol=0.01)
    assert_allclose(float(moments.var), var, rtol=1e-7)


def test_a_large_offset_does_not_swamp_a_small_spread():
    raw = wrappers.TransformObservation(jaxenvs.make_vec(Wanderer(), 64), lambda x: x / 8 + 3e4)
    envs = wrappers.NormalizeObservation(raw, clip=0.5)
    state, ts = envs.reset(KEY)
    assert_moments(wrappers.statistics(state).observation, raw.reset(KEY)[1].obs)
    assert np.abs(ts.obs).max() == 0.5
    assert envs.single_observation_space == Box(-0.5, 0.5, (2,))


def test_gradients_pass_through_and_statistics_count_as_constants():
    raw = jaxenvs.make_vec(Mirror(), 2)
    envs = wrappers.NormalizeObservation(raw)
    state, actions = envs.reset(KEY)[0], np.float32([[2], [6]])
    gradient = jax.grad(lambda actions: envs.step(state, actions)[1].obs.sum())(actions)
    assert_allclose(gradient, 1 / np.std([0, 0, 2, 6]), rtol=1e-5)


def test_mistakes_are_refused(native_counters):
    envs, moments = native_counters, wrappers.Moments(0.0, 1.0, 1.0)
    twice = wrappers.NormalizeReward(wrappers.NormalizeReward(envs))
    for call, message in [
        (lambda: wrappers.statistics(envs.reset(KEY)[0]), "holds no statistics"),
        (lambda: wrappers.statistics(twice.reset(KEY)[0]), "two normalisers"),
        (
            lambda: wrappers.NormalizeObservation(envs, wrappers.Statistics(reward=moments)),
            "no obs",
        ),
        (lambda: wrappers.NormalizeObservation(envs, moments.replace(mean=np.ones(2))), "shape"),
        (lambda: wrappers.NormalizeObservation(envs, moments.replace(var=-1.0)), "negative"),
        (lambda: wrappers.NormalizeObservation(envs, moments.replace(mean=np.nan)), "finite"),
        (lambda: wrappers.NormalizeObservation(jaxenvs.make_vec("FrozenLake-v1")), "needs a Box"),
        (lambda: wrappers.NormalizeReward(envs, gamma=1.5), "gamma must be"),
        (lambda: wrappers.NormalizeReward(envs, epsilon=-1), "epsilon must be"),
    ]:
        with pytest.raises(jaxenvs.UsageError, match=message):
            call()


def test_a_nan_in_a_frame_stack_is_flagged_while_it_shows_and_is_never_counted():
    class Glitch(Counter):
        def step(self, state, action):
            state, ts = super().step(state, action)
            return state, ts.replace(obs=jnp.where(state == 1, jnp.nan, state))

    envs = wrappers.NormalizeObservation(wrappers.FrameStack(jaxenvs.make_vec(Glitch(9), 1), 2))
    step = lambda state, _: envs.step(state, np.int32([0]))  # noqa: E731
    state, ts = jax.lax.scan(step, envs.reset(KEY)[0], length=3)
    assert ts.fault[:, 0].tolist() == [2, 2, 0]
    assert np.isfinite(wrappers.statistics(state).observation.mean).all()
