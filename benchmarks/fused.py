"""Fused kernels: that each built-in env gives the unfused run's results, and what building costs.

On a GPU it also times CartPole with a network. It fails if any result differs.
"""

import functools
import sys
import time
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from harness import Report, arguments, ratio, side_by_side
from native import Compiled, four_fields

import jaxenvs
from jaxenvs.fused import launch
from jaxenvs.fused.launch import cuda

KEY = jax.random.key(0)
ACTOR = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(2)])
PLAIN = "a plain scan"


def differences(found: Any, expected: Any) -> list[str]:
    """The fields that differ: floats by more than rounding, and the rest at all."""
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    return [
        jax.tree_util.keystr(path)
        for (path, ours), theirs in pairs
        if not np.allclose(ours, theirs, *[1e-3 * (ours.dtype.kind == "f")] * 2)
    ]


def check(report: Report, env_id: str, num_envs: int) -> bool:
    # Episodes are short, so that no chaotic env magnifies its rounding.
    envs = jaxenvs.make_vec(env_id, num_envs, max_episode_steps=8)
    run = functools.partial(jaxenvs.rollout, envs, jaxenvs.random_policy(envs), steps=24)
    with mock.patch.object(launch, "emit", wraps=launch.emit) as emit:
        fused = Compiled(functools.partial(run, fused=True), envs.reset(KEY), KEY)
    source, started = launch.emit(*emit.call_args.args), time.perf_counter()
    cuda.compile_for(source + "// Not the text that NVRTC has cached.", "sm_90")
    nvrtc_seconds = time.perf_counter() - started
    wrong = differences(fused()[1], run(envs.reset(KEY), KEY)[1])
    figures = {"first call, seconds": fused.compile_seconds, "NVRTC, seconds": nvrtc_seconds}
    report.add(f"{env_id}, fused against unfused", **figures, differences=wrong or "none")
    return not wrong


def act(params: Any, key: jax.Array, ts: jaxenvs.VecTimeStep) -> jax.Array:
    return jax.random.categorical(key, ACTOR.apply(params, ts.obs))


def check_population(report: Report) -> bool:
    envs, keys = jaxenvs.make_vec("CartPole-v1", 8), jax.random.split(KEY, 4)

    def lengths(fused: bool, key: jax.Array) -> jax.Array:
        policy = jax.tree_util.Partial(act, ACTOR.init(key, jnp.zeros(4)))
        return jaxenvs.evaluate(envs, policy, key, 16, max_steps=30, fused=fused).lengths

    with jax.default_matmul_precision("highest"):  # As in a kernel.
        runs = (jax.jit(jax.vmap(functools.partial(lengths, fused))) for fused in (True, False))
        agrees = np.array_equal(*(run(keys) for run in runs))
    report.add("evaluate of 4 networks, fused against unfused", agrees=agrees)
    return agrees


def network(report: Report, num_envs: int, steps: int) -> None:
    envs = jaxenvs.make_vec("CartPole-v1", num_envs)

    def plain(params: Any, start: Any, key: jax.Array) -> Any:
        def step(start: Any, key: jax.Array) -> Any:
            actions = act(params, key, start[1])
            state, ts = envs.step(start[0], actions)
            return (state, ts), jaxenvs.Transition.between(start[1], actions, ts)

        return jax.lax.scan(step, start, jax.random.split(key, steps))

    def ours(fused: bool, params: Any, start: Any, key: jax.Array) -> Any:
        policy = jax.tree_util.Partial(act, params)
        return jaxenvs.rollout(envs, policy, start, key, steps, fused=fused)

    runs = {PLAIN: plain, "rollout": functools.partial(ours, False)}
    runs["fused rollout"] = functools.partial(ours, True)
    args = ACTOR.init(KEY, jnp.zeros(4)), envs.reset(KEY), KEY
    rates = side_by_side(
        {name: Compiled(run, *args) for name, run in runs.items()}, num_envs * steps
    )
    gains = {f"{name} vs {PLAIN}": ratio(rates, name, PLAIN) for name in list(runs)[1:]}
    report.add(f"CartPole-v1 with a 64 x 64 network, {num_envs} envs, all fields", rates, **gains)


def block_widths(report: Report, num_envs: int, steps: int) -> None:
    envs, contenders = jaxenvs.make_vec("CartPole-v1", num_envs), {}
    run = functools.partial(jaxenvs.rollout, envs, jaxenvs.random_policy(envs), steps=steps)
    for width in (8, 32, 128):
        jax.clear_caches()
        with mock.patch.object(cuda, "block_width", return_value=width):
            fused = functools.partial(run, keep=four_fields, fused=True)
            contenders[f"{width} threads"] = Compiled(fused, envs.reset(KEY), KEY)
    report.add(f"Block widths, {num_envs} CartPoles", side_by_side(contenders, num_envs * steps))


def main() -> bool:
    args = arguments(__doc__).parse_args()
    report, ids = Report(args.json), jaxenvs.registered_ids()
    agreed = [check(report, env_id, 100) for env_id in ids[: 1 if args.quick else None]]
    agreed.append(check_population(report))
    if args.quick or jax.default_backend() == "gpu":
        size = (4, 2) if args.quick else (4096, 256)
        network(report, *size)
        block_widths(report, *size)
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
