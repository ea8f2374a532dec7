"""Short runs of the two hindsight examples."""

import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


def success(folder, name, flags):
    command = [sys.executable, EXAMPLES / name, *flags.split()]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return [float(percent) for percent in re.findall(r"success ([\d.]+)%", run.stdout)]


def test_hindsight_makes_the_difference_in_bit_flipping(tmp_path):
    with_her, without = success(tmp_path, "her_bitflip.py", "--bits 12 --cycles 60")
    assert with_her > 80
    assert without < 20
    with Image.open(tmp_path / "results" / "her_bitflip.png") as plot:
        assert plot.width > 0


def test_td3_learns_to_reach(tmp_path):
    (percent,) = success(tmp_path, "her_reach.py", "")
    assert percent >= 90
