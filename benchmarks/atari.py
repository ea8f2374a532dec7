"""Atari in agent steps a second: against ale-py and EnvPool, mixed, paused, and overlapped."""

import importlib
import runpy
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from harness import Report, arguments, ratio, side_by_side

import jaxenvs

GAMES = ("pong", "breakout", "space_invaders", "seaquest")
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
            self.now = advance(*self.now)
            return self.now

        return run

    def scan(self, actions, active=None):
        def step(now, action):
            return self.envs.step(now[0], action, active=active), None

        return self.loop(lambda *now: jax.lax.scan(step, now, actions)[0])


def ale_pools(games, copies, actions):
    """One `AtariVectorEnv` for each game, stepped in turn."""
    pools = [AtariVectorEnv(game, copies, **ALE) for game in games]
    for pool in pools:
        pool.reset(seed=0)

    def run():
        for rows in actions.reshape(len(actions), len(pools), copies):
            for pool, row in zip(pools, rows, strict=True):
                pool.step(row)

    return run


def envpool_pong(actions):
    """EnvPool stepped from Python, and through its own XLA call."""
    try:
        envpool = importlib.import_module("envpool")
    except ImportError:
        return {"EnvPool": None, "EnvPool, in scan": None}
    pool = envpool.make("Pong-v5", "gymnasium", num_envs=actions.shape[1], seed=0, **ENVPOOL)
    pool.reset()
    handle, _, _, xla_step = pool.xla()

    def run():
        for row in actions:
            pool.step(row)

    scan = jax.jit(lambda h: jax.lax.scan(lambda h, row: (xla_step(h, row)[0], None), h, actions))
    return {"EnvPool": run, "EnvPool, in scan": lambda: scan(handle)}


def one_game(report, player, steps, repeats):
    actions = random_actions(player.envs, steps)
    count = player.envs.num_envs
    contenders = {
        "jaxenvs, in scan": player.scan(actions),
        "ale-py": ale_pools(["pong"], count, actions),
        **envpool_pong(actions),
    }
    rates = side_by_side(contenders, actions.size, repeats)
    report.add(
        f"Pong, {count} envs",
        rates,
        over_ale_py=ratio(rates, "jaxenvs, in scan", "ale-py"),
        over_envpool=ratio(rates, "jaxenvs, in scan", "EnvPool", "EnvPool, in scan"),
    )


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


def overlap(report, player, steps, repeats):
    envs, count = player.envs, player.envs.num_envs
    network, masks = runpy.run_path(str(EXAMPLE))["Network"](), jnp.asarray(envs.action_mask)
    params = jax.jit(network.init)(jax.random.key(0), player.now[1].obs, masks)
    keys = jax.random.split(jax.random.key(1), 2 * steps - 1)

    def act(key, ts, env_ids):
        return jax.random.categorical(key, network.apply(params, ts.obs, masks[env_ids])[0])

    def in_turn(*now):
        def step(now, key):
            return envs.step(now[0], act(key, now[1], everyone)), None

        return jax.lax.scan(step, now, keys[:steps])[0]

    def overlapped(state, ts):
        def half_step(state, key):
            state, ts, env_ids = envs.recv(state, count // 2)
            return envs.send(state, act(key, ts, env_ids), env_ids), None

        state = envs.send(state, act(keys[0], ts, everyone), everyone)
        return envs.recv(jax.lax.scan(half_step, state, keys[1:])[0], count)[:2]

    everyone = np.arange(count)
    contenders = {"step": player.loop(in_turn), "send and recv": player.loop(overlapped)}
    rates = side_by_side(contenders, steps * count, repeats)
    report.add(
        f"Pong, {count} envs, with the example's network",
        rates,
        gain_from_overlap=ratio(rates, "send and recv", "step"),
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
    report.add(f"Pong, {count} envs", rates, seconds_to_start=seconds, all_stepped=all_stepped)


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "--many", type=int, default=256, help="envs in the last, slowest case; 0 leaves it out"
    )
    args = parser.parse_args()
    report = Report(args.json)
    count, steps, repeats = (2, 3, 1) if args.quick else (16, 100, 7)
    with make("pong", count) as envs:
        player = Player(envs)
        for case in (one_game, pausing, overlap):
            case(report, player, steps, repeats)
    four_games(report, max(1, count // 4), steps, repeats)
    if args.many:
        many_envs(report, 3 if args.quick else args.many, min(steps, 8))


if __name__ == "__main__":
    main()
