"""Gymnasium envs inside a jitted scan, against Gymnasium's vector envs outside any jit.

Every side has its default options, and takes the same random actions, drawn beforehand. After an
ending Gymnasium spends a step on the reset alone, where jaxenvs does both in one. So the ratio is
given for steps, and also for real transitions.
"""

import contextlib
import functools
import itertools
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from harness import Report, arguments, ratio, run_cases, serial_share, side_by_side
from jax.experimental import io_callback
from native import random_actions
from timed_envs import Burner, Sleeper, step_alone

import jaxenvs
from jaxenvs.adapters.gym.crafter_env import make_crafter
from jaxenvs.adapters.host.cores import usable_cores

OURS, SYNC, ASYNC = "jaxenvs, in scan", "SyncVectorEnv", "AsyncVectorEnv"
PLAIN = "io_callback around SyncVectorEnv"
KEY = jax.random.key(0)


def going_on(advance: Callable[[Any], tuple[Any, Any]], start: Any) -> Callable[[], Any]:
    """Calls of a compiled loop, each from where the last one stopped."""
    advance = jax.jit(advance)

    def run() -> Any:
        nonlocal start
        start, kept = advance(start)
        return kept

    return run


def kept_of(ts: jaxenvs.VecTimeStep) -> Any:
    return ts.obs, ts.reward, ts.terminated, ts.truncated, ts.info


def ours(envs: jaxenvs.VecEnv, actions: Any) -> Callable[[], Any]:
    def step(state: Any, action: Any) -> Any:
        state, ts = envs.step(state, action)
        return state, kept_of(ts)

    return going_on(lambda state: jax.lax.scan(step, state, actions), envs.reset(KEY)[0])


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


def ceiling(report: Report, env_id: str, count: int, steps: int, repeats: int) -> None:
    """The most that workers could gain here: a process on each core, and none waits for another."""
    cores = usable_cores()
    space = gymnasium.make(env_id).action_space
    actions = np.array([[space.sample() for _ in range(count)] for _ in range(steps)])
    shares = [(env_id, share) for share in np.array_split(actions, cores, axis=1)]
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        contenders = {
            "a process on each core": lambda: pool.starmap(step_alone, shares, chunksize=1),
            SYNC: lambda: step_alone(env_id, actions),
        }
        rates = side_by_side(contenders, count * steps, repeats)
    report.add(f"{env_id}, with nothing in series", rates, gain=ratio(rates, *contenders))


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


def main_process(report: Report, count: int, workers: int, steps: int, repeats: int) -> None:
    with jaxenvs.make_vec("Hopper-v5", count, workers=workers) as envs:
        actions = np.asarray(random_actions(envs, steps))
        peer = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("Hopper-v5")] * count)
        peer.reset(seed=0)
        share = serial_share(ours(envs, actions), from_python(peer, actions), steps, repeats)
    report.add(f"The main process in a step of {count} Hoppers in {workers} workers", **share)


def sleepers(report: Report, workers: int, steps: int, repeats: int) -> None:
    """Each worker has one env. Ideally their step takes as long as that of one env alone."""
    with jaxenvs.make_vec(Sleeper, workers, workers=workers, probe_steps=1) as envs:
        alone = Sleeper()
        contenders = {
            OURS: ours(envs, random_actions(envs, steps)),
            "ideal": lambda: [alone.step(0) for _ in range(steps)],
        }
        rates = side_by_side(contenders, workers * steps, repeats)
    report.add(f"{workers} workers that sleep 1 ms", rates, of_ideal=ratio(rates, *contenders))


