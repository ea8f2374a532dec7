"""Mixed batches of native and Gymnasium tasks. Atari mixes are tested beside that adapter."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxenvs
from jaxenvs import make_vec
from tests.fakes import Counter

KEY = jax.random.key(0)
TASKS = ["CartPole-v1", "MountainCar-v0"]


def run(envs, steps=30):
    policy = lambda key, ts: np.ones(envs.num_envs, np.int32)  # noqa: E731
    return jax.device_get(jaxenvs.rollout(envs, policy, envs.reset(KEY), KEY, steps)[1])


@pytest.mark.parametrize(
    "options", [{}, {"backend": "gymnasium", "workers": 0}], ids=["jax", "host"]
)
def test_each_env_runs_as_it_would_in_a_batch_of_its_own_task(options):
    with make_vec(TASKS, [1, 2], **options) as envs:
        assert envs.task_ids.tolist() == [0, 1, 1]
        assert envs.action_space == spaces.MultiDiscrete([2, 3, 3])
        assert envs.single_action_space is None
        assert envs.action_mask.tolist() == [[True, True, False], [True] * 3, [True] * 3]
        mixed = run(envs)
        assert all(envs.observation_space.contains(obs) for obs in mixed.obs)
    assert mixed.obs_mask[0].sum(-1).tolist() == [4, 2, 2]
    assert not mixed.obs[:, 1:, 2:].any()
    for task, rows, width in ((TASKS[0], [0], 4), (TASKS[1], [1, 2], 2)):
        with make_vec(task, 3, **options) as envs:
            alone = run(envs)
        np.testing.assert_allclose(mixed.obs[:, rows, :width], alone.obs[:, rows], atol=1e-4)
        np.testing.assert_array_equal(mixed.done[:, rows], alone.done[:, rows])


def test_each_env_keeps_its_own_actions_and_time_limit():
    limited = [
        jaxenvs.make(task, max_episode_steps=limit)
        for task, limit in zip(TASKS, (2, 3), strict=True)
    ]
    envs = make_vec(limited, 1)
    assert run(envs, 6).truncated.sum(0).tolist() == [3, 2]
    state, _ = envs.reset(KEY)
    assert jax.jit(envs.step)(state, np.int32([2, 2]))[1].fault.tolist() == [1, 0]
    with pytest.raises(jaxenvs.Error, match=r"env 0 of CartPole.*Discrete\(2\)"):
        envs.step(state, np.int32([2, 2]))


def test_no_env_pays_for_another_tasks_step():
    envs = make_vec(["CartPole-v1", "Acrobot-v1"], [3, 5])
    text = str(jax.make_jaxpr(envs.step)(envs.reset(KEY)[0], np.zeros(8, np.int32)))
    divisions = [line for line in text.splitlines() if "= div " in line]
    assert divisions
    assert not any("f32[8]" in line for line in divisions)


def test_infos_are_united_and_options_reach_their_entries():
    class Tagged(Counter):
        def step(self, state, action):
            state, ts = super().step(state, action)
            return state, ts.replace(info={"tag": "b", "action": 0.5})

    envs = make_vec([Counter(), Tagged()], 1, limit=9, env_kwargs=[{"limit": 1}, {}])
    assert run(envs, 1).info.to_list() == [[{"action": 1, "score": 1}, {"action": 0.5, "tag": "b"}]]
    envs = make_vec([Counter(), Tagged()], [1, 2], per_env={"limit": np.array([1, 2, 3])})
    assert run(envs, 6).done.sum(0).tolist() == [6, 3, 2]


def test_continuous_actions_keep_their_own_bounds():
    envs = make_vec(["Pendulum-v1", "MountainCarContinuous-v0"], 1)
    assert envs.action_space.high.tolist() == [[2], [1]]
    assert envs.action_mask is None


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["CartPole-v1", "Pendulum-v1"], "CartPole-v1 and Pendulum-v1.*action_space"),
        (["CartPole-v1", Counter()], "CartPole-v1 and Counter.*observation_space"),
        ([], "empty list"),
    ],
)
def test_entries_that_cannot_be_joined_are_refused_by_name(entries, message):
    with pytest.raises(jaxenvs.Error, match=message):
        make_vec(entries, 1)
