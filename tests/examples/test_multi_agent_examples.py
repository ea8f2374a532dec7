import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


def figures(folder, command, pattern):
    name, *flags = command.split()
    command = [sys.executable, EXAMPLES / name, *flags]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "100%" in run.stderr
    return [float(figure) for figure in re.findall(pattern, run.stdout)]


def win_rates(folder, flags):
    return figures(folder, f"self_play.py {flags}", r"won (\S+)%")


def team_returns(folder, flags):
    return figures(folder, f"mappo.py {flags}", r"mean return (\S+)")


def test_a_return_changes_sign_at_each_move_and_stops_at_a_games_end():
    example = runpy.run_path(str(EXAMPLES / "self_play.py"))
    gamma, weight = example["GAMMA"], example["LAMBDA"]
    reward, value = jnp.array([0.0, 1, 0]), jnp.array([9, 0.5, 9])
    found = example["lambda_returns"](reward, reward == 1, value, jnp.float32(0.25))
    expected = [-gamma * (weight + (1 - weight) * 0.5), 1, -gamma * 0.25]
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_a_short_self_play_run_gains_on_a_random_player(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    # Untrained, it fills the columns from the left, and wins about 85% and 77%.
    first, second = win_rates(tmp_path, "--steps 100000 --num-envs 64 --games 1000")
    assert first >= 90
    assert second >= 84


@pytest.mark.slow
def test_a_short_mappo_run_gains_on_a_random_team_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    trained, random = team_returns(tmp_path, "--steps 60000 --num-envs 16 --episodes 200")
    assert random == pytest.approx(-26.5, abs=2)
    assert trained > random + 2
    with Image.open(tmp_path / "results" / "mappo.png") as plot:
        assert plot.format == "PNG"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_self_play_beats_a_random_player_from_either_seat(tmp_path, seed):
    first, second = win_rates(tmp_path, f"--seed {seed} --games 2000")
    assert min(first, second) >= 95


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_mappo_more_than_halves_a_random_teams_loss(tmp_path, seed):
    trained, random = team_returns(tmp_path, f"--seed {seed}")
    assert trained > max(-12, random / 2)
