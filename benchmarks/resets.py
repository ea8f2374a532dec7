"""Costly resets: Craftax-Classic-Symbolic with exact resets, an optimistic pool, and no resets.

Run it in the environment of `make test-suites`. Compiling takes most of its time.

Every contender takes random actions and hands each observation to the same consumer. All start
from one state, in which episodes have already spread out, so that envs end at their usual rate.
"""

import jax
import jax.numpy as jnp
from harness import Report, arguments, ratio, side_by_side

import jaxenvs
from jaxenvs.adapters.suites.gymnax import from_gymnax
from jaxenvs.core import trees

NAME = "Craftax-Classic-Symbolic-v1"
OURS, POOL, NONE = "jaxenvs, exact resets", "optimistic pool, 1 in 16", "no resets"
ENVS_PER_RESET = 16


def loop(step, num_envs, steps):
    """A compiled scan of `step(state, actions, key) -> (state, obs, reward, done)`."""

    def advance(carry, key):
        state, _ = carry
        action_key, step_key = jax.random.split(key)
        actions = jax.random.randint(action_key, (num_envs,), 0, 17)
        state, obs, reward, done = step(state, actions, step_key)
        return (state, obs), (obs.sum() + reward.sum(), done.sum())

    return jax.jit(lambda carry, key: jax.lax.scan(advance, carry, jax.random.split(key, steps)))


def exact(envs):
    def step(state, actions, key):
        state, ts = envs.step(state, actions)
        return state, ts.obs, ts.reward, ts.done

    return step


def no_resets(env, num_envs):
    def step(state, actions, key):
        step_all = jax.vmap(lambda *row: env.step(*row, env.default_params))
        obs, state, reward, done, _ = step_all(jax.random.split(key, num_envs), state, actions)
        return state, obs, reward, done

    return step


def optimistic_pool(env, num_envs):
    """A few new worlds on every step. Envs share them when more than that many end at once."""
    size, plain = max(num_envs // ENVS_PER_RESET, 1), no_resets(env, num_envs)

    def step(state, actions, key):
        step_key, reset_key = jax.random.split(key)
        state, obs, reward, done = plain(state, actions, step_key)
        reset_all = jax.vmap(lambda key: env.reset(key, env.default_params))
        pool = reset_all(jax.random.split(reset_key, size))
        offered = trees.rows(pool, jnp.cumsum(done) % size)
        obs, state = trees.where(done, offered, (obs, state))
        return state, obs, reward, done

    return step


def main():
    args = arguments(__doc__).parse_args()
    num_envs, steps, settling, repeats = (16, 2, 1, 1) if args.quick else (256, 32, 10, 21)
    report, case = Report(args.json), f"{NAME}, {num_envs} envs"
    try:
        from craftax.craftax_env import make_craftax_env_from_name
    except ImportError:
        report.add(case, dict.fromkeys((OURS, POOL, NONE)), over_pool=None, over_no_resets=None)
        return

    env, key = make_craftax_env_from_name(NAME, auto_reset=False), jax.random.key(0)
    envs = jaxenvs.make_vec(from_gymnax(env), num_envs)
    ours = loop(exact(envs), num_envs, steps)
    state, ts = envs.reset(key)
    start = state, ts.obs
    for turn in range(settling):
        start, _ = ours(start, jax.random.fold_in(key, turn))
    theirs = start[0].backend.slots.state.suite, start[1]
    pool, none = (loop(f(env, num_envs), num_envs, steps) for f in (optimistic_pool, no_resets))

    contenders = {
        OURS: lambda: ours(start, key),
        POOL: lambda: pool(theirs, key),
        NONE: lambda: none(theirs, key),
    }
    rates = side_by_side(contenders, num_envs * steps, repeats)
    report.add(
        case,
        rates,
        over_pool=ratio(rates, OURS, POOL),
        over_no_resets=ratio(rates, OURS, NONE),
        resets_per_step=float(ours(start, key)[1][1].mean()),
    )


if __name__ == "__main__":
    main()
