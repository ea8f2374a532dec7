"""The evolution example runs, fused or not, and learns."""

import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.lax_promotion


def returns(flags):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "evolution.py"))
    return example["main"](flags.split()).returns


@pytest.mark.slow
def test_a_short_run_is_the_same_when_fused():
    flags = "--env Pendulum-v1 --generations 1 --population 4 --episodes 50"
    ours, plain = returns(f"{flags} --fused"), returns(flags)
    assert np.isclose(ours, plain, rtol=1e-3).mean() > 0.95  # A few pass close to upright.


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--seed 0", "--seed 1", "--seed 2 --fused --generations 50"])
def test_it_swings_the_acrobot_up(flags):
    assert returns(flags).mean() > -100
