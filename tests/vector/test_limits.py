"""What cannot fit in memory is refused at once, with its size."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.core import memory
from tests.fakes import Counter

KEY = jax.random.key(0)


class Wide(Counter):
    observation_space = Box(0, 1, (1000,))

    def reset(self, key):
        return np.zeros(1000, np.float32), jaxenvs.TimeStep(np.zeros(1000, np.float32))

    def step(self, state, action):
        return state, jaxenvs.TimeStep(state)


def roll(envs, steps):
    return jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, steps)


@pytest.fixture
def envs(monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 8 * 10**9)
    return jaxenvs.make_vec("CartPole-v1", 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda envs: roll(envs, 10**9), r"1,000,000,000 steps needs 4\d\d\.\d GB.* 8.0 GB in all"),
        (lambda envs: jax.jit(lambda: roll(envs, 2 * 10**9))(), "needs 16.0 GB"),
        (lambda envs: jaxenvs.evaluate(envs, jaxenvs.random_policy(envs), KEY, 10**9), "64.0 GB"),
        (lambda envs: wrappers.FrameStack(envs, 10**9), "n=1_000_000_000 needs 384.0 GB"),
        (lambda envs: jaxenvs.make_vec(envs.spec, 2 * 10**9), "num_envs=2_000_000_000 needs"),
        (lambda envs: jaxenvs.make_vec(Wide(), 10**6), "1,000,000 envs needs 24.0 GB"),
    ],
)
def test_too_much_is_refused(envs, call, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        call(envs)


def test_under_jit_a_trajectory_that_is_dropped_needs_no_room(envs):
    assert jax.eval_shape(lambda: roll(envs, 10**8)[0])[1].obs.shape == (8, 4)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "v2").write_text("max\n")
    (tmp_path / "v1").write_text("1000000\n")
    monkeypatch.setattr(
        memory, "_CGROUP_LIMITS", [tmp_path / name for name in ("v2", "v1", "none")]
    )
    assert memory.device_bytes() == 10**6
