import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from jax.tree_util import Partial

import jaxenvs
from jaxenvs import Transition, make_vec, rollout, wrappers
from tests.fakes import Counter

KEY = jax.random.key(0)


class Steered(Counter):
    action_space = Box(-9, 9, ())


@functools.cache
def counters():
    return make_vec(Counter(), 2)


@functools.cache
def counting_traces():
    """A batch with float actions, and a list that grows whenever a loop over it is traced."""
    traces = []

    class Counting(wrappers.Wrapper):
        def step(self, *args, **kwargs):
            traces.append(None)
            return super().step(*args, **kwargs)

    return Counting(make_vec(Steered(), 2)), traces


def test_it_equals_stepping_by_hand():
    envs = make_vec(Counter(2), 3)
    state, ts = start = envs.reset(KEY)
    (_, last), traj = rollout(envs, jaxenvs.random_policy(envs), start, KEY, steps=5)
    assert traj.first[:, 0].tolist() == [True, False, True, False, True]
    assert len(np.unique(traj.action)) == 2
    for t in range(5):
        state, next_ts = envs.step(state, traj.action[t])
        by_hand = Transition.between(ts, traj.action[t], next_ts)
        jax.tree.map(lambda a, b, t=t: np.testing.assert_array_equal(a[t], b), traj, by_hand)
        ts = next_ts
    jax.tree.map(np.testing.assert_array_equal, last, ts)
    np.testing.assert_array_equal(traj.reset_info.mask["start"], traj.first)


def test_a_carry_and_aux():
    def policy(key, ts, age):
        age = jnp.where(ts.first, 0, age) + 1
        return jnp.zeros(2, int), age, {"age": age}

    envs = counters()
    start = (*envs.reset(KEY), jnp.full(2, 9, jnp.int32))
    (_, _, age), traj = rollout(envs, policy, start, KEY, 5, has_aux=True)
    assert traj.aux["age"][:, 0].tolist() == [1, 2, 3, 1, 2]
    assert age.tolist() == [2, 2]
    with pytest.raises(jaxenvs.Error, match=r"\(actions, carry\), but returned 3"):
        rollout(envs, policy, start, KEY, 5)
    with pytest.raises(jaxenvs.Error, match=r"must be \(state, ts\)"):
        rollout(envs, policy, start[0], KEY, 5)


def test_new_weights_in_a_partial_do_not_trace_again():
    traces = []

    def policy(weight, key, ts):
        traces.append(None)
        return weight * jnp.ones_like(ts.obs)

    envs, _ = counting_traces()
    for weight in (1.0, 2.0):
        _, traj = rollout(envs, Partial(policy, jnp.float32(weight)), envs.reset(KEY), KEY, 2)
        assert (traj.action == weight).all()
    assert len(traces) == 1


@pytest.mark.parametrize("kind", ["array", "numpy", "float", "jitted"])
def test_a_plain_function_sees_weights_assigned_since_the_last_call(kind):
    envs, traces, agent = *counting_traces(), {}

    def policy(key, ts):
        return jnp.ones_like(ts.obs) * (agent["w"]() if kind == "jitted" else agent["w"])

    for weight in (1.0, 2.0):
        traces.clear()
        array = jnp.full(2, weight)
        forms = {"array": array, "numpy": np.array(array), "float": weight}
        agent["w"] = forms.get(kind, jax.jit(lambda array=array: array + 0))
        assert (rollout(envs, policy, envs.reset(KEY), KEY, 2)[1].action == weight).all()
    assert not traces or kind != "array"


WEIGHT = 0.0


def reads_a_global(key, ts):
    return ts.obs * 0 + WEIGHT


def catches_every_error(key, ts):
    try:
        return ts.obs * 0 + WEIGHT
    except:  # noqa: E722
        return ts.obs * 0


def imports_its_weight(key, ts):
    import sys

    return ts.obs * 0 + sys.modules["tests.loops.test_rollout"].WEIGHT


def reads_it_only_with_a_carry(key, ts, *carry):
    return (ts.obs * 0 + WEIGHT, *carry) if carry else ts.obs * 0


@pytest.mark.parametrize(
    "policy", [reads_a_global, catches_every_error, imports_its_weight, reads_it_only_with_a_carry]
)
def test_a_global_is_never_stale_however_it_is_read(policy, monkeypatch):
    envs, _ = counting_traces()
    start = envs.reset(KEY)
    if policy is reads_it_only_with_a_carry:
        rollout(envs, policy, start, KEY, 2)
        start = (*start, jnp.zeros(2))
    for weight in (1.0, 2.0):
        monkeypatch.setitem(globals(), "WEIGHT", jnp.float32(weight))
        assert (rollout(envs, policy, start, KEY, 2)[1].action == weight).all()


def test_a_lambda_that_reads_no_variable_is_traced_only_at_first(monkeypatch):
    envs, traces = counting_traces()

    def run():
        policy, keep = lambda key, ts: ts.obs * 0 + 1, lambda step: step.action
        return rollout(envs, policy, envs.reset(KEY), KEY, 2, keep=keep)[1]

    run()
    traces.clear()
    monkeypatch.delattr("jaxenvs.loops.policies.by_tracing")
    assert (run() == 1).all()
    assert not traces


def test_it_raises_the_faults_of_its_own_run_and_keeps_the_result():
    envs = make_vec("Pendulum-v1", 2)
    broken = lambda key, ts: jnp.array([[0.0], [jnp.nan]])  # noqa: E731
    with pytest.raises(jaxenvs.FaultError, match="env 1 got") as caught:
        rollout(envs, broken, envs.reset(KEY), KEY, 3)
    end, traj = caught.value.result
    assert traj.fault.tolist() == [[0, 1]] * 3
    assert np.isfinite(traj.obs).all()
    (state, _), _ = rollout(envs, jaxenvs.random_policy(envs), end, KEY, 3)
    with pytest.raises(jaxenvs.FaultError):
        envs.raise_faults(state)
    assert jax.jit(lambda start: rollout(envs, broken, start, KEY, 3))(end)[1].fault.any()


def test_the_compiled_loop_does_not_keep_the_batch_alive():
    envs = make_vec(Counter(), 2)
    rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 2)
    alive = weakref.ref(envs)
    del envs
    gc.collect()
    assert alive() is None


def test_the_key_that_reset_the_envs_gives_the_policy_other_draws():
    class ShowsItsKey(Counter):
        def reset(self, key):
            state, ts = super().reset(key)
            return state, ts.replace(info={"key": jax.random.key_data(key)})

    def policy(key, ts):
        return jnp.zeros(2, int), jax.random.key_data(jax.random.split(key, 2))

    envs = jaxenvs.make_vec(ShowsItsKey(1), 2)
    traj = jaxenvs.rollout(envs, policy, envs.reset(KEY), KEY, 2, has_aux=True)[1]
    assert not np.intersect1d(traj.aux, traj.reset_info["key"]).size


def test_a_forgotten_has_aux_and_a_changing_carry_are_named():
    envs, push = counters(), jnp.zeros(2, int)
    with pytest.raises(jaxenvs.Error, match="has_aux=True"):
        jaxenvs.rollout(envs, lambda key, ts: (push, ts.obs), envs.reset(KEY), KEY, 2)
    with pytest.raises(jaxenvs.Error, match=r"the carry .* returned float32\[2\]"):
        jaxenvs.rollout(envs, lambda key, ts, _: (push, ts.obs), (*envs.reset(KEY), 0.0), KEY, 2)
