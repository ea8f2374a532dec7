"""The two hindsight examples run, and learn."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


def success(folder, name, flags):
    command = [sys.executable, EXAMPLES / name, *flags.split()]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return [float(percent) for percent in re.findall(r"success ([\d.]+)%", run.stdout)]


@pytest.mark.slow
def test_short_runs_report_and_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    assert len(success(tmp_path, "her_bitflip.py", "--bits 4 --cycles 2")) == 2
    assert len(success(tmp_path, "her_reach.py", "--cycles 2")) == 1
    with Image.open(tmp_path / "results" / "her_bitflip.png") as plot:
        assert plot.format == "PNG"


@pytest.mark.slow
def test_hindsight_makes_the_difference_in_bit_flipping(tmp_path):
    with_her, without = success(tmp_path, "her_bitflip.py", "--bits 12 --cycles 60")
    assert with_her > 80
    assert without < 20


@pytest.mark.slow
def test_td3_learns_to_reach(tmp_path):
    (percent,) = success(tmp_path, "her_reach.py", "")
    assert percent >= 90
