"""Stepping a batch and a suite's own env from the same starts, through several episodes."""

import jax
import numpy as np

import jaxenvs
from jaxenvs.core import trees

KEY = jax.random.key(0)


def assert_close(ours, theirs, tolerance=1e-5, name=""):
    def compare(a, b):
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=name)

    jax.tree.map(compare, ours, theirs)


def side_by_side(envs, start, step, steps, tolerance=1e-5):
    """Take random legal actions, compare every step, and give the batch's time steps.

    Args:
        start: from our state at an episode's start to the suite's. It then goes on by itself.
        step: `(theirs, ours, action) -> theirs, {field of the time step: value}`, for one env.
            `ours` is there for its key.
    """
    policy = jaxenvs.random_policy(envs)

    def advance(carry, key):
        state, ts, theirs = carry
        action = policy(key, ts)
        theirs, expected = jax.vmap(step)(theirs, envs.snapshot(state).env, action)
        state, ts = envs.step(state, action)
        theirs = trees.where(ts.done, jax.vmap(start)(envs.snapshot(state).env), theirs)
        return (state, ts, theirs), (ts, expected)

    @jax.jit
    def run():
        state, ts = envs.reset(KEY)
        carry = state, ts, jax.vmap(start)(envs.snapshot(state).env)
        return jax.lax.scan(advance, carry, jax.random.split(KEY, steps))[1]

    ours, expected = run()
    assert {"next_obs", "reward", "done"} <= expected.keys()
    for name, value in expected.items():
        assert_close(getattr(ours, name), value, tolerance, name)
    assert (ours.done.sum(0) >= 2).all()
    assert not ours.fault.any()
    return ours


def assert_draws(env_id, **keywords):
    """Gives the frame."""
    envs = jaxenvs.make_vec(env_id, 2, **keywords)
    frame = envs.render(envs.reset(KEY)[0], 1)
    assert (frame.dtype, frame.ndim, frame.shape[-1]) == (np.uint8, 3, 3)
    assert frame.std() > 1
    return frame
