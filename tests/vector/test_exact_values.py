"""Values arrive as they were given, or as a fault: narrow dtypes, long sums, callers' arrays."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary

import jaxenvs
from jaxenvs import Fault, wrappers
from jaxenvs.core import spaces
from tests.fakes import Counter
from tests.tiers import slow

KEY = jax.random.key(0)
ZEROS = np.zeros(2, np.int32)
BYTE = Box(0, 255, (), np.uint8)


class Showing(Counter):
    """Shows `start` and then `later`, which are int32, in a space of its caller's choice."""

    space: object = jaxenvs.static(None)
    start: int = 0
    later: int = 0

    observation_space = property(lambda self: self.space or BYTE)

    def show(self, value):
        return jnp.full(self.observation_space.shape, value, jnp.int32)

    def reset(self, key):
        start = self.start * (jax.random.uniform(key) < 2).astype(jnp.int32)
        return jnp.int32(0), jaxenvs.TimeStep(self.show(start))

    def step(self, count, action):
        return count + 1, jaxenvs.TimeStep(self.show(self.later), terminated=count == 1)


def overflows(envs):
    state, ts = envs.reset(KEY)
    flags = [ts.fault]
    for _ in range(2):
        state, ts = envs.step(state, ZEROS)
        flags.append(ts.fault)
    assert set(np.ravel(flags)) <= {0, Fault.OBS_OVERFLOW}
    return state, (np.array(flags).T > 0).tolist()


@pytest.mark.parametrize(
    ("space", "fits", "not_fitting"),
    [
        (BYTE, 255, 300),
        (BYTE, 0, -1),
        (Box(-9, 9, (2,), np.int8), -128, 128),
        (MultiBinary(2), 1, 256),
    ],
)
def test_an_observation_that_its_dtype_cannot_hold_is_a_fault(space, fits, not_fitting):
    envs = jaxenvs.make_vec(Showing(space=space), 2, per_env={"later": [fits, not_fitting]})
    state, found = overflows(envs)
    assert found == [[False] * 3, [False, True, True]]
    with pytest.raises(jaxenvs.FaultError, match=r"(?s)Showing.*env 1 gave .* dtype cannot hold"):
        envs.raise_faults(state)


@pytest.mark.parametrize("strategy", ["select", "prefetch", "gather"])
def test_so_is_the_first_observation_of_an_episode(strategy):
    envs = jaxenvs.make_vec(Showing(), 2, per_env={"start": [7, 300]}, reset_strategy=strategy)
    assert overflows(envs)[1] == [[False] * 3, [True, False, True]]


def test_so_is_one_in_a_mixed_batch_or_from_a_wrapper():
    class Exact(Showing):
        def show(self, value):
            return jnp.uint8(1)

    mixed = jaxenvs.make_vec([Exact(), Showing(later=300)], 1)
    assert overflows(mixed)[1] == [[False] * 3, [False, True, True]]
    inner = jaxenvs.make_vec(Showing(), 2, per_env={"later": [100, 200]})
    doubled = wrappers.TransformObservation(inner, lambda obs: 2 * obs.astype(jnp.int32), BYTE)
    state, found = overflows(doubled)
    assert found == [[False] * 3, [False, True, True]]
    with pytest.raises(jaxenvs.FaultError, match="OBS_OVERFLOW"):
        doubled.raise_faults(state)


def test_a_constant_that_does_not_fit_is_refused_at_once():
    class Constant(Showing):
        def show(self, value):
            return 300

    with pytest.raises(jaxenvs.EnvError, match=r"Constant\.reset, obs does not fit uint8"):
        jaxenvs.make_vec(Constant())
    with pytest.raises(jaxenvs.UsageError, match=r"Showing\.later does not fit int32"):
        jaxenvs.make_vec(Showing(), 1, per_env={"later": np.array([2**32 + 5])})


class Paying(Counter):
    pay: float = 0.1

    def step(self, state, action):
        return state, jaxenvs.TimeStep(state, self.pay)


@pytest.mark.parametrize("steps", [100_000, slow(3_000_000)])
def test_a_long_episodes_return_is_the_sum_of_its_rewards(steps):
    pay = np.float32([0.1, -1 / 3, 1e-7, 12345.678, np.inf])
    envs = jaxenvs.make_vec(Paying(), 5, per_env={"pay": pay})
    actions = jnp.zeros(5, jnp.int32)
    state, ts = jax.lax.fori_loop(0, steps, lambda _, c: envs.step(c[0], actions), envs.reset(KEY))
    np.testing.assert_allclose(ts.episode_return, steps * pay.astype(float), rtol=1e-6)
    envs.raise_faults(state, ignore=Fault.NONFINITE_REWARD)  # The residue is no flag.
    state, _ = envs.reset_where(state, np.ones(5, bool))
    assert envs.step(state, actions)[1].episode_return.tolist() == pay.tolist()  # Nor does it stay.