def first_ready(report: Report, count: int, steps: int, repeats: int) -> None:
    """One step in ten takes 10 ms and not 1. `recv` gives half of the envs at a time."""
    options = {"workers": count, "probe_steps": 1, "slow_share": 0.1}

    def in_halves(envs: jaxenvs.VecEnv, order: str) -> Callable[[], Any]:
        def half_step(state: Any, _: None) -> Any:
            state, ts, env_ids = envs.recv(state, count // 2, order)
            return envs.send(state, jnp.zeros_like(env_ids), env_ids), kept_of(ts)

        def advance(state: Any) -> Any:
            state = envs.send(state, np.zeros(count, np.int32), np.arange(count))
            state, kept = jax.lax.scan(half_step, state, length=2 * steps - 2)
            return envs.recv(state, count)[0], kept

        return going_on(advance, envs.reset(KEY)[0])

    with contextlib.ExitStack() as stack:
        make = lambda: stack.enter_context(jaxenvs.make_vec(Sleeper, count, **options))  # noqa: E731
        contenders = {order: in_halves(make(), order) for order in ("ready", "sent")}
        contenders["step"] = ours(make(), np.zeros((steps, count), np.int32))
        rates = side_by_side(contenders, count * steps, repeats)
    report.add(f"{count} uneven sleepers", rates, ready_over_step=ratio(rates, "ready", "step"))


def in_groups(report: Report, count: int, workers: int, steps: int, repeats: int) -> None:
    """The policy waits, as for an accelerator, as long as the envs that it acts for take."""

    def wait(first: np.ndarray) -> np.ndarray:
        for _ in range(len(first) // workers):
            time.sleep(0.001)
        return np.zeros(len(first), np.int32)

    def policy(key: jax.Array, ts: jaxenvs.VecTimeStep) -> jax.Array:
        return jax.pure_callback(wait, jax.ShapeDtypeStruct(ts.first.shape, np.int32), ts.first)

    with contextlib.ExitStack() as stack:
        contenders = {}
        for groups in (2, 1):
            envs = stack.enter_context(jaxenvs.make_vec(Sleeper, count, workers=workers))
            run = functools.partial(
                jaxenvs.rollout, envs, policy, key=KEY, steps=steps, groups=groups
            )
            contenders[f"groups={groups}"] = going_on(run, envs.reset(KEY))
        rates = side_by_side(contenders, count * steps, repeats)
    report.add(f"{count} sleepers and a policy that waits", rates, gain=ratio(rates, *contenders))


def balance(report: Report, each: int, steps: int, repeats: int) -> None:
    """Envs that compute for 1 ms, or in three steps of ten for 10."""
    count = each * usable_cores()
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, workers in (("default", None), ("a worker for each core", usable_cores())):
            envs = jaxenvs.make_vec(Burner, count, workers=workers, probe_steps=100, slow_share=0.3)
            contenders[name] = ours(stack.enter_context(envs), np.zeros((steps, count), np.int32))
        rates = side_by_side(contenders, count * steps, repeats)
    report.add(f"{count} uneven envs that compute", rates, gain=ratio(rates, *contenders))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("cases", nargs="*", help="by default all but hopper-64")
    parser.add_argument("--headline", action="store_true", help="CartPole and Hopper only")
    args = parser.parse_args()
    report, call = Report(args.json), functools.partial
    if args.quick:
        against_gymnasium(report, "CartPole-v1", count=2, steps=3, repeats=1)
        if args.cases:
            return None
        growth(report, "CartPole-v1", (2, 4), work=8, repeats=1)
        sleepers(report, 1, steps=2, repeats=1)
        first_ready(report, 2, steps=2, repeats=1)
        in_groups(report, 2, workers=1, steps=2, repeats=1)
        return memory(report, workers=0, steps=2, calls=2)
    cases = {
        "cartpole": call(against_gymnasium, report, "CartPole-v1", 16, steps=200, repeats=41),
        "hopper": call(against_gymnasium, report, "Hopper-v5", 16, steps=50, repeats=41),
        "ceiling": call(ceiling, report, "Hopper-v5", 16, steps=50, repeats=41),
        # Few enough steps that no player dies: a new world takes as long as a thousand steps.
        "crafter": call(against_gymnasium, report, "Crafter-v1", 16, steps=12, repeats=3),
        "main-process": call(main_process, report, 64, workers=16, steps=50, repeats=9),
        "sleepers": call(sleepers, report, 16, steps=200, repeats=21),
        "ready": call(first_ready, report, 16, steps=100, repeats=5),
        "groups": call(in_groups, report, 16, workers=2, steps=50, repeats=5),
        "balance": call(balance, report, 4, steps=40, repeats=7),
        "cartpole-growth": call(growth, report, "CartPole-v1", (16, 160), work=16_000, repeats=15),
        "hopper-growth": call(growth, report, "Hopper-v5", (16, 160), work=8_000, repeats=5),
        "memory": lambda: [memory(report, workers, steps=6_250, calls=10) for workers in (0, 2)],
    }
    names = args.cases or (["cartpole", "hopper"] if args.headline else list(cases))
    cases["hopper-64"] = call(against_gymnasium, report, "Hopper-v5", 64, steps=50, repeats=5)
    return run_cases(cases, names)


if __name__ == "__main__":
    main()
