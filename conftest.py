"""Settings for every test and doctest: four CPU devices, and no implicit promotion."""

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _strict_promotion(request):
    if request.node.get_closest_marker("lax_promotion"):
        yield
        return
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """Compiling is most of the suite's time, so tests of plumbing skip LLVM's optimisations."""
    is_numeric = request.path.parent.name in ("core", "envs", "her", "examples")
    is_numeric |= request.path.parent.match("tests/numerics")
    is_numeric |= request.path.parent.match("tests/render")
    is_numeric |= request.path.name in ("test_native.py", "test_take.py")
    jax.config.update("jax_disable_most_optimizations", not is_numeric)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of live executables would use up the process's memory maps."""
    yield
    jax.clear_caches()
