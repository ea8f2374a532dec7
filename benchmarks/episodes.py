"""What control over episodes costs: a restore, action masks, and runs that share a pool."""

import functools

import jax
import numpy as np
from harness import Report, arguments, ratio, run_cases, side_by_side

import jaxenvs


def scanned(call, length):
    """A compiled loop of `call(state, ts, key) -> (state, ts)` that keeps every observation."""

    def advance(pair, key):
        pair = call(*pair, key)
        return pair, (pair[1].obs, pair[1].reward, pair[1].done)

    return jax.jit(lambda pair, key: jax.lax.scan(advance, pair, jax.random.split(key, length)))


def stepper(envs):
    policy = jaxenvs.random_policy(envs)
    return lambda state, ts, key: envs.step(state, policy(key, ts))


def restore(report, quick):
    count, calls = (16, 2) if quick else (4096, 512)
    envs, key = jaxenvs.make_vec("CartPole-v1", count), jax.random.key(0)
    start = envs.reset(key)

    def branch(state, ts, key):
        sources = jaxenvs.numerics.uniform(key, (count,), 0, count).astype(np.int32)
        return envs.restore(state, jaxenvs.take(envs.snapshot(state), sources), sources % 8 > 0)

    loops = {"step": scanned(stepper(envs), calls), "restore": scanned(branch, calls)}
    runs = {name: functools.partial(loop, start, key) for name, loop in loops.items()}
    rates = side_by_side(runs, count * calls, 1 if quick else 21)
    case = f"snapshot, take and restore of {count} CartPoles, in a scan"
    report.add(case, rates, steps_for_a_restore=ratio(rates, "step", "restore"))

    snapshot, actions = envs.snapshot(start[0]), jaxenvs.sample(envs.action_space, key)
    step, put_back = jax.jit(envs.step), jax.jit(envs.restore)
    runs = {
        "step": lambda: [step(start[0], actions) for _ in range(calls)],
        "restore": lambda: [put_back(start[0], snapshot) for _ in range(calls)],
    }
    rates = side_by_side(runs, count * calls, 1 if quick else 21)
    case = f"restore of {count} CartPoles, call by call"
    report.add(case, rates, steps_for_a_restore=ratio(rates, "step", "restore"))


def masks(report, quick):
    count, steps = (16, 2) if quick else (4096, 512)
    key, runs = jax.random.key(0), {}
    for name, asked in (("no masks", None), ("masks", True)):
        envs = jaxenvs.make_vec("Taxi-v4", count, action_masks=asked)
        policy = jaxenvs.random_policy(envs)
        run = functools.partial(jaxenvs.rollout, envs, policy, steps=steps)
        runs[name] = functools.partial(jax.jit(run), envs.reset(key), key)
    rates = side_by_side(runs, count * steps, 1 if quick else 21)
    added = 100 * (ratio(rates, "no masks", "masks") - 1)
    report.add(f"rollout of {count} Taxis, with random actions", rates, percent_added=added)


def runs(report, quick):
    steps, keys = 2 if quick else 100, jax.random.split(jax.random.key(0), 4)

    def play(envs, key):
        return jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, steps)[1]

    with (
        jaxenvs.make_vec("Hopper-v5", 32) as one,
        jaxenvs.make_vec("Hopper-v5", 8, runs=4) as four,
    ):
        alone = jax.jit(functools.partial(play, one))
        together = jax.jit(jax.vmap(functools.partial(play, four)))
        contenders = {"one batch of 32": lambda: alone(keys[0]), "4 runs": lambda: together(keys)}
        rates = side_by_side(contenders, 32 * steps, 1 if quick else 15)
    over = ratio(rates, "4 runs", "one batch of 32")
    report.add("4 runs of 8 Hoppers", rates, over_one_batch=over)


def main():
    parser = arguments(__doc__)
    parser.add_argument("cases", nargs="*", help="restore, masks or runs; by default, all")
    args = parser.parse_args()
    report = Report(args.json)
    cases = {
        fn.__name__: functools.partial(fn, report, args.quick) for fn in (restore, masks, runs)
    }
    run_cases(cases, args.cases)


if __name__ == "__main__":
    main()
