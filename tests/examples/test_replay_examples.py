"""The off-policy examples and the recurrent one run, and learn."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import chex
import orbax.checkpoint as ocp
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
def test_offline_learning_beats_its_dataset_and_stays_good_online():
    dataset, offline, online = figures("offline.py", "")
    assert dataset < -500
    assert min(offline, online) >= -200


@pytest.mark.slow
def test_only_the_recurrent_policy_remembers():
    recurrent, feed_forward = figures("ppo_recurrent.py", "")
    assert recurrent > 95
    assert 20 < feed_forward < 30


@pytest.mark.slow
def test_the_recurrent_policy_does_better_in_later_trials_of_a_bandit():
    command = [sys.executable, EXAMPLES / "ppo_recurrent.py", "--task", "bandit"]
    printed = subprocess.check_output(command, text=True)
    first, *_, last = map(float, re.search(r"recurrent: .* trial ([\d. ]+)", printed)[1].split())
    assert (first < 0.35, last > 0.65) == (True, True)


@pytest.mark.slow
def test_dqn_on_pong_takes_little_memory_beside_its_buffer():
    flags = "--env ALE/Pong-v5 --steps 4000 --warmup 2000 --capacity 300000 --episodes 0"
    process = subprocess.Popen([sys.executable, EXAMPLES / "dqn.py", *flags.split()])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    assert usage.ru_maxrss * 1024 < 300_000 * 7_100 + 1.8e9


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--steps 60000 --save-period 500",
        "--env ALE/Breakout-v5 --num-envs 2 --steps 900 --warmup 100 --batch-size 4 "
        "--capacity 1000 --save-period 100",
    ],
)
def test_dqn_resumes_after_a_kill_to_the_same_numbers(flags, tmp_path):
    def command(name):
        folder = ["--checkpoint", tmp_path / name, "--episodes", "0"]
        return [sys.executable, EXAMPLES / "dqn.py", *flags.split(), *folder]

    def finish(name):
        output = subprocess.run(command(name), capture_output=True, text=True, check=True).stdout
        with ocp.CheckpointManager(tmp_path / name) as kept:
            return output, kept.restore(kept.latest_step(), args=ocp.args.StandardRestore())

    with subprocess.Popen(command("killed")) as process:
        while process.poll() is None and not any(x.name.isdigit() for x in tmp_path.glob("*/*")):
            time.sleep(0.02)
        process.kill()
    (output, resumed), (_, whole) = finish("killed"), finish("whole")
    step = int(re.search(r"Resuming at step ([\d,]+)", output)[1].replace(",", ""))
    assert 0 < step < int(re.search(r"--steps (\d+)", flags)[1])
    chex.assert_trees_all_equal(resumed, whole)
