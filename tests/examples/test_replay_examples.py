"""The off-policy examples and the recurrent one run, and learn."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def figures(name, flags):
    command = [sys.executable, EXAMPLES / name, *flags.split()]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return [float(one) for one in re.findall(r"(?:mean return|success) (-?[\d.]+)", run.stdout)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "count"),
    [
        ("dqn.py", "--steps 2400 --episodes 2", 1),
        ("sac.py", "--env Hopper-v5 --steps 40 --warmup 20", 1),
    ],
)
def test_a_short_run_reports(name, flags, count, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    assert len(figures(name, flags)) == count


@pytest.mark.slow
def test_dqn_balances_the_pole():
    assert figures("dqn.py", "")[0] >= 475


@pytest.mark.slow
def test_sac_swings_the_pendulum_up():
    assert figures("sac.py", "")[0] >= -200


@pytest.mark.slow
def test_only_the_recurrent_policy_remembers():
    recurrent, feed_forward = figures("ppo_recurrent.py", "")
    assert recurrent > 95
    assert 20 < feed_forward < 30


@pytest.mark.slow
def test_dqn_on_pong_takes_little_memory_beside_its_buffer():
    flags = "--env ALE/Pong-v5 --steps 4000 --warmup 2000 --capacity 300000 --episodes 0"
    process = subprocess.Popen([sys.executable, EXAMPLES / "dqn.py", *flags.split()])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    assert usage.ru_maxrss * 1024 < 300_000 * 7_100 + 1.8e9
