"""The measurement behind `jaxenvs bench`."""

import statistics
import time
from typing import Any

import jax
from jaxtyping import Array, PyTree

from jaxenvs.core import spaces
from jaxenvs.core.vec_env import VecEnv

_REPEATS = 5
_MOST_STEPS = 256
_SECONDS_FOR_A_REPEAT = 0.5
_MOST_OUTPUT_BYTES = 2**28


def measure(envs: VecEnv, steps: int | None = None) -> dict[str, Any]:
    """Time a compiled scan over random actions that keeps observations, rewards and both flags.

    The actions are drawn beforehand. By default the scan is as long as time and memory allow.
    """
    key = jax.random.key(0)
    state, ts = envs.reset(key)
    draw = jax.jit(jax.vmap(lambda key: spaces.sample(envs.action_space, key)))
    if steps is None:
        steps = _MOST_OUTPUT_BYTES // sum(leaf.nbytes for leaf in jax.tree.leaves(ts.obs))
        if envs.backend != "jax":
            actions = spaces.sample(envs.action_space, key)
            state = jax.block_until_ready(envs.step(state, actions))[0]
            start = time.perf_counter()
            state = jax.block_until_ready(envs.step(state, actions))[0]
            steps = min(steps, int(_SECONDS_FOR_A_REPEAT / (time.perf_counter() - start)))
        steps = max(1, min(steps, _MOST_STEPS))
    actions = jax.block_until_ready(draw(jax.random.split(key, steps)))

    def step(state: PyTree[Array], action: PyTree[Array]) -> tuple[PyTree, tuple[PyTree, ...]]:
        state, ts = envs.step(state, action)
        return state, (ts.obs, ts.reward, ts.terminated, ts.truncated)

    start = time.perf_counter()
    run = jax.jit(lambda *args: jax.lax.scan(step, *args)).lower(state, actions).compile()
    compile_seconds = time.perf_counter() - start

    seconds = []
    for _ in range(1 + _REPEATS):  # The first warms up.
        start = time.perf_counter()
        state, _ = jax.block_until_ready(run(state, actions))
        seconds.append(time.perf_counter() - start)
    envs.raise_faults(state)
    device = jax.devices()[0]
    return {
        "backend": envs.backend,
        "num_envs": envs.num_envs,
        "steps": steps,
        "steps_per_second": envs.num_envs * steps / statistics.median(seconds[1:]),
        "compile_seconds": compile_seconds,
        "device": device.device_kind,
        "platform": device.platform,
    }
