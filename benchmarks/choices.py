"""The choices that jaxenvs makes for a device, each against its alternatives.

Run it on your own device to see whether they hold there.
"""

import functools
import os
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from harness import Report, arguments, side_by_side
from native import Compiled, ours, random_actions

import jaxenvs
from jaxenvs.adapters.host import pinned
from jaxenvs.numerics import trig


def reset_strategies(report: Report, num_envs: int, steps: int) -> None:
    for env_id in ("CartPole-v1", "MountainCar-v0", "PointMaze-v0"):
        contenders = {}
        for strategy in ("auto", "select", "prefetch", "gather"):
            envs = jaxenvs.make_vec(env_id, num_envs, reset_strategy=strategy)
            contenders[strategy] = ours(envs, random_actions(envs, steps))
        rates = side_by_side(contenders, num_envs * steps, repeats=3)
        report.add(f"Reset strategies, {env_id}, {num_envs} envs", rates)


def unrolling(report: Report, num_envs: int, steps: int) -> None:
    envs, key = jaxenvs.make_vec("CartPole-v1", num_envs), jax.random.key(0)
    run = functools.partial(jaxenvs.rollout, envs, jaxenvs.random_policy(envs), steps=steps)
    contenders = {
        f"unroll={unroll}": Compiled(functools.partial(run, unroll=unroll), envs.reset(key), key)
        for unroll in (None, 1, 2, 4, 8)
    }
    report.add(f"Unrolling, {num_envs} CartPoles", side_by_side(contenders, num_envs * steps))


def sines(report: Report, count: int, steps: int) -> None:
    def iterate(sin: Any) -> Compiled:
        angles = jnp.linspace(-3, 3, count)
        return Compiled(lambda x: jax.lax.fori_loop(0, steps, lambda _, x: 3 * sin(x), x), angles)

    contenders = {"polynomial": iterate(trig.polynomial_sin), "built in": iterate(jnp.sin)}
    report.add(f"Sines, {count} at a time", side_by_side(contenders, count * steps))


def callbacks(report: Report, steps: int) -> None:
    def run_on(path: str) -> Any:
        if path == "fast" and jax.default_backend() != "cpu" and pinned.find_driver() is None:
            return None
        with mock.patch.dict(os.environ, JAXENVS_CALLBACK=path):
            envs = jaxenvs.make_vec("CartPole-v1", 16, backend="gymnasium", workers=0)
        policy, key = jaxenvs.random_policy(envs), jax.random.key(0)
        return jax.jit(lambda: jaxenvs.rollout(envs, policy, envs.reset(key), key, steps)[1].obs)

    contenders = {path: run_on(path) for path in ("fast", "portable")}
    report.add("Callback paths, 16 Gymnasium CartPoles", side_by_side(contenders, 16 * steps))


def main() -> None:
    args = arguments(__doc__).parse_args()
    report = Report(args.json)
    num_envs, steps = (4, 2) if args.quick else (4096, 128)
    reset_strategies(report, num_envs, steps)
    unrolling(report, num_envs, steps)
    sines(report, num_envs, steps)
    callbacks(report, 4 * steps)


if __name__ == "__main__":
    main()
