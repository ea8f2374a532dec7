"""The planning example predicts what the real envs do, and swings the pendulum up."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxenvs

EXAMPLE = Path(__file__).parents[2] / "examples" / "planning.py"


def mean_return(folder, flags):
    command = [sys.executable, EXAMPLE, *flags.split()]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "100%" in run.stderr
    return float(re.search(r"mean return (\S+)", run.stdout)[1])


@pytest.mark.slow
def test_a_short_run_does_well_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    # With no torque, 100 steps score about -600.
    assert mean_return(tmp_path, "--episodes 8 --samples 64 --steps 100") > -300
    with Image.open(tmp_path / "results" / "planning.png") as plot:
        assert plot.format == "PNG"


def test_a_plan_earns_what_is_left_of_the_real_episode():
    try_plans = runpy.run_path(str(EXAMPLE))["try_plans"]
    envs = jaxenvs.make_vec("Pendulum-v1", 2, max_episode_steps=3, autoreset=False)
    plans = np.linspace(-2, 2, 10, dtype=np.float32).reshape(5, 2, 1)
    state, _ = envs.step(envs.reset(jax.random.key(0))[0], plans[0])
    snapshot = envs.snapshot(state)
    state, first = envs.step(state, plans[0])
    state, last = envs.step(state, plans[1])
    assert last.truncated.all()
    # The copies go into envs that have ended, as they do late in a run.
    _, returns = try_plans(envs, state, snapshot, plans)
    np.testing.assert_allclose(returns, first.reward + last.reward, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_it_swings_the_pendulum_up(tmp_path, seed):
    assert mean_return(tmp_path, f"--seed {seed}") >= -200
