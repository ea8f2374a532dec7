"""Gymnasium envs inside a jitted scan, against Gymnasium's vector envs outside any jit.

Every side has its default options, and takes the same random actions, drawn beforehand. After an
ending Gymnasium spends a step on the reset alone, where jaxenvs does both in one. So the ratio is
given for steps, and also for real transitions.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
import psutil
from harness import Report, arguments, ratio, side_by_side
from jax.experimental import io_callback
from native import random_actions

import jaxenvs
from jaxenvs.adapters.gym.crafter_env import make_crafter

OURS, SYNC, ASYNC = "jaxenvs, in scan", "SyncVectorEnv", "AsyncVectorEnv"
PLAIN = "io_callback around SyncVectorEnv"


def ours(envs: jaxenvs.VecEnv, actions: Any) -> Callable[[], Any]:
    def step(state: Any, action: Any) -> Any:
        state, ts = envs.step(state, action)
        return state, (ts.obs, ts.reward, ts.terminated, ts.truncated, ts.info)

    scan = jax.jit(lambda state: jax.lax.scan(step, state, actions))
    state, _ = envs.reset(jax.random.key(0))

    def run() -> Any:
        nonlocal state
        state, kept = scan(state)
        return kept

    return run


def from_python(pool: Any, actions: np.ndarray) -> Callable[[], Any]:
    return lambda: [pool.step(row)[0] for row in actions]


def behind_a_callback(pool: Any, actions: np.ndarray) -> Callable[[], Any]:
    """What users write by hand. It drops the infos."""

    def step(action: Any) -> Any:
        results = pool.step(np.asarray(action))[:4]
        return [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in results]

    like = step(actions[0])
    body = lambda _, action: (None, io_callback(step, like, action, ordered=True))  # noqa: E731
    return jax.jit(lambda: jax.lax.scan(body, None, actions))


def against_gymnasium(report: Report, env_id: str, count: int, steps: int, repeats: int) -> None:
    make = make_crafter if env_id == "Crafter-v1" else functools.partial(gymnasium.make, env_id)
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(jaxenvs.make_vec(env_id, count, backend="gymnasium"))
        actions = np.asarray(random_actions(envs, steps))
        in_turn = gymnasium.vector.SyncVectorEnv([make] * count)
        # Forking, its default on Linux, is not safe once JAX has started.
        at_once = gymnasium.vector.AsyncVectorEnv([make] * count, context="spawn")
        for pool in (in_turn, at_once):
            stack.callback(pool.close)
            pool.reset(seed=0)
        contenders = {
            OURS: ours(envs, actions),
            SYNC: from_python(in_turn, actions),
            ASYNC: from_python(at_once, actions),
            PLAIN: behind_a_callback(in_turn, actions),
        }
        rates = side_by_side(contenders, count * steps, repeats)
        fillers = np.mean([np.logical_or(*in_turn.step(row)[2:4]) for row in actions])
    gain = ratio(rates, OURS, SYNC, ASYNC)
    report.add(
        f"{env_id}, {count} envs",
        rates,
        over_gymnasium=gain,
        over_gymnasium_in_transitions=float(gain / (1 - fillers)),
        over_plain_callback=ratio(rates, OURS, PLAIN),
    )


def growth(report: Report, env_id: str, counts: tuple[int, int], work: int, repeats: int) -> None:
    with contextlib.ExitStack() as stack:
        contenders = {}
        for count in counts:
            envs = stack.enter_context(jaxenvs.make_vec(env_id, count, backend="gymnasium"))
            contenders[f"{count} envs"] = ours(envs, random_actions(envs, work // count))
        rates = side_by_side(contenders, work, repeats)
    report.add(f"{env_id}, by batch size", rates, time_for_each_step=ratio(rates, *contenders))


def memory(report: Report, workers: int, steps: int, calls: int) -> None:
    """The resident memory of this process and its workers, after each tenth of a long run."""
    process, megabytes = psutil.Process(), []
    with jaxenvs.make_vec("CartPole-v1", 16, backend="gymnasium", workers=workers) as envs:
        run = ours(envs, random_actions(envs, steps))
        for _ in range(calls):
            jax.block_until_ready(run())
            family = itertools.chain([process], process.children())
            megabytes.append(round(sum(one.memory_info().rss for one in family) / 1e6, 1))
    report.add(
        f"Memory over {16 * steps * calls:,} steps, workers={workers}",
        megabytes=megabytes,
        megabytes_gained=megabytes[-1] - megabytes[0],
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--headline", action="store_true", help="CartPole and Hopper only")
    args = parser.parse_args()
    report = Report(args.json)
    if args.quick:
        against_gymnasium(report, "CartPole-v1", count=2, steps=3, repeats=1)
        growth(report, "CartPole-v1", (2, 4), work=8, repeats=1)
        return memory(report, workers=0, steps=2, calls=2)
    against_gymnasium(report, "CartPole-v1", 16, steps=500, repeats=41)
    against_gymnasium(report, "Hopper-v5", 16, steps=50, repeats=41)
    if args.headline:
        return None
    # Few enough steps that no player dies: a new world takes as long as a thousand steps.
    against_gymnasium(report, "Crafter-v1", 16, steps=12, repeats=3)
    growth(report, "CartPole-v1", (16, 160), work=16_000, repeats=15)
    growth(report, "Hopper-v5", (16, 160), work=8_000, repeats=5)
    for workers in (0, 2):
        memory(report, workers, steps=6_250, calls=10)
    return None


if __name__ == "__main__":
    main()
