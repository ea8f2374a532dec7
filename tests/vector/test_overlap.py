"""`send` and `recv`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from tests.host_fakes import GymCounter

KEY = jax.random.key(0)
SHORT, LONG = functools.partial(GymCounter, 2), functools.partial(GymCounter, 9)


@pytest.fixture(scope="module", params=[([LONG], 4, 0), ([LONG], 4, 2), ([LONG, LONG], 2, 0)])
def envs(request):
    entries, count, workers = request.param
    with jaxenvs.make_vec(entries, count, workers=workers) as batch:
        yield batch


def test_rows_come_back_in_the_order_sent(envs):
    @jax.jit
    def run(state):
        def turn(state, _):
            state, ts, ids = envs.recv(state, 3)
            return envs.send(state, ids % 2, ids), (ids, ts)

        order = jnp.array([2, 0, 3, 1])
        return jax.lax.scan(turn, envs.send(state, order % 2, order), length=4)

    _, (ids, ts) = run(envs.reset(KEY)[0])
    assert ids.ravel().tolist() == [2, 0, 3, 1] * 3
    assert (
        ts.obs.ravel().tolist() == ts.episode_length.ravel().tolist() == [1] * 4 + [2] * 4 + [3] * 4
    )
    np.testing.assert_array_equal(ts.info["action"], ids % 2)


def test_a_replaced_action_shows_on_its_own_row(envs):
    state = jax.jit(envs.send)(envs.reset(KEY)[0], np.int32([0, 9]), np.int32([3, 1]))
    state, first, _ = envs.recv(state, 1)
    state, second, _ = envs.recv(state, 1)
    assert (first.fault.tolist(), second.fault.tolist()) == ([0], [1])
    with pytest.raises(jaxenvs.Error, match=r"env 1.*out of range"):
        envs.send(state, np.int32([0, 9]), [3, 1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda envs, state: envs.recv(state, 2), "more envs than are in flight"),
        (lambda envs, state: envs.send(state, [0], [0]), "not in flight"),
        (lambda envs, state: envs.send(state, [0, 0], [1, 1]), "distinct"),
        (lambda envs, state: jax.jit(envs.send)(state, np.int32([0]), np.int32([4])), "distinct"),
        (lambda envs, state: jax.jit(envs.send)(state, np.int32([0]), np.int32([-1])), "distinct"),
        (lambda envs, state: envs.step(state, [0] * 4), "recv"),
        (lambda envs, state: envs.step(state, [0] * 4, np.arange(4) > 0), "step was called"),
    ],
)
def test_misuse_is_an_error_and_not_a_hang(envs, misuse, message):
    state = envs.send(envs.reset(KEY)[0], [0], [0])
    with pytest.raises((jaxenvs.Error, jax.errors.JaxRuntimeError), match=message):
        jax.block_until_ready(misuse(envs, state))


def test_a_refused_call_loses_nothing(envs):
    state = envs.send(envs.reset(KEY)[0], [0], [3])
    with pytest.raises(jaxenvs.Error, match="in flight"):
        envs.take(state, [0, 3])
    with pytest.raises(jax.errors.JaxRuntimeError, match="in flight"):
        jax.block_until_ready(envs.reset_where(state, np.ones(4, bool)))
    assert envs.recv(envs.send(state, np.int32([]), []), 1)[1].obs.tolist() == [1]


def test_without_autoreset_an_ended_env_comes_back_paused():
    with jaxenvs.make_vec(SHORT, 2, workers=0, autoreset=False) as envs:
        state, rows = envs.reset(KEY)[0], []
        for _ in range(3):
            state, ts, _ = envs.recv(envs.send(state, [0], [1]), 1)
            rows.append((ts.obs.item(), ts.valid.item(), ts.done.item()))
    assert rows == [(1, True, False), (2, True, True), (2, False, False)]


def test_a_native_batch_refuses():
    envs = jaxenvs.make_vec("CartPole-v1", 2)
    with pytest.raises(jaxenvs.Error, match="need host envs"):
        envs.send(envs.reset(KEY)[0], [0], [0])
