"""Atari in agent steps a second: against ale-py and EnvPool, mixed, paused, and saved.

Every side keeps the observations of all its steps.
"""

import functools
import importlib
import runpy
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from harness import Report, arguments, ratio, run_cases, serial_share, side_by_side

import jaxenvs

GAMES = ("pong", "breakout", "ms_pacman", "seaquest")
EXAMPLE = Path(__file__).parent.parent / "examples" / "atari_multigame.py"

# Every side does this same work.
SHARED = {
    "stack_num": 4,
    "img_height": 84,
    "img_width": 84,
    "noop_max": 30,
    "use_fire_reset": True,
    "repeat_action_probability": 0.25,
    "episodic_life": False,
}
ALE = SHARED | {"frameskip": 4, "grayscale": True, "maxpool": True, "reward_clipping": False}
ENVPOOL = SHARED | {"frame_skip": 4, "gray_scale": True, "reward_clip": False}


def make(games, copies):
    return jaxenvs.make_vec(games, copies, backend="ale", **ALE)


def random_actions(envs, steps):
    counts = envs.action_mask.sum(axis=1)
    return np.random.default_rng(0).integers(counts, size=(steps, envs.num_envs), dtype=np.int32)


class Player:
    """Runs compiled loops on one batch, each from where the last one stopped."""

    def __init__(self, envs):
        self.envs, self.now = envs, envs.reset(jax.random.key(0))

    def loop(self, advance):
        advance = jax.jit(advance)

        def run():
            self.now, kept = advance(*self.now)
            return kept

        return run

    def scan(self, actions, active=None, keeps=True):
        def step(now, action):
            now = self.envs.step(now[0], action, active=active)
            return now, now[1].obs if keeps else now[1].reward

        return self.loop(lambda *now: jax.lax.scan(step, now, actions))

    def scan_of_states(self, actions):
        """A carried time step costs two more copies of the observations, which no peer makes."""

        def step(state, action):
            state, ts = self.envs.step(state, action)
            return state, ts.obs

        def advance(state, ts):
            state, kept = jax.lax.scan(step, state, actions)
            return (state, ts), kept

        return self.loop(advance)


def ale_pools(games, copies, actions):
    """One `AtariVectorEnv` for each game, stepped in turn."""
    pools = [AtariVectorEnv(game, copies, **ALE) for game in games]
    for pool in pools:
        pool.reset(seed=0)

    def run():
        steps = actions.reshape(len(actions), len(pools), copies)
        return [pool.step(row)[0] for rows in steps for pool, row in zip(pools, rows, strict=True)]

    return run


def envpool_of(game, actions):
    """EnvPool stepped from Python, and through its own XLA call."""
    try:
        envpool = importlib.import_module("envpool")
    except ImportError:
        return {"EnvPool": None, "EnvPool, in scan": None}
    name = f"{game.title().replace('_', '')}-v5"
    options = ENVPOOL | {"num_envs": actions.shape[1], "seed": 0}
    pool, other = (envpool.make(name, "gymnasium", **options) for _ in range(2))
    pool.reset(), other.reset()
    handle, _, _, xla_step = other.xla()

    def step(handle, row):
        handle, (obs, *_) = xla_step(handle, row)
        return handle, obs

    scan = jax.jit(lambda handle: jax.lax.scan(step, handle, actions))
    return {
        "EnvPool": lambda: [pool.step(row)[0] for row in actions],
        "EnvPool, in scan": lambda other=other: scan(handle),  # The handle does not keep it alive.
    }


def against_pools(report, games, count, steps, repeats):
    ratios, envpool = [], ("EnvPool", "EnvPool, in scan")
    for game in games:
        with make(game, count) as envs:
            actions = random_actions(envs, steps)
            contenders = {  # Each has envs of its own, so that all reach the ends of games alike.
                "jaxenvs, in scan": Player(envs).scan(actions),
                "ale-py": ale_pools([game], count, actions),
                **envpool_of(game, actions),
            }
            rates = side_by_side(contenders, actions.size, repeats)
        own = {
            "over_ale_py": ratio(rates, "jaxenvs, in scan", "ale-py"),
            "over_envpool": ratio(rates, "jaxenvs, in scan", *envpool),
        }
        report.add(f"{game}, {count} envs", rates, **own)
        ratios.append(own)
    means = {
        name: own[name] and statistics.geometric_mean(one[name] for one in ratios) for name in own
    }
    report.add(f"The geometric mean of {len(games)} games, {count} envs", **means)


def saving(report, player, steps, repeats):
    envs, actions = player.envs, random_actions(player.envs, steps)
    others = np.roll(np.arange(envs.num_envs), 1)

    def move(now, _):
        return envs.restore(now[0], jaxenvs.take(envs.snapshot(now[0]), others)), None

    def move_eagerly():
        for _ in range(steps):
            player.now, _ = move(player.now, None)
        return player.now

    contenders = {
        "step": player.scan(actions),
        "snapshot and restore": player.loop(lambda *now: jax.lax.scan(move, now, length=steps)),
        "the same, outside jit": move_eagerly,
    }
    rates = side_by_side(contenders, actions.size, repeats)
    report.add(
        f"Saving {envs.num_envs} Pongs",
        rates,
        time_in_steps=ratio(rates, "step", "snapshot and restore"),
        time_in_steps_outside_jit=ratio(rates, "step", "the same, outside jit"),
    )


