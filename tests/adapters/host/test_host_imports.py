"""What `import jaxenvs` loads, in this process and in a worker."""

import os
import subprocess
import sys
from pathlib import Path

import jaxenvs
from tests.host_fakes import GymCounter


def test_the_package_is_lazy_and_no_public_name_starts_a_backend():
    script = """
import sys, jaxenvs, jaxenvs.adapters, jaxenvs.core.errors
assert "jax" not in sys.modules
assert jaxenvs.wrappers.Wrapper and jaxenvs.her.Buffer and jaxenvs.adapters.HostEnvs
from jaxenvs import *
"""
    # An array made at import would be a tracer if the first use were under jit.
    environment = os.environ | {"JAX_PLATFORMS": "no-such-platform"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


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
