"""The fused generator and the polynomial trigonometry, against what they replace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxenvs.numerics import threefry, trig

PAIRS = pytest.mark.parametrize(("ours", "exact"), [(trig.sin, np.sin), (trig.cos, np.cos)])


@pytest.mark.parametrize("seed", [0, 1, 2**31 - 1])
def test_threefry_gives_jaxs_bits(seed):
    key = jax.random.key(seed)
    np.testing.assert_array_equal(threefry.bits(key, (3, 5)), jax.random.bits(key, (3, 5)))
    np.testing.assert_array_equal(threefry.uniform(key, (7,)), jax.random.uniform(key, (7,)))
    assert threefry.wrap(
        *threefry.fold_in(*threefry.words(key), jnp.int32(9))
    ) == jax.random.fold_in(key, 9)


@PAIRS
@pytest.mark.parametrize("span", [4, 100, 10_000])
def test_error_is_under_3e_7(ours, exact, span):
    angles = np.linspace(-span, span, 1_000_001, dtype=np.float32)
    values = np.asarray(ours(angles))
    assert np.abs(values - exact(angles.astype(float))).max() < 3e-7
    assert np.abs(values).max() <= 1


@PAIRS
def test_huge_angles_are_as_good_as_their_spacing_and_stay_bounded(ours, exact):
    angles = np.geomspace(1e4, 3e38, 100_000).astype(np.float32) * np.float32([[1], [-1]])
    values = np.asarray(ours(angles))
    errors, meaningful = np.abs(values - exact(angles.astype(float))), np.abs(angles) < 1e7
    assert (errors <= np.spacing(np.abs(angles)))[meaningful].all()
    assert np.abs(values).max() <= 1


@PAIRS
def test_special_values_and_other_dtypes(ours, exact):
    assert np.isnan(ours(np.float32([np.nan, np.inf, -np.inf]))).all()
    assert ours(np.float32(0)) == exact(0)
    with jax.enable_x64():
        assert abs(float(ours(np.float64(1))) - exact(1)) < 1e-15


def test_derivatives():
    angles = np.linspace(-7, 7, 101, dtype=np.float32)
    np.testing.assert_allclose(jax.vmap(jax.grad(trig.sin))(angles), np.cos(angles), atol=1e-6)
    second = jax.vmap(jax.grad(jax.grad(trig.cos)))(angles)
    np.testing.assert_allclose(second, -np.cos(angles), atol=1e-6)
