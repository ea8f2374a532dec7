"""The snippets and examples of earlier releases still run, but for the changelog's breaks."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.notebook import fresh_notebook
from tests.releases.make_programs import kept_programs

pytestmark = pytest.mark.slow

PROGRAMS = kept_programs()
# For a program that a listed break reaches, the changelog's upgrade step: old text, and new.
UPGRADES = {}
TINY = {
    "atari_multigame": (
        "--envs-per-game 1 --steps 80 --rollout-steps 40 --epochs 1 --width 2 "
        "--max-episode-steps 30"
    ),
    "curriculum": (
        "--size 3 --levels 16 --held-out 32 --episodes 16 --steps 24000 --tests 1 --seeds 1"
    ),
    "dqn": "--steps 2400 --episodes 2",
    "evolution": "--env Pendulum-v1 --generations 1 --population 4 --episodes 4",
    "gallery": "",
    "her_bitflip": "--bits 4 --cycles 2",
    "her_reach": "--cycles 2",
    "mappo": "--steps 6000 --num-envs 16 --episodes 8",
    "planning": "--episodes 2 --samples 8 --steps 10",
    "ppo": "--seeds 2 --num-envs 8 --steps 4096 --episodes 8",
    "ppo_distributed": "--num-envs 8 --updates 2 --episodes 8",
    "ppo_recurrent": "--updates 2 --episodes 8",
    "sac": "--steps 40 --warmup 20 --episodes 1",
    "self_play": "--steps 10000 --num-envs 64 --games 8",
    "tour": "",
}


def upgraded(name):
    text = PROGRAMS[name]
    for old, new in UPGRADES.get(name, {}).items():
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.lax_promotion
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", [name for name in PROGRAMS if "/snippets/" in name])
def test_snippets_run(name, tmp_path, monkeypatch, request):
    notebook = fresh_notebook(tmp_path, monkeypatch, request)
    exec(compile(upgraded(name), name, "exec"), notebook)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "/examples/" in name])
def test_an_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("MPLBACKEND", "agg")
    path = Path(name)
    for other in map(Path, PROGRAMS):  # One example imports another.
        if other.parent == path.parent:
            (tmp_path / other.name).write_text(upgraded(other.as_posix()))
    command = [sys.executable, path.name, *TINY[path.stem].split()]
    subprocess.run(command, cwd=tmp_path, check=True)
