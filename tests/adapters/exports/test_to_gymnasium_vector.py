"""`to_gymnasium_vector`, against Gymnasium's `SyncVectorEnv` and under its wrappers."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from numpy.testing import assert_array_equal, assert_equal

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.adapters import to_gymnasium_vector
from tests.adapters.exports.native_fakes import Drifter
from tests.fakes import Counter
from tests.host_fakes import GymCounter

PUSH = np.zeros(2, np.int64)
NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode


@pytest.fixture(scope="module", params=["native", "no autoreset", "host"])
def counters(request):
    """One env that counts to 2, and one that is cut short at 3."""
    is_host = request.param == "host"
    with jaxenvs.make_vec(
        [GymCounter if is_host else Counter()] * 2,
        env_kwargs=[{"limit": 2}, {"limit": 9}],
        max_episode_steps=3,
        autoreset=request.param != "no autoreset",
        workers=0 if is_host else None,
    ) as envs:
        yield envs


def history(env, mode):
    """Every result of a run with endings, resets of some envs, and a reset of all."""
    results = [env.reset(seed=0)]
    for call in range(16):
        *values, info = env.step(np.array([call % 2, 1]))
        results.append((*values, info))
        done = values[2] | values[3]
        if call == 9:
            results.append(env.reset())
        elif call in (1, 2) or (mode == DISABLED and done.any()):
            for index in np.flatnonzero(done) if mode == DISABLED else [0]:
                results.append(env.reset(options={"reset_mask": np.arange(2) == index}))
    return results


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_result_equals_gymnasiums_own(counters, mode):
    def make(limit):
        return gymnasium.wrappers.TimeLimit(GymCounter(limit), 3)

    theirs = SyncVectorEnv([functools.partial(make, n) for n in (2, 9)], autoreset_mode=mode)
    ours = to_gymnasium_vector(counters, mode.value)
    assert ours.metadata["autoreset_mode"] is mode
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert_equal(history(ours, mode), history(theirs, mode))


@pytest.fixture(scope="module")
def threes():
    return jaxenvs.make_vec(Counter(3), 2)


@pytest.mark.parametrize(
    ("mode", "calls"),
    [(NEXT_STEP, [3, 7, 11]), (SAME_STEP, [3, 6, 9, 12]), (DISABLED, [3, 6, 9, 12])],
)
def test_filler_steps_are_not_counted(threes, mode, calls):
    env = vector.RecordEpisodeStatistics(to_gymnasium_vector(threes, mode))
    env.reset(seed=0)
    ends = {}
    for call in range(1, 13):
        _, _, done, _, info = env.step(PUSH)
        if "episode" in info:
            ends[call] = info["episode"]["l"].tolist(), info["episode"]["r"].tolist()
            if mode == DISABLED:
                env.reset(options={"reset_mask": done})
    assert ends == dict.fromkeys(calls, ([3, 3], [3, 3]))


def test_a_manual_reset_cancels_the_pending_one(counters):
    env = to_gymnasium_vector(counters)
    env.reset()
    assert [env.step(PUSH)[2][0] for _ in range(2)] == [False, True]
    env.reset()
    obs, reward, *_ = env.step(PUSH)
    assert (obs[0], reward[0]) == (1, 1)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_reward_and_info_wrappers_work_in_every_mode(threes, mode):
    def run(env):
        env = vector.DictInfoToList(vector.ClipReward(vector.NormalizeReward(env), max_reward=9))
        steps = 3 if mode == DISABLED else 5
        return [env.reset(seed=0), *(env.step(PUSH) for _ in range(steps))]

    theirs = SyncVectorEnv([GymCounter] * 2, autoreset_mode=mode)
    assert_equal(run(to_gymnasium_vector(threes, mode)), run(theirs))


def test_a_seeded_reset_keeps_a_normalisers_statistics(threes):
    env = to_gymnasium_vector(wrappers.NormalizeReward(threes))
    env.reset(seed=0)
    env.step(PUSH)
    env.reset(seed=0)
    assert wrappers.statistics(env.batch_state).reward.count == 2


def test_gymnasiums_wrappers_stack_on_it(threes):
    def run(env):
        env = vector.NormalizeReward(vector.NormalizeObservation(vector.FlattenObservation(env)))
        env = vector.DictInfoToList(env)
        return [env.reset(seed=0), *(env.step(PUSH) for _ in range(5))]

    assert_equal(run(to_gymnasium_vector(threes)), run(SyncVectorEnv([GymCounter] * 2)))


@pytest.mark.parametrize("autoreset", [True, False])
def test_every_mode_plays_the_batchs_own_episodes(autoreset):
    envs = jaxenvs.make_vec(Drifter(ends=True), 2, autoreset=autoreset)
    state, ts = envs.reset(jax.random.key(5))
    starts, still = [ts.obs], np.zeros((2, 2))
    for _ in range(2):
        state, ts = envs.reset_where(state, np.ones(2, bool))
        starts.append(ts.obs)
    for mode in AutoresetMode:
        env = to_gymnasium_vector(envs, mode)
        seen = [env.reset(seed=5)[0]]
        for _ in range(2):
            obs = env.step(still)[0]
            if mode == NEXT_STEP:
                obs = env.step(still + np.nan)[0]  # This action is ignored.
            elif mode == DISABLED:
                obs = env.reset(options={"reset_mask": np.ones(2, bool)})[0]
            seen.append(obs)
        assert_array_equal(seen, starts)


class Chatty(Counter):
    def step(self, state, action):
        state, ts = super().step(state, action)
        inner = {"deep": {"x": jaxenvs.when(action == 1, state)}, "name": "tick"}
        return state, ts.replace(info={"outer": inner, "path": jnp.ones(self.width)})

    width: int = jaxenvs.static(1)


def test_each_key_has_a_mask_at_each_depth():
    env = to_gymnasium_vector(jaxenvs.make_vec([Chatty(), Chatty(width=2), Counter()]))
    env.reset()
    info = env.step([0, 1, 0])[4]
    assert info.keys() == {"outer", "_outer", "path", "_path", "action", "_action"}
    assert [list(path) for path in info["path"][:2]] == [[1], [1, 1]]
    deep = {"x": [0, 1, 0], "_x": [False, True, False]}
    present = [True, True, False]
    expected = {"deep": deep, "_deep": present, "name": ["tick", "tick", None], "_name": present}
    assert jax.tree.map(lambda column: column.tolist(), info["outer"]) == expected
    assert info["_outer"].tolist() == info["_path"].tolist() == present


def test_each_step_is_one_call_that_compiles_once():
    traces = []

    class Spy(wrappers.Wrapper):
        def step(self, state, actions, active=None):
            traces.append(isinstance(actions, jax.core.Tracer))
            return super().step(state, actions, active)

    env = to_gymnasium_vector(Spy(jaxenvs.make_vec(Counter(2), 2, autoreset=False)))
    env.reset()
    for actions in ([0, 1], PUSH, np.uint8([1, 1]), jnp.zeros(2, int)):
        env.step(actions)
    assert traces == [True]


def test_a_bad_action_raises_and_moves_no_env(counters):
    env = to_gymnasium_vector(counters, DISABLED)
    env.reset()
    with pytest.raises(jaxenvs.UsageError, match="action 7 for env 1"):
        env.step([0, 7])
    assert env.step(PUSH)[0].tolist() == [1, 1]
    env.step(PUSH)
    with pytest.raises(gymnasium.error.ResetNeeded, match="env 0 has ended"):
        env.step(PUSH)


def test_a_fault_raises(threes):
    env = to_gymnasium_vector(wrappers.TransformReward(threes, lambda reward: reward / 0))
    env.reset()
    with pytest.raises(jaxenvs.FaultError, match="non-finite reward"):
        env.step(PUSH)


class Fragile(GymCounter):
    def step(self, action):
        if self.n == 1 and action == 1:
            raise RuntimeError("dropped")
        return super().step(action)


def test_a_restarted_env_reads_as_truncated():
    options = {"probe_steps": 0, "info_spec": {"start": 1, "action": 0, "score": 0.0}}
    env = to_gymnasium_vector(
        jaxenvs.make_vec(Fragile, 2, workers=0, on_error="restart", **options)
    )
    env.reset()
    env.step(PUSH)
    with pytest.warns(jaxenvs.EnvWarning):
        obs, reward, _, truncated, _ = env.step([1, 0])
    assert (obs.tolist(), reward.tolist(), truncated.tolist()) == ([1, 2], [0, 1], [True, False])
    assert env.step(PUSH)[0].tolist() == [0, 3]
    env.close()


def test_mistakes_are_refused(threes):
    env, mask = to_gymnasium_vector(threes), np.array([True, False])
    mixed = jaxenvs.make_vec(["CartPole-v1", "MountainCar-v0"])
    for call, message in [
        (lambda: to_gymnasium_vector(Counter()), "takes a batch"),
        (lambda: to_gymnasium_vector(mixed), "one action space"),
        (lambda: to_gymnasium_vector(threes, "same_step"), "Did you mean 'SameStep'"),
        (lambda: env.step(PUSH), "Call reset first"),
        (lambda: env.reset(options={"reset_mask": mask}), "Call reset first"),
        (lambda: env.reset(seed=[1, 2, 3]), "3 items, for 2 envs"),
        (lambda: env.reset(seed=[1, 0.5]), "one int"),
        (lambda: env.reset(options={"low": 0}), "would be ignored"),
        (lambda: env.set_attr("limit", [1, 2, 3]), "3 values for 2 envs"),
        (lambda: env.set_attr("limit", 1), "frozen"),
        (lambda: env.call("step", 0), "bypass the batch"),
        (lambda: env.reset(options={"reset_mask": np.array([0, 1])}), r"bool\[2\]"),
    ]:
        with pytest.raises(jaxenvs.UsageError, match=message):
            call()
