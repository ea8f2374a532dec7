"""Atari in workers, and with its frame stacks on the device."""

import chex
import jax
import numpy as np
import psutil
import pytest

import jaxenvs
from jaxenvs.adapters.atari import backend
from jaxenvs.adapters.host import cores
from tests.adapters.atari.test_from_ale import KEY, play, random_actions

OPTIONS = {"episodic_life": True, "reward_clipping": True, "max_episode_steps": 45}


def test_workers_give_what_this_process_gives(monkeypatch):
    def run(workers):
        monkeypatch.setattr(backend, "_count_workers", lambda *_: workers)
        before = set(psutil.Process().children())
        with jaxenvs.make_vec("ALE/Breakout-v5", 3, **OPTIONS) as envs:
            started = set(psutil.Process().children()) - before
            assert len(started) == workers
            assert not any("jaxlib" in one.path for w in started for one in w.memory_maps())
            actions = random_actions(envs, 100)
            active = np.random.default_rng(1).random(actions.shape) < 0.8
            state, steps = play(envs, envs.reset(KEY)[0], actions, active)
            state, reset = envs.reset_where(state, np.array([False, True, False]))
            policy = lambda key, ts: np.array([1, 2, 3])  # noqa: E731
            groups = 2 if workers else 1
            (state, _), traj = jaxenvs.rollout(envs, policy, (state, reset), KEY, 50, groups=groups)
            with pytest.raises(AttributeError, match="no Python objects"):
                envs.get_attr("lives")
            kept, state = envs.take(state, [2, 0])
        with kept:
            state, ts = kept.step(state, np.array([1, 1]))
            return jax.device_get((steps, reset, traj, ts, kept.render(state, 0)))

    expected = run(0)
    assert (expected[0].terminated & ~expected[0].episode_done).any()
    assert expected[2].episode_done.any()
    chex.assert_trees_all_equal(run(2), expected)


def test_a_killed_worker_is_an_error_and_reset_recovers(monkeypatch):
    monkeypatch.setattr(backend, "_count_workers", lambda *_: 1)
    before = set(psutil.Process().children())
    with jaxenvs.make_vec("ALE/Pong-v5") as envs:
        state, first = jax.block_until_ready(envs.reset(KEY))
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
        with pytest.raises(jax.errors.JaxRuntimeError, match="env 0 of ALE/Pong-v5 died"):
            jax.block_until_ready(envs.step(state, [0]))
        chex.assert_trees_all_equal(envs.reset(KEY)[1], first)


@pytest.mark.parametrize(
    ("num_envs", "usable", "threads", "running", "expected"),
    [
        (7, 64, 0, 0, 0),
        (16, 2, 0, 0, 0),
        (256, 1, 0, 0, 0),
        (64, 2, 0, 0, 2),
        (16, 16, 0, 0, 4),
        (256, 16, 0, 0, 16),
        (256, 16, 3, 0, 3),
        (256, 16, 0, 40, 1),
    ],
)
def test_how_many_workers(monkeypatch, num_envs, usable, threads, running, expected):
    monkeypatch.setattr(cores, "usable_cores", lambda: usable)
    monkeypatch.setattr(backend.live_workers, "running", set(range(running)))
    assert backend._count_workers(num_envs, threads) == expected
