"""What a release promises: its names, its installs, and a light import."""

import dataclasses
import importlib
import inspect
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path
from types import FunctionType, MethodType

import pytest

ROOT = Path(__file__).parents[2]
SNAPSHOT = ROOT / "tests" / "fixtures" / "public_api.txt"
PUBLIC_MODULES = [
    "jaxenvs",
    "jaxenvs.wrappers",
    "jaxenvs.her",
    "jaxenvs.replay",
    "jaxenvs.numerics",
    "jaxenvs.upgrade",
    "jaxenvs.adapters",
    "jaxenvs.adapters.mujoco",
    "jaxenvs.envs",
    "jaxenvs.envs.classic",
    "jaxenvs.envs.toy_text",
    "jaxenvs.envs.goal",
    "jaxenvs.envs.multi_agent",
]
PRIVATE_CONSTRUCTORS = ("BufferState", "Data", "Evaluation", "Info", "ReplayState", "Snapshot")


def signature(obj):
    """The parameters and their defaults, without annotations."""
    if isinstance(obj, property) or obj.__name__ in PRIVATE_CONSTRUCTORS:
        return ""
    if inspect.isclass(obj) and issubclass(obj, BaseException | int):
        return ""
    parameters = inspect.signature(obj).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace(repr(dataclasses.MISSING), "...")


def members(cls):
    """The documented methods and properties that a class introduces."""
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    public_bases = [base for base in cls.__mro__[1:] if not base.__name__.startswith(("_", "View"))]
    for name in dir(cls):
        member = getattr(cls, name)
        module = getattr(getattr(member, "fget", member), "__module__", "") or ""
        is_new = name not in fields and not any(hasattr(base, name) for base in public_bases)
        is_public = not name.startswith(("_", "tree_")) and module.startswith("jaxenvs")
        is_method = isinstance(member, property | FunctionType | MethodType)
        if is_public and is_new and is_method and member.__doc__:
            yield name, member


def public_api():
    """Each public path, and its object."""
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            path, obj = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.ismodule(obj):
                assert path in PUBLIC_MODULES
                continue
            yield path, obj
            for attribute, member in members(obj) if inspect.isclass(obj) else ():
                yield f"{path}.{attribute}", member


def api_lines():
    return sorted({path + signature(obj) for path, obj in public_api()})


def test_the_public_api_is_the_recorded_one():
    advice = "If the change is meant, run python -m tests.releases.test_release."
    assert api_lines() == SNAPSHOT.read_text().splitlines(), advice


def test_import_starts_no_backend_and_loads_no_extra():
    script = "import sys, jaxenvs.cli; from jaxenvs import *; print(*sys.modules)"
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


@pytest.mark.slow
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


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in api_lines()))
