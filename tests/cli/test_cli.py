import json
import subprocess
import sys
from pathlib import Path

import pytest

import jaxenvs
from jaxenvs.cli import main


def test_list(capsys):
    assert main(["list"]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line}
    assert set(jaxenvs.registered_ids()) <= set(rows)
    assert rows["CartPole-v1"] == ["CartPole-v1", "Box[4]", "Discrete(2)", "500"]


def test_list_shows_an_installed_suites_ids_and_how_to_install_another(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pgx", None)
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"gymnax/Breakout-MinAtar", "pgx/*  needs `pip install pgx`"} <= set(lines)
    assert main(["list", "gymnax"]) == 0
    assert all(line.startswith("gymnax/") for line in capsys.readouterr().out.splitlines())
    assert main(["list", "pgx"]) == 1
    assert "pip install pgx" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.lax_promotion
def test_check_and_bench_take_a_suites_id(capsys):
    assert main(["check", "gymnax/SimpleBandit-bsuite"]) == 0
    assert main(["bench", "gymnax/SimpleBandit-bsuite", "--num-envs", "2", "--steps", "2"]) == 0
    out = capsys.readouterr().out
    assert all(part in out for part in ("no problems", "2 envs on the jax backend"))


def test_check(capsys):
    assert main(["check", "MountainCar-v0"]) == 0
    assert "no problems" in capsys.readouterr().out
    assert main(["check", "MountainCar-v9"]) == 1
    assert "Did you mean 'MountainCar-v0'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_installed_command_checks_a_class_in_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text("import jaxenvs\nclass Empty(jaxenvs.Env): pass")
    command = [Path(sys.executable).with_name("jaxenvs"), "check", "mine:Empty"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert run.stderr.startswith("jaxenvs: Empty has 3 problems")


@pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.slow), "gymnasium"])
def test_bench_as_json(capsys, backend):
    assert main(["bench", "CartPole-v1", "--num-envs", "2", "--backend", backend, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["id"], result["backend"], result["num_envs"]) == ("CartPole-v1", backend, 2)
    assert result["steps_per_second"] > 0 < result["compile_seconds"]
    assert result["device"]


def test_bench_as_text_and_its_bad_input(capsys):
    assert main(["bench", "MountainCar-v0", "--steps", "3"]) == 0
    assert "4,096 envs on the jax backend, 3 steps" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["bench", "CartPole-v1", "--num-envs", "0"])
    assert "at least 1" in capsys.readouterr().err


def test_every_command_takes_a_module_in_the_current_folder(tmp_path, monkeypatch, capsys):
    source = "from tests.host_fakes import GymCounter\ndef make(): return GymCounter()\n"
    (tmp_path / "my_host_env.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    few = ["--num-envs", "1", "--steps", "2"]
    for command, *rest in ["check"], ["bench", *few], ["record", "mine/host-v0", *few]:
        assert main([command, "my_host_env:make", *rest]) == 0
    out = capsys.readouterr().out
    assert all(part in out for part in ("no problems", "gymnasium backend", "2 steps, in"))
