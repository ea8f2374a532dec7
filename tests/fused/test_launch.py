"""The launch, through NVIDIA's real bindings, as far as it goes with no GPU."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxenvs
from jaxenvs.fused.launch import cuda

LAUNCH = """
from types import SimpleNamespace as Fake
import jax, numpy as np, jaxenvs
from jaxenvs.fused.launch import cuda

jax.local_devices = lambda backend: [Fake(compute_capability="9.0", core_count=132)]
launch = cuda.launcher('extern "C" __global__ void rollout() {}', threads=4097)
arrays = np.array([77]), np.zeros(4, "int64")
buffers = [Fake(__cuda_array_interface__=array.__array_interface__) for array in arrays]
launch(Fake(stream=2**40), buffers)
print(*arrays[1])
try:
    launch(Fake(stream=0), buffers)
except jaxenvs.Error as error:
    print(error)
"""


def test_the_driver_gets_the_code_the_grid_the_stream_and_the_buffers(tmp_path):
    source, library = Path(__file__).with_name("driver.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", LAUNCH], env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        f"513 8 {2**40} 77",
        "A fused kernel failed with CUDA_ERROR_INVALID_VALUE.",
    ], done.stderr


@pytest.mark.parametrize(("threads", "width"), [(1, 8), (4096, 8), (16_384, 32), (2**20, 128)])
def test_blocks_widen_once_every_scheduler_has_one(threads, width):
    assert cuda.block_width(threads, cores=132) == width


def test_lowered_for_a_gpu_a_rollout_is_one_call_and_no_loop():
    envs, key = jaxenvs.make_vec("CartPole-v1", 8), jax.random.key(0)
    policy = jaxenvs.random_policy(envs)
    run = jax.jit(lambda start: jaxenvs.rollout(envs, policy, start, key, 9, fused=True))
    traced = run.trace(envs.reset(key))
    with mock.patch.object(cuda, "launcher") as launcher:
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert launcher.call_args.args[1] == 8
    assert (text.count("stablehlo.custom_call"), text.count("stablehlo.while")) == (1, 0)
    with pytest.raises(jaxenvs.UsageError, match="on tpu"):
        traced.lower(lowering_platforms=("tpu",))