def resetting(report, player, _, repeats):
    def reset():
        player.now = player.envs.reset(jax.random.key(1))
        return player.now

    seconds = 1 / side_by_side({"reset": reset}, 1, repeats)["reset"]["median"]
    report.add(f"Another reset of {player.envs.num_envs} Pongs", seconds=seconds)


def main_process(report, player, steps, repeats):
    count, actions = player.envs.num_envs, random_actions(player.envs, steps)
    peer = ale_pools(["pong"], count, actions)
    keep = jax.jit(functools.partial(jax.lax.scan, lambda obs, _: (obs, obs), length=steps))
    loops = {
        "keeping the observations": player.scan(actions),
        "not keeping them": player.scan(actions, keeps=False),  # As with an accelerator.
        "keeping them, and carrying no time step": player.scan_of_states(actions),
        "only keeping them, with no env": functools.partial(keep, player.now[1].obs),
    }
    for name, loop in loops.items():
        share = serial_share(loop, peer, steps, repeats)
        report.add(f"The main process in {steps} steps of {count} Pongs, {name}", **share)


def pausing(report, player, steps, repeats):
    actions = random_actions(player.envs, steps)
    half = np.arange(player.envs.num_envs) % 2 == 0
    contenders = {"all active": player.scan(actions), "half paused": player.scan(actions, half)}
    rates = side_by_side(contenders, steps, repeats)
    report.add(
        f"Pong, {len(half)} envs, in calls of step",
        rates,
        time_with_half_paused=ratio(rates, "all active", "half paused"),
    )


def with_a_network(report, player, steps, repeats):
    envs, count = player.envs, player.envs.num_envs
    network, key = runpy.run_path(str(EXAMPLE))["Network"](), jax.random.key(1)
    legal = jnp.asarray(envs.action_mask[0])
    params = jax.jit(network.init)(key, player.now[1].obs, legal[None])

    def act(key, obs):
        return jax.random.categorical(key, network.apply(params, obs, legal[None])[0])

    def in_groups(groups):
        policy, keep = lambda key, ts: act(key, ts.obs), lambda step: step.obs
        return player.loop(
            lambda *now: jaxenvs.rollout(envs, policy, now, key, steps, keep=keep, groups=groups)
        )

    pool, compiled = AtariVectorEnv("pong", count, **ALE), jax.jit(act)
    last, keys = pool.reset(seed=0)[0], list(jax.random.split(key, steps))

    def from_python():
        nonlocal last
        return [last := pool.step(np.asarray(compiled(one, last)))[0] for one in keys]

    contenders = {"groups=2": in_groups(2), "groups=1": in_groups(1), "ale-py": from_python}
    rates = side_by_side(contenders, steps * count, repeats)
    report.add(
        f"Pong, {count} envs, with the example's network",
        rates,
        gain_from_groups=ratio(rates, "groups=2", "groups=1"),
        over_ale_py=ratio(rates, "groups=2", "ale-py"),
    )


def four_games(report, copies, steps, repeats):
    with make(GAMES, copies) as envs:
        actions = random_actions(envs, steps)
        contenders = {
            "jaxenvs, in scan": Player(envs).scan(actions),
            "ale-py, four pools in turn": ale_pools(GAMES, copies, actions),
        }
        rates = side_by_side(contenders, actions.size, repeats)
    report.add(f"Four games, {copies} envs each", rates, over_ale_py=ratio(rates, *contenders))


def many_envs(report, count, steps):
    began = time.perf_counter()
    with make("pong", count) as envs:
        player = Player(envs)
        jax.block_until_ready(player.now)
        seconds = time.perf_counter() - began
        rates = side_by_side(
            {"jaxenvs": player.scan(random_actions(envs, steps))}, steps * count, 3
        )
        all_stepped = bool((player.now[1].episode_length == 4 * steps).all())
    began = time.perf_counter()
    AtariVectorEnv("pong", count, **ALE).reset(seed=0)
    report.add(
        f"Starting {count} Pongs",
        rates,
        seconds_to_start=seconds,
        seconds_for_ale_py=time.perf_counter() - began,
        all_stepped=all_stepped,
    )


def on_pong(report, count, steps, repeats, *cases):
    with make("pong", count) as envs:
        player = Player(envs)
        for case in cases:
            case(report, player, steps, repeats)


def main():
    parser = arguments(__doc__)
    parser.add_argument("cases", nargs="*", help="by default all")
    parser.add_argument(
        "--many", type=int, default=256, help="envs in the last, slowest case; 0 leaves it out"
    )
    parser.add_argument("--games", nargs="+", help="ROM names, for the cases with both pools")
    args = parser.parse_args()
    report, call = Report(args.json), functools.partial
    few, more = [(2, 3, 1)] * 2 if args.quick else ((16, 100, 9), (64, 32, 7))
    games = args.games or GAMES[: 1 if args.quick else None]
    cases = {
        "pools-16": call(against_pools, report, games, *few),
        "pools-64": call(against_pools, report, games, *more),
        "pong-16": call(on_pong, report, *few, pausing, saving),
        "pong-64": call(on_pong, report, *more, main_process, saving, resetting),
        "network": call(on_pong, report, *more, with_a_network),
        "four-games": call(four_games, report, max(1, few[0] // 4), *few[1:]),
    }
    if args.many:
        cases["start"] = call(many_envs, report, 3 if args.quick else args.many, min(few[1], 8))
    run_cases(cases, args.cases)


if __name__ == "__main__":
    main()
