"""What a release promises: its names, its installs, and a light import."""

import json
import os
import runpy
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_public_api_is_the_recorded_one():
    """Add to public_api.txt freely. Changing or removing a line needs a compatible signature."""
    api = runpy.run_path(ROOT / "docs" / "build_api.py")
    found = [f"{module}.{name}{api['signature'](obj)}" for module, name, obj in api["entries"]()]
    assert found == (ROOT / "tests" / "fixtures" / "public_api.txt").read_text().splitlines()


def test_import_starts_no_backend_and_loads_no_extra():
    script = "import sys, jaxenvs, jaxenvs.adapters, jaxenvs.cli; print(*sys.modules)"
    # Starting a backend would fail on this platform name.
    environment = os.environ | {"JAX_PLATFORMS": "no-such-platform"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    extras = {
        "ale_py",
        "crafter",
        "mujoco",
        "minari",
        "torch",
        "stable_baselines3",
        "PIL",
        "gymnax",
    }
    assert not (extras | {"imageio_ffmpeg", "matplotlib", "gymnasium_robotics"}) & set(
        output.split()
    )


def test_every_package_is_listed_for_the_build():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [*ROOT.glob("jaxenvs/**/__init__.py"), *ROOT.glob("adapters/**/__init__.py")]
    names = {".".join(path.parent.relative_to(ROOT).parts) for path in folders}
    assert {name.replace("jaxenvs.adapters", "adapters") for name in listed} == names


@pytest.mark.filterwarnings("default")
def test_a_wheel_built_from_the_sdist_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    home = tmp_path / "env"
    venv.create(home)
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin" / "python",
        "install",
        "--no-deps",
    ]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    # The dependencies are borrowed from this environment. A plain path loads no editable install.
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "jaxenvs" / "py.typed").exists()
    assert not (packages / "adapters").exists()
    for backend in ("jax", "gymnasium"):
        command = [home / "bin" / "jaxenvs", "bench", "CartPole-v1", "--num-envs=2", "--json"]
        output = subprocess.check_output([*command, f"--backend={backend}"], cwd=tmp_path)
        assert json.loads(output)["backend"] == backend
