"""The curriculum example ranks levels as it says, holds mazes out, and learns by both methods."""

import argparse
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.lax_promotion

EXAMPLE = Path(__file__).parents[2] / "examples" / "curriculum.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def success_rates(folder, flags):
    """As [method, seed, before and after training]."""
    command = [sys.executable, EXAMPLE, *flags.split()]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "100%" in run.stderr
    return np.array(re.findall(r"success (\S+) -> (\S+)", run.stdout), float).reshape(2, -1, 2)


@pytest.mark.slow
def test_a_short_run_trains_both_methods_from_one_start_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    flags = "--size 3 --levels 16 --held-out 32 --episodes 16 --steps 24000 --tests 1 --seeds 1"
    plain, prioritised = success_rates(tmp_path, flags)[:, 0]
    assert plain[0] == prioritised[0]
    assert plain[1] != prioritised[1]
    assert min(plain[1], prioritised[1]) > plain[0]
    with Image.open(tmp_path / "results" / "curriculum.png") as plot:
        assert plot.format == "PNG"


def test_levels_are_drawn_by_rank_and_by_age(example):
    levels = example["Levels"](jnp.zeros(4), jnp.zeros(4, int), jnp.zeros(4, bool))
    np.testing.assert_allclose(levels.probabilities(1.0, 0.3), 0.25)

    levels = levels.after(jnp.array([0, 3]), jnp.array([True, False]), jnp.array([0.5, 9.0]))
    levels = levels.after(jnp.array([1, 1]), jnp.array([True, True]), jnp.array([0.2, 1.0]))
    np.testing.assert_allclose(levels.score, [0.5, 0.6, 0, 0])
    for temperature, staleness, replay in [
        (1.0, 0.0, [1 / 3, 2 / 3]),
        (0.5, 0.0, [1 / 5, 4 / 5]),
        (1.0, 1.0, [3 / 4, 1 / 4]),
    ]:
        chances = levels.probabilities(temperature, staleness)
        np.testing.assert_allclose(2 * chances, [*replay, 0.5, 0.5], rtol=1e-5)


def test_no_held_out_maze_is_trained_on(example):
    mazes = example["split_mazes"](argparse.Namespace(size=3, levels=30, held_out=20))
    assert [len(part) for part in mazes] == [30, 20]
    assert len(np.unique(np.concatenate(mazes), axis=0)) == 50
    with pytest.raises(SystemExit, match="distinct mazes"):
        example["split_mazes"](argparse.Namespace(size=2, levels=4, held_out=1))


@pytest.mark.slow
def test_both_methods_learn_to_solve_held_out_mazes(tmp_path):
    rates = success_rates(tmp_path, "")
    assert rates.shape == (2, 3, 2)
    assert rates[..., 0].max() < 0.3
    assert rates[..., 1].min() > 0.7
