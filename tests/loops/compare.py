"""What the faster loops are held to: the plainest loop that does the same."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxenvs import Transition


def product(*axes, fast):
    """Every combination of these values as a case. Those that are not in `fast` are slow."""
    return [
        pytest.param(*case, marks=() if case in fast else pytest.mark.slow)
        for case in itertools.product(*axes)
    ]


def plain_rollout(envs, policy, start, key, steps, has_aux=False):
    def step(start, key):
        state, ts, *carry = start
        result = policy(key, ts, *carry)
        actions, *rest = result if carry or has_aux else [result]
        state, next_ts = envs.step(state, actions)
        transition = Transition.between(ts, actions, next_ts)
        aux = rest.pop() if has_aux else None
        return (state, next_ts, *rest), transition.replace(aux=aux)

    return jax.lax.scan(step, start, jax.random.split(jax.random.fold_in(key, 2**31 - 1), steps))


def assert_same(found, expected, tolerance=1e-5):
    """Floats to rounding, and all else exactly."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (path, ours), theirs in pairs:
        name = jax.tree_util.keystr(path)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if jnp.issubdtype(ours.dtype, jax.dtypes.prng_key):
            ours, theirs = map(jax.random.key_data, (ours, theirs))
        if name.endswith("stats.residue"):  # It is the return's rounding error.
            continue
        if jnp.issubdtype(ours.dtype, jnp.floating):
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)
