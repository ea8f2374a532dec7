"""What control over episodes costs: a restore, action masks, and runs that share a pool."""

import functools

import jax
import jax.numpy as jnp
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
    count, calls, repeats = (16, 2, 1) if quick else (4096, 512, 21)
    envs, key = jaxenvs.make_vec("CartPole-v1", count), jax.random.key(0)
    start, actions = envs.reset(key), jaxenvs.sample(envs.action_space, key)
    snapshot = envs.snapshot(start[0])

    def put_back(state, ts, key):
        return envs.restore(state, snapshot, jaxenvs.numerics.uniform(key, (count,)) < 0.9)

    def branch(state, ts, key):
        sources = jaxenvs.numerics.uniform(key, (count,), 0, count - 1).astype(np.int32)
        return envs.restore(state, jaxenvs.take(envs.snapshot(state), sources), sources % 8 > 0)

    loops = {"step": stepper(envs), "restore": put_back, "snapshot, take and restore": branch}
    runs = {name: functools.partial(scanned(fn, calls), start, key) for name, fn in loops.items()}
    rates = side_by_side(runs, count * calls, repeats)
    steps = {f"steps for a {name}": ratio(rates, "step", name) for name in list(loops)[1:]}
    report.add(f"{count} CartPoles, in a scan", rates, **steps)

    step, restore = jax.jit(envs.step), jax.jit(envs.restore)
    runs = {
        "step": lambda: [step(start[0], actions) for _ in range(calls)],
        "restore": lambda: [restore(start[0], snapshot) for _ in range(calls)],
    }
    rates = side_by_side(runs, count * calls, repeats)
    steps = {"steps for a restore": ratio(rates, "step", "restore")}
    report.add(f"{count} CartPoles, call by call", rates, **steps)


def masked_logits(key, ts):
    """Without masks, a policy must piece them together from the infos."""
    mask = ts.action_mask
    if mask is None:
        mask = (
            jnp.where(ts.first[:, None], ts.reset_info["action_mask"], ts.info["action_mask"]) > 0
        )
    return jnp.where(mask, jaxenvs.numerics.uniform(key, mask.shape), -1).argmax(-1)


def masks(report, quick):
    count, steps, repeats = (16, 2, 1) if quick else (4096, 256, 21)
    key = jax.random.key(0)
    batches = {
        "no masks": jaxenvs.make_vec("Taxi-v4", count),
        "masks": jaxenvs.make_vec("Taxi-v4", count, action_masks=True),
    }
    # Without masks, `random_policy` makes illegal moves, which it can draw ahead of the loop.
    cases = {
        "the same legal moves": (lambda _: masked_logits, None),
        "those, keeping three fields": (
            lambda _: masked_logits,
            lambda t: (t.obs, t.reward, t.done),
        ),
        "random_policy": (jaxenvs.random_policy, None),
    }
    for case, (policy_for, keep) in cases.items():
        runs = {}
        for name, envs in batches.items():
            run = functools.partial(jaxenvs.rollout, envs, policy_for(envs), steps=steps, keep=keep)
            runs[name] = functools.partial(jax.jit(run), envs.reset(key), key)
        rates = side_by_side(runs, count * steps, repeats)
        added = 100 * (ratio(rates, "no masks", "masks") - 1)
        report.add(f"rollout of {count} Taxis, with {case}", rates, percent_added=added)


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
