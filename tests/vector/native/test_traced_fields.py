"""Batches that are made inside a transformation, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs import TimeStep, make_vec
from tests.fakes import Counter, Wanderer
from tests.vector.native.test_native import KEY, run


def test_new_per_env_values_act_on_an_old_state():
    def speed(g):
        envs = make_vec("Pendulum-v1", 2, per_env={"g": g})
        return envs.step(state, jnp.zeros((2, 1)))[1].obs[:, 2].sum()

    state, _ = make_vec("Pendulum-v1", 2).reset(KEY)
    assert np.asarray(jax.jit(jax.grad(speed))(jnp.ones(2))).all()
    with pytest.raises(jaxenvs.Error, match="made by another env"):
        make_vec(Counter(), 2).step(state, np.zeros(2, int))


def test_a_state_fits_the_same_env_with_traced_fields():
    class ShowsItsLimit(Counter):
        def reset(self, key):
            return self.limit, TimeStep(obs=self.limit)

        def step(self, state, action):
            return self.limit, TimeStep(obs=self.limit)

    state, _ = make_vec(ShowsItsLimit(1.0), 1).reset(KEY)
    step = jax.jit(lambda limit: make_vec(ShowsItsLimit(limit), 1).step(state, np.int32([0])))
    assert step(2.0)[1].obs.tolist() == [2]


def test_an_env_that_has_ended_does_not_spoil_a_gradient():
    class Countdown(Counter):
        def reset(self, key):
            return jnp.float32(2), TimeStep(obs=0)

        def step(self, left, action):
            return left - 1, TimeStep(obs=0, reward=self.limit / left, terminated=left == 1)

    def total(weight):
        return run(make_vec(Countdown(weight), 1, autoreset=False), steps=3).reward.sum()

    assert jax.grad(total)(1.0) == 1.5


def test_gather_has_a_gradient_when_a_reset_reads_a_traced_integer():
    class Levels(Wanderer):
        level: int = 1

        def reset(self, key):
            return Wanderer(self.spread * jnp.float32(self.level)).reset(key)

    def total(spread, level):
        return run(make_vec(Levels(spread, level=level), 2, reset_strategy="gather")).obs.sum()

    slope = jax.jit(jax.grad(total))
    np.testing.assert_allclose(slope(1.0, 2), 2 * slope(1.0, 1), rtol=1e-5)
