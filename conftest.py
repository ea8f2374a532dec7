"""Settings for every test and doctest: four CPU devices, no implicit promotion, cheap compiling."""

from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent

# Compiling is most of the suite's time, so LLVM optimises, as it does for users, only where the
# contract or the numbers are under test.
OPTIMIZED = (
    "jaxenvs/",
    "tests/contract/test_contract.py",
    "tests/core/",
    "tests/envs/",
    "tests/her/",
    "tests/numerics/",
    "tests/vector/native/test_native.py",
)

jax.config.update("jax_num_cpu_devices", 4)
# Tests, processes and runs share what they compile. An entry's key is its program and options.
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".pytest_cache" / "xla"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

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
def _compiler(request):
    is_optimized = request.path.relative_to(ROOT).as_posix().startswith(OPTIMIZED)
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    yield
    jax.clear_caches()  # Thousands of live executables would use up the process's memory maps.
