"""`rollout(groups=)`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters.host.pool import Pool
from tests.host_fakes import GymCounter, Walk

KEY = functools.partial(jax.random.key, 0)


@pytest.fixture(scope="module")
def envs():
    with jaxenvs.make_vec(Walk, 5, workers=2, probe_steps=0) as envs:
        yield jaxenvs.wrappers.FrameStack(envs, 2)


@pytest.mark.parametrize(
    ("groups", "steps"), [(2, 9), pytest.param(3, 1, marks=pytest.mark.slow), (2, 0)]
)
def test_with_a_policy_that_draws_nothing_the_result_is_that_of_one_group(envs, groups, steps):
    weights = jnp.ones((2, 2))

    def policy(key, ts, carry):
        carry = jnp.where(ts.first, 0.0, carry) + (ts.obs * weights[None]).sum((1, 2))
        return (carry > 0).astype(int), carry, {"carry": carry}

    def run(groups):
        start = (*envs.reset(KEY()), jnp.zeros(5))
        roll = functools.partial(jaxenvs.rollout, envs, policy, has_aux=True, groups=groups)
        (state, ts, carry), traj = roll(start, KEY(), steps)
        return jax.device_get((ts, carry, traj, envs.step(state, np.ones(5, int))[1]))

    chex.assert_trees_all_close(run(groups), run(1), rtol=1e-6)


def test_random_actions_repeat_and_keep_sees_whole_steps(envs):
    @jax.jit
    def roll(start):
        keep = lambda step: (step.action, step.reward.mean())  # noqa: E731
        policy = jaxenvs.random_policy(envs)
        return jaxenvs.rollout(envs, policy, start, KEY(), 40, keep=keep, groups=2)

    def run():
        return jax.device_get(roll(envs.reset(KEY()))[1])

    actions, means = run()
    chex.assert_trees_all_equal((actions, means), run())
    assert (actions.shape, means.shape) == ((40, 5), (40,))
    assert len(np.unique(actions, axis=1).T) == 5


def test_one_group_is_in_flight_while_the_policy_acts_for_the_other(monkeypatch):
    calls = []
    for name, at in (("send", 1), ("recv", 0)):
        method = getattr(Pool, name)

        def spy(self, *arguments, name=name, at=at, method=method):
            calls.append((name, *np.flatnonzero(arguments[at]).tolist()))
            method(self, *arguments)

        monkeypatch.setattr(Pool, name, spy)
    with jaxenvs.make_vec(GymCounter, 4, workers=0) as envs:
        policy = lambda key, ts: jax.random.bernoulli(key, shape=(2,)).astype(int)  # noqa: E731
        jaxenvs.rollout(envs, policy, envs.reset(KEY()), KEY(), 2, groups=2)
    send, recv = [("send", 0, 2), ("send", 1, 3)], [("recv", 0, 2), ("recv", 1, 3)]
    assert calls == [*send, recv[0], send[0], recv[1], send[1], *recv]


def test_a_bad_action_is_a_fault_of_its_own_env():
    with jaxenvs.make_vec([GymCounter, GymCounter], 2, workers=0) as envs:
        policy = lambda key, ts: np.array([0, 0, 0, 7])  # noqa: E731
        with pytest.raises(jaxenvs.FaultError) as caught:
            jaxenvs.rollout(envs, policy, envs.reset(KEY()), KEY(), 2, groups=2)
    assert caught.value.faults.tolist() == [0, 0, 0, jaxenvs.Fault.INVALID_ACTION]


def test_what_cannot_be_split_is_refused_and_the_start_stays_live(envs):
    start, policy = envs.reset(KEY()), jaxenvs.random_policy(envs)
    run = functools.partial(jaxenvs.rollout, key=KEY(), steps=2, groups=2)
    for groups in (0, 6, 1.5):
        with pytest.raises(jaxenvs.UsageError, match="groups must be"):
            run(envs, policy, start, groups=groups)
    with pytest.raises(jaxenvs.UsageError, match=r"The carry is.*first axis of 5"):
        run(envs, policy, (*start, jnp.zeros(())))
    with pytest.raises(jaxenvs.UsageError, match=r"The policy's aux is.*first axis of 3"):
        run(envs, lambda key, ts: (policy(key, ts), ts.reward.sum()), start, has_aux=True)

    class OwnStep(jaxenvs.wrappers.Wrapper):
        def step(self, state, actions, **options):
            return super().step(state, actions, **options)

    for other in (OwnStep(envs), jaxenvs.make_vec("CartPole-v1", 2)):
        with pytest.raises(jaxenvs.UsageError, match="groups= needs send and recv"):
            run(other, policy, start)
    assert envs.step(start[0], np.ones(5, int))[1].valid.all()
