"""Other suites' envs by id, and two native ones, against each suite's own vmapped autoreset.

Run it in the environment of `make test-suites`. Compiling takes most of its time.

Both sides run a scan that picks random legal actions from noise drawn beforehand, and keeps every
observation, reward and ending. In a turn-based game that is the observation of the player to move.
Each call goes on from the last, after enough steps for episodes to end at their usual rate.
Brax's and Playground's autoresets go back to one stored start for each env, where ours draws anew.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from harness import Report, arguments, ratio, run_cases, side_by_side

import jaxenvs
from jaxenvs.registry import suites

KEY = jax.random.key(0)


class Loop(NamedTuple):
    """`step(state, action, key)` gives the state and what is kept. `mask` reads a state."""

    start: Any
    step: Callable[..., Any]
    mask: Callable[[Any], Any] | None = None


class Case(NamedTuple):
    peers: Callable[..., dict[str, Loop]]
    suite: str
    name: str
    steps: int
    settling: int  # Steps before the timing.
    keywords: dict[str, Any] | None = None
    native: str | None = None  # Our own env of the same game.


def ours(envs):
    def of_mover(ts, values):
        """The row of the player to move, of two."""
        is_first = ts.acting[:, 0].reshape(-1, *[1] * (values.ndim - 2))
        return jnp.where(is_first, values[:, 0], values[:, 1])

    start = envs.reset(KEY)
    has_turns = envs.agents is not None and not start[1].acting.all()

    def step(carry, action, key):
        state, ts = envs.step(carry[0], jnp.stack([action] * 2, 1) if has_turns else action)
        obs = of_mover(ts, ts.obs) if has_turns else ts.obs
        return (state, mask_of(ts)), (obs, ts.reward, ts.done)

    def mask_of(ts):
        return of_mover(ts, ts.action_mask) if has_turns else ts.action_mask

    mask = None if start[1].action_mask is None else lambda carry: carry[1]
    return Loop((start[0], mask_of(start[1])), step, mask)


def started(reset, count):
    return jax.jit(jax.vmap(reset))(jax.random.split(KEY, count))


def like_gymnax(env, count):
    params = env.default_params

    def step(state, action, key):
        step_all = jax.vmap(lambda *row: env.step(*row, params))
        obs, state, reward, *flags, _ = step_all(jax.random.split(key, count), state, action)
        return state, (obs, reward, functools.reduce(jnp.logical_or, flags))

    return {"step": Loop(started(lambda key: env.reset(key, params)[1], count), step)}


def gymnax_peers(name, count):
    import gymnax

    return like_gymnax(gymnax.make(name)[0], count)


def craftax_peers(name, count):
    from craftax.craftax_env import make_craftax_env_from_name

    return like_gymnax(make_craftax_env_from_name(name, auto_reset=True), count)


def like_brax(env, count):
    def step(state, action, key):
        state = env.step(state, action)
        return state, (state.obs, state.reward, state.done)

    keys = jax.random.split(jax.random.PRNGKey(0), count)  # Playground's wrapper needs this kind.
    return {"training wrappers": Loop(jax.jit(env.reset)(keys), step)}


def brax_peers(name, count, **keywords):
    from brax import envs

    return like_brax(envs.training.wrap(envs.get_environment(name, **keywords)), count)


def playground_peers(name, count):
    from mujoco_playground import registry, wrapper

    env = registry.load(name, config_overrides={"impl": "jax"})
    return like_brax(wrapper.wrap_for_brax_training(env), count)


def jumanji_peers(name, count):
    import jumanji
    from jumanji.wrappers import AutoResetWrapper, VmapAutoResetWrapper

    env = jumanji.make(name)

    def loop(step_all):
        def step(state, action, key):
            state, ts = step_all(state, action)
            return state, (ts.observation, ts.reward, ts.last())

        return Loop(started(env.reset, count)[0], step, lambda state: state.action_mask)

    return {
        "AutoResetWrapper": loop(jax.vmap(AutoResetWrapper(env).step)),
        "VmapAutoResetWrapper": loop(VmapAutoResetWrapper(env).step),
    }


def pgx_peers(name, count):
    import pgx
    from pgx.experimental import auto_reset

    env = pgx.make(name)

    def step(state, action, key):
        step_all = jax.vmap(auto_reset(env.step, env.init))
        state = step_all(state, action, jax.random.split(key, count))
        return state, (state.observation, state.rewards, state.terminated)

    return {"auto_reset": Loop(started(env.init, count), step, lambda s: s.legal_action_mask)}


def jaxmarl_peers(name, count):
    import jaxmarl

    env = jaxmarl.make(name)

    def step(state, action, key):
        actions = dict(zip(env.agents, action.T, strict=True))
        keys = jax.random.split(key, count)
        obs, state, rewards, dones, _ = jax.vmap(env.step)(keys, state, actions)
        return state, (obs, rewards, dones["__all__"])

    return {"step": Loop(started(env.reset, count)[1], step)}


def navix_peers(name, count):
    import navix

    env = navix.make(name)

    def step(ts, action, key):
        ts = jax.vmap(env.step)(ts, action)
        return ts, (ts.observation, ts.reward, ts.is_done())

    return {"step": Loop(started(env.reset, count), step)}


def xminigrid_peers(name, count):
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    env, params = xminigrid.make(name)
    env = GymAutoResetWrapper(env)

    def step(ts, action, key):
        ts = jax.vmap(functools.partial(env.step, params))(ts, action)
        return ts, (ts.observation, ts.reward, ts.last())

    return {"GymAutoResetWrapper": Loop(started(functools.partial(env.reset, params), count), step)}


# A case's steps span its time limit where that is short, since all envs then end together.
CASES = [
    Case(gymnax_peers, "gymnax", "Breakout-MinAtar", 64, 64),
    Case(craftax_peers, "craftax", "Craftax-Classic-Symbolic-v1", 1, 300),
    Case(brax_peers, "brax", "ant", 2, 20, {"backend": "positional"}),
    Case(playground_peers, "playground", "CartpoleBalance", 32, 0),
    Case(jumanji_peers, "jumanji", "Snake-v1", 32, 256),
    Case(pgx_peers, "pgx", "connect_four", 128, 128, native="ConnectFour-v0"),
    Case(jaxmarl_peers, "jaxmarl", "MPE_simple_spread_v3", 130, 0, native="SimpleSpread-v0"),
    Case(navix_peers, "navix", "Navix-DoorKey-8x8-v0", 100, 0),
    Case(xminigrid_peers, "xminigrid", "MiniGrid-EmptyRandom-8x8", 32, 256),
]


class Runner:
    """A compiled scan of a loop, which goes on from where it stopped."""

    def __init__(self, loop, action_space, steps):
        keys = jax.random.split(KEY, steps)
        if loop.mask is None:
            noise = jax.vmap(lambda key: jaxenvs.sample(action_space, key))(keys)
        else:
            noise = jax.random.uniform(KEY, (steps, *loop.mask(loop.start).shape))

        def advance(state, inputs):
            action, key = inputs
            if loop.mask is not None:
                action = jnp.where(loop.mask(state), action, -1).argmax(-1)
            return loop.step(state, action, key)

        self._scan = jax.jit(lambda state, *inputs: jax.lax.scan(advance, state, inputs))
        # With no weak types, so that the second call does not compile again.
        like = jax.eval_shape(self._scan, loop.start, noise, keys)[0]
        self._state = jax.tree.map(_typed_like, loop.start, like)
        self._inputs = noise, keys

    def __call__(self):
        state, kept = self._scan(self._state, *self._inputs)
        self._state = jax.tree.map(_typed_like, state, state)
        return kept


def _typed_like(leaf, like):
    return leaf.astype(like.dtype) if getattr(leaf, "weak_type", False) else leaf


def measure(case, report, quick):
    count, steps, repeats = (8, 2, 1) if quick else (1024, case.steps, 31)
    repeats = 1 if case.suite == "craftax" else repeats  # One step of its own takes a minute.
    env_id, keywords = f"{case.suite}/{case.name}", case.keywords or {}
    try:
        suites.ids_of(case.suite)
    except jaxenvs.MissingExtraError:
        for name in filter(None, (env_id, case.native)):
            report.add(f"{name}, {count} envs", {case.suite: None}, over_peer=None)
        return None

    batches = {env_id: jaxenvs.make_vec(env_id, count, env_kwargs=keywords)}
    if case.native:
        batches[case.native] = jaxenvs.make_vec(case.native, count)
    peers = {f"{case.suite}'s {k}": v for k, v in case.peers(case.name, count, **keywords).items()}
    loops = {name: ours(envs) for name, envs in batches.items()} | peers
    space = batches[env_id].action_space
    runners = {name: Runner(loop, space, steps) for name, loop in loops.items()}
    # Craftax makes a world for every env on every step, whether or not it has ended.
    for name in batches if case.suite == "craftax" else runners:
        for _ in range(0 if quick else case.settling // steps):
            jax.block_until_ready(runners[name]())

    rates = side_by_side(runners, count * steps, repeats)
    for name in batches:
        shown = {one: rates[one] for one in (name, *peers)}
        report.add(f"{name}, {count} envs", shown, over_peer=ratio(rates, name, *peers))
    return ratio(rates, env_id, *peers)


def main():
    parser = arguments(__doc__)
    parser.add_argument("cases", nargs="*", help="suites, by default all")
    args = parser.parse_args()
    report, ratios = Report(args.json), []

    def run(case):
        ratios.append(measure(case, report, args.quick))

    run_cases({case.suite: functools.partial(run, case) for case in CASES}, args.cases)
    if found := list(filter(None, ratios)):
        mean = statistics.geometric_mean(found)
        report.add(f"{len(found)} imports", lowest=min(found), geometric_mean=mean)


if __name__ == "__main__":
    main()
