"""PettingZoo's envs inside a compiled rollout, against a plain loop over the same envs.

Both sides take random legal actions, reset the envs that end, and keep observations and rewards.
"""

import functools
import importlib.util

import jax
import numpy as np
from harness import Report, arguments, ratio, run_cases, side_by_side

import jaxenvs

OURS, PLAIN = "jaxenvs, in jit", "a plain loop"


def simple_spread():
    from mpe2.simple_spread.simple_spread import parallel_env

    return parallel_env()


def connect_four():
    from pettingzoo.classic.connect_four.connect_four import env

    return env()


def all_at_once(envs, steps, rng):
    kept = []
    for actions in rng.integers(5, size=(steps, len(envs), 3)):
        for env, own in zip(envs, actions, strict=True):
            kept.append(env.step(dict(zip(env.agents, own, strict=True)))[:2])
            if not env.agents:
                env.reset()
    return len(kept)


def in_turns(envs, steps, rng):
    kept = []
    for draws in rng.random((steps, len(envs))):
        for env, draw in zip(envs, draws, strict=True):
            obs, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                env.reset()
                obs = env.last()[0]
            legal = np.flatnonzero(obs["action_mask"])
            env.step(legal[int(draw * len(legal))])
            kept.append((obs, reward))
    return len(kept)


def compare(report, quick, make, loop):
    count, steps, repeats = (2, 2, 1) if quick else (16, 200, 31)
    case, key = f"{make.__name__}, {count} envs", jax.random.key(0)
    if not all(map(importlib.util.find_spec, ("pettingzoo", "mpe2"))):
        return report.add(case, dict.fromkeys((OURS, PLAIN)), over_plain_loop=None)
    plain = [make() for _ in range(count)]
    for seed, env in enumerate(plain):
        env.reset(seed=seed)
    with jaxenvs.make_vec(make, count) as envs:
        policy, live = jaxenvs.random_policy(envs), [envs.reset(key)]

        def ours():
            live[0], traj = jaxenvs.rollout(envs, policy, live[0], key, steps)
            return traj

        theirs = functools.partial(loop, plain, steps, np.random.default_rng(0))
        rates = side_by_side({OURS: ours, PLAIN: theirs}, count * steps, repeats)
    return report.add(case, rates, over_plain_loop=ratio(rates, OURS, PLAIN))


def main():
    parser = arguments(__doc__)
    parser.add_argument("cases", nargs="*", help="simple_spread or connect_four; by default, both")
    args = parser.parse_args()
    run = functools.partial(compare, Report(args.json), args.quick)
    pairs = (simple_spread, all_at_once), (connect_four, in_turns)
    run_cases(
        {make.__name__: functools.partial(run, make, loop) for make, loop in pairs}, args.cases
    )


if __name__ == "__main__":
    main()
