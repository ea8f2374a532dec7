"""Prioritised level replay (Jiang et al. 2021) against plain randomisation, on PointMaze.

A level is a maze. The same PPO learner trains twice, for the same steps, on one set of mazes: once
drawing them uniformly, and once favouring those where its value estimates were most wrong. Both
are scored on mazes from outside that set.

python examples/curriculum.py
python examples/curriculum.py --seeds 1 --temperature 0.3     # favour the top ranks more
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

import jaxenvs

ENV, METHODS = "PointMaze-v0", ("plain randomisation", "prioritised replay")
SPEED, TIME_LIMIT = 0.9, 64  # A fast point makes the episodes short.
VIEW = 3  # How many blocks the learner sees in each direction.
NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES = 128, 32, 2, 8
GAMMA, GAE_LAMBDA, CLIP, LEARNING_RATE = 0.97, 0.9, 0.2, 3e-3


class Levels(NamedTuple):
    """What is known of each training maze."""

    score: jax.Array  # The mean absolute GAE of its latest episode.
    age: jax.Array  # The episodes that have ended since that one.
    seen: jax.Array

    def probabilities(self, temperature: float, staleness: float) -> jax.Array:
        """The chance that each is played next."""
        rank = 1 + jnp.argsort(jnp.argsort(jnp.where(self.seen, -self.score, jnp.inf)))
        by_score = shares(self.seen * rank ** (-1 / temperature))
        by_age = shares(self.seen * (1.0 + self.age))  # An old score says little about the policy.
        replay = (1 - staleness) * by_score + staleness * by_age
        # A replay is as likely as the share of mazes seen. The others are equally likely.
        return jnp.where(self.seen, self.seen.mean() * replay, 1 / len(self.seen))

    def after(self, level: jax.Array, ended: jax.Array, score: jax.Array) -> "Levels":
        """Take in one step of the batch, in which the episodes of some envs ended."""
        count = jnp.zeros_like(self.age).at[level].add(ended.astype(int))
        total = jnp.zeros_like(self.score).at[level].add(jnp.where(ended, score, 0))
        return Levels(
            score=jnp.where(count > 0, total / jnp.maximum(count, 1), self.score),
            age=jnp.where(count > 0, 0, self.age + ended.sum()),
            seen=self.seen | (count > 0),
        )


def shares(weights: jax.Array) -> jax.Array:
    return weights / jnp.maximum(weights.sum(), 1e-9)


def features(obs: dict[str, jax.Array]) -> jax.Array:
    """One env's observation as seen from the point, so that a lesson holds in other mazes."""
    position, velocity, walls = jnp.split(obs["observation"], [2, 4])
    side = round(len(walls) ** 0.5)
    walls = jnp.pad(walls.reshape(side, side), VIEW, constant_values=1)
    near = jax.lax.dynamic_slice(walls, position.astype(int), (2 * VIEW + 1,) * 2)
    to_goal = obs["desired_goal"] - position
    parts = near.ravel() - 0.5, 2 * (position % 1) - 1, velocity, to_goal / 2, jnp.tanh(to_goal)
    return jnp.concatenate(parts)


class Agent(nn.Module):
    """The mean and deviation of the action, and the value of the observation."""

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        outputs = nn.Dense(3, kernel_init=nn.initializers.normal(0.01))(x)
        log_std = self.param("log_std", nn.initializers.zeros, (2,))
        return outputs[..., :2], jnp.exp(log_std), outputs[..., 2]


