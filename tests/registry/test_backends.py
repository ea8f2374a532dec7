"""`register_backend`. The contract suite runs such a backend, as the subject "registered"."""

from unittest import mock

import jax
import pytest
from gymnasium.spaces import Box, Discrete

import jaxenvs
from jaxenvs.adapters import CallbackBackend, HostResults
from jaxenvs.registry import backends
from tests.own_backend import SPACE, Counters, make_backend


@pytest.fixture(autouse=True)
def _own_table():
    with mock.patch.dict(backends.BACKENDS):
        yield


def test_it_is_chosen_by_name_or_by_prefix_and_saved_in_the_spec():
    jaxenvs.register_backend("own", make_backend, prefix="own/")
    named = jaxenvs.make_vec("CartPole-v1", 2, backend="own", limit=3)
    again = jaxenvs.make_vec(jaxenvs.Spec.from_json(named.spec.to_json()))
    mixed = jaxenvs.make_vec(["own/A", "own/B"], limit=3)
    assert (named.backend, again.backend, mixed.backend) == ("own",) * 3
    assert mixed.task_names == ("own/A", "own/B")
    with pytest.raises(jaxenvs.UsageError, match="Counters does not define render"):
        named.render(named.reset(jax.random.key(0))[0])


@pytest.mark.parametrize(
    "arguments", [("jax", make_backend), ("", make_backend), (make_backend, "own"), ("own", None)]
)
def test_a_bad_registration_is_refused(arguments):
    with pytest.raises(jaxenvs.UsageError, match="register_backend takes a name"):
        jaxenvs.register_backend(*arguments)


def other_space(source, num_envs, env_kwargs):
    task = jaxenvs.Task(source, Box(0, 1, (2,)), Discrete(2))
    return CallbackBackend(task, Counters(HostResults(num_envs, SPACE), 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda *_: Counters(HostResults(2, SPACE), 3), "returned a Counters"),
        (lambda source, *_: make_backend(source, 3, {"limit": 3}), "made 3 envs, not 2"),
        (other_space, "need its observation_space"),
        (lambda *_: HostResults(2, SPACE, optional=["scor"]), "Did you mean 'score'"),
    ],
)
def test_a_backend_that_is_not_what_was_asked_for_is_refused(make, message):
    jaxenvs.register_backend("own", make)
    with pytest.raises(jaxenvs.UsageError, match=message):
        jaxenvs.make_vec("Thing", 2, backend="own")


def test_results_cannot_be_rebound():
    results = HostResults(2, SPACE)
    results.reward += 1
    assert results.reward.tolist() == [1, 1]
    for name in ("reward", "score"):
        with pytest.raises(jaxenvs.UsageError, match=rf"results\.{name}\[\.\.\.\] = "):
            setattr(results, name, results.reward.copy())


def test_envs_that_ignore_the_time_limit_are_an_error():
    class Endless(Counters):
        def send(self, actions, active, at_limit, autoreset):
            super().send(actions, active, at_limit & False, autoreset)

    def make(source, num_envs, env_kwargs):
        task = jaxenvs.Task(source, SPACE, Discrete(2), max_episode_steps=1)
        return CallbackBackend(task, Endless(HostResults(num_envs, SPACE, info), 9))

    info = make_backend("Thing", 1, {"limit": 9}).info_template
    jaxenvs.register_backend("own", make)
    with jaxenvs.make_vec("Thing", 1, backend="own") as envs:
        state, _ = envs.reset(jax.random.key(0))
        with pytest.raises(Exception, match=r"Endless\.send let an env run past its time limit"):
            jax.block_until_ready(envs.step(state, [0]))
