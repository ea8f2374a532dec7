"""What a kernel cannot serve is refused as it is traced, with the operation and the user's line."""

import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from jax.tree_util import Partial

import jaxenvs
from jaxenvs import evaluate, make_vec, random_policy, rollout, wrappers
from tests.fakes import Counter, Wanderer
from tests.host_fakes import GymCounter

KEY = jax.random.key(0)
THIS_FILE = re.escape(__file__)


def trace(envs, policy=None, **options):
    policy = policy or random_policy(envs)
    return jax.eval_shape(
        lambda: rollout(envs, policy, envs.reset(KEY), KEY, 3, fused=True, **options)
    )


POLICIES = {
    "reduce_sum.*mixes the rows": lambda key, ts: ts.obs - ts.obs.mean(0, keepdims=True),
    "rev.*mixes the rows": lambda key, ts: ts.obs[::-1],
    "cumsum.*mixes the rows": lambda key, ts: ts.obs.cumsum(0),
    "dot_general.*mixes the rows": lambda key, ts: jnp.ones((3, 3)) @ ts.obs,
    "gather.*mixes the rows": lambda key, ts: ts.obs[ts.episode_length],
    "scan.*mixes the rows": lambda key, ts: jax.lax.map(jnp.sin, ts.obs),
    "digamma.*no such operation": lambda key, ts: jax.lax.digamma(ts.obs),
    "bfloat16": lambda key, ts: ts.obs.astype("bfloat16").astype("float32"),
    "pure_callback": lambda key, ts: jax.pure_callback(abs, ts.obs, ts.obs),
    "debug.*cannot call the host": lambda key, ts: (jax.debug.print("{}", ts.obs), ts.obs)[1],
    "key<rbg>": lambda key, ts: jax.random.uniform(jax.random.key(0, impl="rbg"), (3, 2)),
}


@pytest.mark.parametrize("message", POLICIES)
def test_a_policy(message):
    line = inspect.getsourcelines(POLICIES[message])[1]
    with pytest.raises(jaxenvs.UsageError, match=message) as caught:
        trace(make_vec(Wanderer(), 3), POLICIES[message])
    assert f"{__file__}, line {line})" in str(caught.value)


def test_keeping_a_total_over_envs():
    with pytest.raises(jaxenvs.UsageError, match=f"reduce_sum.*{THIS_FILE}.*mixes the rows"):
        trace(make_vec(Wanderer(), 3), keep=lambda step: step.reward.sum())


def test_a_carry_that_passes_between_envs():
    envs = make_vec(Wanderer(), 3)

    def policy(key, ts, carry):
        return carry, jnp.roll(carry, 1, axis=0) + ts.obs

    with pytest.raises(jaxenvs.UsageError, match="mixes the rows"):
        rollout(envs, policy, (*envs.reset(KEY), jnp.zeros((3, 2))), KEY, 3, fused=True)


BATCHES = {
    "NormalizeReward.*still learning": lambda: wrappers.NormalizeReward(make_vec(Counter(), 2)),
    "a mixed batch": lambda: make_vec([Counter(), Counter(5)], 1),
    "a mesh": lambda: make_vec(Counter(), 4, mesh="auto"),
    "host envs": lambda: make_vec(GymCounter, 2, workers=0),
}


@pytest.mark.parametrize("message", BATCHES)
def test_a_batch(message):
    with BATCHES[message]() as envs:
        start = envs.reset(KEY)
        for call in (
            lambda: rollout(envs, random_policy(envs), start, KEY, 3, fused=True),
            lambda: evaluate(envs, random_policy(envs), KEY, fused=True),
        ):
            with pytest.raises(jaxenvs.UsageError, match=message) as caught:
                call()
            assert __file__ in str(caught.value)
        assert rollout(envs, random_policy(envs), start, KEY, 1)[1].valid.all()


def test_a_state_that_is_too_large():
    class Large(Counter):
        def reset(self, key):
            state, ts = super().reset(key)
            return {"count": state, "world": jnp.zeros((300, 300))}, ts

        def step(self, state, action):
            count, ts = super().step(state["count"], action)
            return {"count": count, "world": state["world"] + 1.0}, ts

    with pytest.raises(
        jaxenvs.UsageError, match=rf"{THIS_FILE}.*90,000 of them in the array \S*world"
    ):
        trace(make_vec(Large(), 2))


def test_a_network_that_is_too_large():
    def policy(key, ts):
        return (ts.obs @ jnp.ones((2, 10**6))).reshape(3, 2, -1).sum(-1)

    with pytest.raises(jaxenvs.UsageError, match=f"{THIS_FILE}.*more than 200,000 values"):
        trace(make_vec(Wanderer(), 3), policy)


def test_a_gradient():
    envs = make_vec(Wanderer(), 3)

    def total(scale, through):
        policy = Partial(lambda weight, key, ts: weight * ts.obs, through(scale))
        return scale * rollout(envs, policy, envs.reset(KEY), KEY, 3, fused=True)[1].reward.sum()

    with pytest.raises(jaxenvs.UsageError, match=f"under a gradient.*{THIS_FILE}"):
        jax.grad(total)(1.0, lambda scale: scale)
    assert jax.grad(total)(1.0, jax.lax.stop_gradient) == total(1.0, jax.lax.stop_gradient)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fused": "yes"}, "True or False"),
        ({"fused": True, "unroll": 2}, "Leave it out"),
        ({"unroll": 0}, "unroll"),
        ({"keep": ["obs"]}, "keep must be a function"),
    ],
)
def test_bad_options(options, message):
    envs = make_vec(Counter(), 2)
    with pytest.raises(jaxenvs.UsageError, match=message):
        rollout(envs, random_policy(envs), envs.reset(KEY), KEY, 3, **options)


def test_no_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    envs = make_vec(Counter(), 13)
    with pytest.raises(jaxenvs.UsageError, match="needs a C compiler"):
        rollout(envs, random_policy(envs), envs.reset(KEY), KEY, 3, fused=True)