def log_prob(action: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(action, mean, std).sum(-1)


def act(params: Any, key: jax.Array, ts: jaxenvs.VecTimeStep) -> jax.Array:
    mean, std, _ = Agent().apply(params, ts.obs)
    return mean + std * jax.random.normal(key, mean.shape)


def loss(params: Any, batch: Any) -> jax.Array:
    obs, action, old_log_prob, advantage, target = batch
    mean, std, value = Agent().apply(params, obs)
    ratio = jnp.exp(log_prob(action, mean, std) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    return ((value - target) ** 2 - gain).mean()


def estimate_advantages(
    traj: jaxenvs.Transition, value: jax.Array, next_value: jax.Array
) -> jax.Array:
    """GAE, for a reward of 1 at the goal and 0 elsewhere: the env's own, plus 1."""
    surprise = traj.reward + 1 + GAMMA * jnp.where(traj.terminated, 0, next_value) - value

    def back(later: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
        surprise, done = row
        advantage = surprise + GAMMA * GAE_LAMBDA * jnp.where(done, 0, later)
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(value[0]), (surprise, traj.done), reverse=True)[1]


def split_mazes(args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """The training mazes and the held-out ones. Small mazes often repeat, so copies are dropped."""
    maze, wanted = jaxenvs.make(ENV, size=args.size), args.levels + args.held_out
    dug = jax.jit(jax.vmap(maze.dig))(jax.random.split(jax.random.key(0), 8 * wanted))
    distinct = np.random.default_rng(0).permutation(np.unique(dug, axis=0))
    if len(distinct) < wanted:
        sys.exit(
            f"Found {len(distinct)} distinct mazes, but --levels and --held-out need {wanted}. "
            "Lower them, or raise --size."
        )
    return distinct[: args.levels], distinct[args.levels : wanted]


def make_envs(count: int, args: argparse.Namespace, **options: Any) -> jaxenvs.VecEnv:
    envs = jaxenvs.make_vec(
        ENV, count, size=args.size, speed=SPEED, max_episode_steps=TIME_LIMIT, **options
    )
    return jaxenvs.wrappers.ClipAction(jaxenvs.wrappers.TransformObservation(envs, features))


def train(
    key: jax.Array,
    prioritise: jax.Array,
    envs: jaxenvs.VecEnv,
    mazes: jax.Array,
    test: Callable[[Any], jax.Array],
    args: argparse.Namespace,
    report: Callable[[], None],
) -> tuple[Any, jax.Array]:
    """One whole run. Gives the state of the envs, and what `test` gave before and along the way."""
    updates = args.tests * args.updates_per_test
    schedule = optax.linear_schedule(LEARNING_RATE, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(schedule, eps=1e-5))

    def play(params: Any, start: Any, inputs: Any) -> Any:
        (state, ts, level), (key, next_level) = start, inputs
        action = act(params, key, ts)
        state, stepped = envs.step(state, action)
        # In place of an autoreset, so that each new episode is in a maze of our choice.
        state, next_ts = envs.reset_where(state, stepped.done, fields={"walls": mazes[next_level]})
        start = state, next_ts, jnp.where(stepped.done, next_level, level)
        return start, (jaxenvs.Transition.between(ts, action, stepped), level)

    def record(tally: Any, row: Any) -> Any:
        (levels, total), (level, advantage, done, length) = tally, row
        total += jnp.abs(advantage)  # Kept between updates, as an episode can span several.
        return (levels.after(level, done, total / length), jnp.where(done, 0, total)), None

    def learn(learner: Any, batch: Any) -> Any:
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    def update(loop: Any, key: jax.Array) -> Any:
        (params, optimizer_state), start, tally = loop
        level_key, play_key, shuffle_key = jax.random.split(key, 3)

        # The one difference between the two methods.
        chances = tally[0].probabilities(args.temperature, args.staleness)
        chances = jnp.where(prioritise, chances, 1 / len(mazes))

        next_levels = jax.random.choice(level_key, len(mazes), (HORIZON, NUM_ENVS), p=chances)
        inputs = jax.random.split(play_key, HORIZON), next_levels
        start, (traj, level) = jax.lax.scan(functools.partial(play, params), start, inputs)
        mean, std, value = Agent().apply(params, traj.obs)
        advantage = estimate_advantages(traj, value, Agent().apply(params, traj.next_obs)[2])
        tally, _ = jax.lax.scan(record, tally, (level, advantage, traj.done, traj.episode_length))

        data = traj.obs, traj.action, log_prob(traj.action, mean, std), advantage, advantage + value
        rows = jnp.broadcast_to(jnp.arange(value.size), (EPOCHS, value.size))
        order = jax.random.permutation(shuffle_key, rows, axis=1, independent=True)
        order = order.reshape(EPOCHS * MINIBATCHES, -1)
        batches = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[order], data)
        learner, _ = jax.lax.scan(learn, (params, optimizer_state), batches)
        return (learner, start, tally), None

    def stage(loop: Any, keys: jax.Array) -> Any:
        loop, _ = jax.lax.scan(update, loop, keys)
        jax.debug.callback(report)
        return loop, test(loop[0][0])

    init_key, level_key, reset_key, train_key = jax.random.split(key, 4)
    level = jax.random.randint(level_key, (NUM_ENVS,), 0, len(mazes))
    state, ts = envs.reset(reset_key, fields={"walls": mazes[level]})
    params = Agent().init(init_key, ts.obs)
    levels = Levels(*(jnp.zeros(len(mazes), dtype) for dtype in (float, int, bool)))
    loop = (params, optimizer.init(params)), (state, ts, level), (levels, jnp.zeros(NUM_ENVS))
    keys = jax.random.split(train_key, (args.tests, args.updates_per_test))
    (_, (state, _, _), _), curve = jax.lax.scan(stage, loop, keys)
    return state, jnp.append(test(params), curve)


def success_rate(params: Any, envs: jaxenvs.VecEnv, args: argparse.Namespace) -> jax.Array:
    """Every test has the same starts and goals. Actions are drawn, as in training."""
    policy, episodes = functools.partial(act, params), args.episodes * envs.num_envs
    return jaxenvs.evaluate(envs, policy, jax.random.key(0), episodes).info["is_success"].mean()


def save_curves(curves: dict[str, np.ndarray], args: argparse.Namespace) -> None:
    steps = np.arange(args.tests + 1) * args.updates_per_test * NUM_ENVS * HORIZON
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for index, (method, runs) in enumerate(curves.items()):
        axes.plot(steps, runs.T, color=f"C{index}", alpha=0.3, linewidth=0.8)
        axes.plot(steps, runs.mean(0), color=f"C{index}", label=method)
    axes.set(title=f"PPO on {ENV}: each seed, and their mean", xlabel="env steps")
    axes.set(ylabel=f"success rate on {args.held_out} held-out mazes", ylim=(0, 1))
    axes.legend(loc="lower right")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", type=int, default=4, help="rooms along each side of a maze")
    parser.add_argument("--levels", type=int, default=1000, help="mazes to train on")
    parser.add_argument("--held-out", type=int, default=256, help="other mazes to score on")
    parser.add_argument("--episodes", type=int, default=4, help="in each held-out maze, per test")
    parser.add_argument("--steps", type=int, default=1_200_000, help="env steps for each run")
    parser.add_argument("--tests", type=int, default=10, help="how often to score in a run")
    parser.add_argument("--temperature", type=float, default=1.0, help="lower favours top ranks")
    parser.add_argument("--staleness", type=float, default=0.3, help="share of replays by age")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs of each method")
    parser.add_argument("--plot", type=Path, default=Path("results/curriculum.png"))
    args = parser.parse_args()
    for name in ("levels", "held_out", "episodes", "steps", "tests", "seeds"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if not (args.temperature > 0 and 0 <= args.staleness <= 1):
        parser.error("--temperature must be above 0, and --staleness from 0 to 1")
    args.updates_per_test = -(-args.steps // (args.tests * NUM_ENVS * HORIZON))
    return args


def main() -> None:
    args, started = parse_arguments(), time.perf_counter()
    training, held_out = split_mazes(args)
    mazes, seeds = jnp.asarray(training), range(args.seed, args.seed + args.seeds)
    # fields= can replace only what randomize draws. Here it does so in every episode.
    draw = lambda key: {"walls": jax.random.choice(key, mazes)}  # noqa: E731
    envs = make_envs(NUM_ENVS, args, randomize=draw, autoreset=False)
    test_envs = make_envs(args.held_out, args, per_env={"walls": held_out})
    test = functools.partial(success_rate, envs=test_envs, args=args)

    curves = {method: np.zeros((args.seeds, args.tests + 1)) for method in METHODS}
    with tqdm(total=len(METHODS) * args.seeds * args.tests, unit="test", desc=ENV) as bar:

        def report() -> None:
            bar.update()

        run = jax.jit(
            functools.partial(train, envs=envs, mazes=mazes, test=test, args=args, report=report)
        )
        for row, seed in enumerate(seeds):
            for method, prioritise in zip(METHODS, (False, True), strict=True):
                state, curves[method][row] = run(jax.random.key(seed), prioritise)
                envs.raise_faults(state)

    save_curves(curves, args)
    for method, runs in curves.items():
        for seed, curve in zip(seeds, runs, strict=True):
            print(f"{method}, seed {seed}: held-out success {curve[0]:.3f} -> {curve[-1]:.3f}")
    print(f"{time.perf_counter() - started:.0f} s with compiling. Learning curves: {args.plot}")


if __name__ == "__main__":
    try:
        main()
    except jaxenvs.Error as error:
        sys.exit(str(error))