def test_values_on_a_float64_bound_stay_inside_it():
    space = Box(np.array([-0.1, 0.1, 0.7]), np.array([0.1, 0.1 + 2e-8, 1.3]), dtype=np.float64)
    samples = jax.jit(jax.vmap(lambda key: jaxenvs.sample(space, key)))(jax.random.split(KEY, 64))
    assert all(map(space.contains, np.asarray(samples)))
    for bound in (space.low, space.high):
        assert jaxenvs.contains(space, bound)
        assert space.contains(spaces.to_own_dtype(space, bound.astype(np.float32)))
    assert spaces.to_own_dtype(space, np.float32([2, 2, 2])).tolist() == [2, 2, 2]


def aligned(values):
    """JAX takes no copy of an array that starts at a multiple of 64 bytes."""
    values = np.asarray(values)
    memory = np.zeros(values.nbytes + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("wrapper", [wrappers.Wrapper, wrappers.StickyAction])
def test_no_call_reads_an_array_after_it_has_returned(wrapper):
    envs = wrapper(jaxenvs.make_vec(Counter(math.inf), 2))
    ready, ts = envs.reset(KEY)

    @jax.jit
    def slowly(state):  # Calls that take its result are queued, and return before they run.
        paused = np.zeros(2, bool)
        return jax.lax.fori_loop(0, 300_000, lambda _, s: envs.step(s, ZEROS, paused)[0], state)

    for _ in range(3):  # The first time, compiling takes longer than the wait.
        actions, active, mask = aligned(ZEROS + 1), aligned([True] * 2), aligned([True] * 2)
        state, stepped = envs.step(slowly(ready), actions, active)
        restarted = envs.reset_where(state, mask)[1]
        transition = jaxenvs.Transition.between(ts, actions, stepped)
        actions[:], active[:], mask[:] = 0, False, False
        assert stepped.info["action"].tolist() == transition.action.tolist() == [1, 1]
        assert restarted.first.all()


def test_an_envs_array_is_read_when_the_batch_is_made():
    pay = np.array(0.5, np.float32)
    envs = jaxenvs.make_vec(Paying(pay=pay), 2)
    pay[...] = 9
    assert envs.step(envs.reset(KEY)[0], ZEROS)[1].reward.tolist() == [0.5, 0.5]


def test_a_native_observation_on_a_float64_bound_stays_inside_it():
    class Edge(jaxenvs.Env):
        observation_space = Box(np.array([-0.1, -np.inf, 0]), 0.1, dtype=np.float64)
        action_space = Discrete(2)

        def reset(self, key):
            return 0, jaxenvs.TimeStep(jnp.array([-0.1, 0.1, 0.05]))

        def step(self, state, action):
            return state, jaxenvs.TimeStep(jnp.array([-0.1, 0.1, 7]))

    envs = jaxenvs.make_vec(Edge(), 1)
    state, ts = envs.reset(KEY)
    assert envs.single_observation_space.contains(np.float64(ts.obs[0]))
    assert envs.step(state, [0])[1].obs[0, 2] == 7


def test_a_spec_keeps_its_own_copy_of_per_env():
    lengths = np.ones(2, np.float32)
    envs = jaxenvs.make_vec("CartPole-v1", 2, per_env={"length": lengths})
    lengths[:] = 0
    assert envs.spec.options["per_env"]["length"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("show", "faults"),
    [
        (lambda n: jnp.stack([n, n]).astype(jnp.float32), [0, 0]),
        (lambda n: jnp.stack([n.astype(jnp.float32), 1 / (n - 2).astype(jnp.float32)]), [0, 2]),
        (lambda n: jnp.stack([n, 40_000 * n]).astype(jnp.float16).astype(jnp.float32), [0, 2]),
        (lambda n: jax.lax.select(n < 2, jnp.zeros(2), jnp.full(2, jnp.nan)), [0, 2]),
    ],
)
def test_only_an_observation_that_cannot_be_nan_goes_unchecked(show, faults):
    class Cast(jaxenvs.Env):
        observation_space = property(lambda self: Box(-np.inf, np.inf, (2,)))
        action_space = property(lambda self: Discrete(2))

        def reset(self, key):
            return jnp.int32(0), jaxenvs.TimeStep(jnp.zeros(2, int).astype(jnp.float32))

        def step(self, n, action):
            return n + 1, jaxenvs.TimeStep(show(n + 1))

    envs = jaxenvs.make_vec(Cast())
    state, _ = envs.reset(jax.random.key(0))
    checks = str(jax.make_jaxpr(envs.step)(state, [0])).count("is_finite")
    assert (checks > 2) == any(faults)  # The reward and the return are always checked.
    for fault in faults:
        state, ts = envs.step(state, [0])
        assert ts.fault.tolist() == [fault]
