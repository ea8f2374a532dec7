import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


def scores(folder, flags):
    command = [sys.executable, EXAMPLES / "ppo.py", *flags.split()]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "100%" in run.stderr
    return [float(score) for score in re.findall(r"mean return (\S+)", run.stdout)]


@pytest.mark.slow
def test_two_seeds_at_once_solve_cartpole(tmp_path):
    first, second = scores(tmp_path, "--seeds 2")
    assert min(first, second) >= 475


def test_a_short_run_scores_each_seed_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    first, second = scores(tmp_path, "--seeds 2 --num-envs 8 --steps 4096 --episodes 8")
    assert first != second
    with Image.open(tmp_path / "results" / "ppo.png") as plot:
        assert plot.format == "PNG"


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 2])
def test_flags_alone_train_a_host_env_with_continuous_actions(tmp_path, seeds):
    flags = f"--env InvertedPendulum-v5 --num-envs 8 --steps 20000 --episodes 8 --seeds {seeds}"
    assert min(scores(tmp_path, flags)) > 50  # Untrained, it scores about 25.


@pytest.mark.slow
def test_host_seeds_run_together_and_take_only_legal_actions(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    flags = "--env Taxi-v4 --backend gymnasium --seeds 2 --num-envs 4 --steps 256 --episodes 4"
    # An illegal action would be a fault. Each legal one costs 1, for at most 200 steps.
    first, second = scores(tmp_path, flags)
    assert min(first, second) >= -200


@pytest.mark.slow
def test_three_seeds_solve_taxi(tmp_path):
    # The best mean is 7.93. Returns vary by 2.6 with the start, so it takes many episodes.
    first, second, third = scores(tmp_path, "--env Taxi-v4 --seeds 3 --episodes 3000")
    assert min(first, second, third) >= 7.5


@pytest.mark.slow
def test_two_processes_train_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    base = [
        sys.executable,
        EXAMPLES / "ppo_distributed.py",
        "--num-envs=8",
        "--updates=2",
        "--episodes=8",
    ]
    pair = [*base, f"--coordinator={address}", "--processes=2", f"--output={tmp_path}/two.json"]
    commands = [[*pair, "--rank=0"], [*pair, "--rank=1"], [*base, f"--output={tmp_path}/one.json"]]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert "2 processes, 2 devices" in outputs[0]
    one, two = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "two"))
    np.testing.assert_allclose(two["curve"], one["curve"], rtol=1e-5)
    np.testing.assert_allclose(two["weights"], one["weights"], atol=1e-3)
    assert two["returns"] == one["returns"]
