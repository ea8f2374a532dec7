"""What `import jaxenvs` loads, in this process and in a worker."""

import subprocess
import sys
from pathlib import Path

import jaxenvs
from tests.host_fakes import GymCounter


def test_the_package_is_lazy():
    script = """
import sys, jaxenvs
assert jaxenvs.EnvError and jaxenvs.adapters.make_crafter and "jax" not in sys.modules
assert {"adapters", "her", "numerics", "replay", "wrappers"} < set(dir(jaxenvs))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_worker_imports_this_copy_of_the_package_and_no_jax(tmp_path, monkeypatch):
    (tmp_path / "jaxenvs").mkdir()
    (tmp_path / "jaxenvs" / "__init__.py").write_text("raise ImportError('another copy')")
    monkeypatch.syspath_prepend(tmp_path)

    def make():
        env = GymCounter()
        env.loaded = lambda: {k: getattr(v, "__file__", None) for k, v in sys.modules.items()}
        return env

    with jaxenvs.make_vec(make, 1, workers=1, reset_options={}) as envs:
        (loaded,) = envs.call("loaded")
    for name in ("jaxenvs", "jaxenvs.adapters.gym.stepper"):
        assert Path(loaded[name]).samefile(sys.modules[name].__file__)
    assert not {"jax", "jaxlib", "flax"} & loaded.keys()
