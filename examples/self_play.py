"""Connect Four from self-play alone: one network plays both sides, and learns by Q-learning.

python examples/self_play.py
python examples/self_play.py --video results/games.gif   # also film it against a random player

As in PQN (Gallici et al. 2024), many games at once and layer norm stand in for a replay buffer
and a target network. What one player wins the other loses, so a value changes sign at each move.
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxenvs
from jaxenvs import wrappers

HORIZON, MINIBATCHES = 16, 8
GAMMA, LAMBDA = 0.95, 0.7  # A discount makes a quick win better than a slow one.


class QNetwork(nn.Module):
    """From the board as one player sees it, the value to that player of each column."""

    @nn.compact
    def __call__(self, board: jax.Array) -> jax.Array:
        x = jax.lax.collapse(board, -3).astype(jnp.float32)
        for width in (256, 128):
            x = nn.relu(nn.LayerNorm()(nn.Dense(width)(x)))
        return nn.Dense(7, kernel_init=nn.initializers.zeros)(x)


def legal_values(params: Any, board: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, QNetwork().apply(params, board), -jnp.inf)


def of_mover(acting: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    """From arrays `[envs, 2, ...]`, the part of the player whose turn it is."""
    return [x[jnp.arange(len(x)), acting.argmax(-1)] for x in arrays]


def explore(params: Any, epsilon: float, key: jax.Array, ts: jaxenvs.VecTimeStep) -> Any:
    """The best column, or with the chance `epsilon` any open one. Also gives the best value."""
    board, mask = of_mover(ts.acting, ts.obs, ts.action_mask)
    values = legal_values(params, board, mask)
    whim_key, column_key = jax.random.split(key)
    at_random = jax.random.bernoulli(whim_key, epsilon, (len(board),))
    any_open = jax.random.categorical(column_key, jnp.where(mask, 0.0, -jnp.inf))
    column = jnp.where(at_random, any_open, values.argmax(-1))
    # Both players give an action, and only the mover's counts.
    return jnp.stack([column, column], axis=1), values.max(-1)


def lambda_returns(
    reward: jax.Array, done: jax.Array, value: jax.Array, last_value: jax.Array
) -> jax.Array:
    """Each move's return to its player. No game is truncated, so an ending has no future."""

    def back(later: Any, row: Any) -> Any:
        (next_return, next_value), (reward, done, value) = later, row
        to_opponent = LAMBDA * next_return + (1 - LAMBDA) * next_value
        result = reward - GAMMA * jnp.where(done, 0, to_opponent)
        return (result, value), result

    return jax.lax.scan(back, (last_value, last_value), (reward, done, value), reverse=True)[1]


def loss(params: Any, batch: Any) -> jax.Array:
    board, column, target = batch
    values = QNetwork().apply(params, board)
    return ((jnp.take_along_axis(values, column[:, None], 1)[:, 0] - target) ** 2).mean()


def train(key: jax.Array, game: jaxenvs.VecEnv, args: argparse.Namespace) -> Any:
    """One whole run. Gives the weights."""
    schedule = optax.linear_schedule(args.learning_rate, 0, args.updates * MINIBATCHES)
    optimizer = optax.adam(schedule)

    def learn(learner: Any, batch: Any) -> Any:
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    def keep(step: jaxenvs.Transition) -> Any:
        return *of_mover(step.acting, step.obs, step.action, step.reward), step.done, step.aux

    @jax.jit
    def update(learner: Any, start: Any, key: jax.Array) -> Any:
        rollout_key, last_key, shuffle_key = jax.random.split(key, 3)
        policy = functools.partial(explore, learner[0], args.epsilon)
        start, (board, column, reward, done, value) = jaxenvs.rollout(
            game, policy, start, rollout_key, HORIZON, has_aux=True, keep=keep
        )
        target = lambda_returns(reward, done, value, last_value=policy(last_key, start[1])[1])

        order = jax.random.permutation(shuffle_key, target.size).reshape(MINIBATCHES, -1)
        batches = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[order], (board, column, target))
        return jax.lax.scan(learn, learner, batches)[0], start

    init_key, reset_key, train_key = jax.random.split(key, 3)
    start = game.reset(reset_key)
    params = QNetwork().init(init_key, start[1].obs)
    learner = params, optimizer.init(params)
    for update_key in tqdm(jax.random.split(train_key, args.updates), unit="update"):
        learner, start = jax.block_until_ready(update(learner, start, update_key))
    game.raise_faults(start[0])
    return learner[0]


def against_random(
    key: jax.Array, params: Any, game: jaxenvs.VecEnv, seat: str, games: int, video: Path | None
) -> np.ndarray:
    """Each game's result for the network: 1, 0 or -1."""

    def best(key: jax.Array, ts: jaxenvs.VecTimeStep) -> jax.Array:
        return legal_values(params, ts.obs, ts.action_mask).argmax(-1)

    envs = wrappers.Versus(game, jaxenvs.random_policy(game), agent=seat)
    result = jaxenvs.evaluate(envs, best, key, games, video=video, fps=2, progress=False)
    return np.asarray(result.returns)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1_000_000, help="moves to learn from")
    parser.add_argument("--num-envs", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--epsilon", type=float, default=0.3, help="the share of random moves")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--games", type=int, default=2000, help="games to score on, in each seat")
    parser.add_argument("--video", type=Path, help="a .gif or .mp4 of games as the first player")
    args = parser.parse_args()
    if min(args.steps, args.num_envs, args.games) < 1:
        parser.error("--steps, --num-envs and --games must be at least 1")
    if not 0 <= args.epsilon <= 1:
        parser.error("--epsilon must be from 0 to 1")
    args.updates = -(-args.steps // (args.num_envs * HORIZON))
    return args


def main() -> None:
    args, started = parse_arguments(), time.perf_counter()
    train_key, *test_keys = jax.random.split(jax.random.key(args.seed), 3)
    game = jaxenvs.make_vec("ConnectFour-v0", args.num_envs)
    params = train(train_key, game, args)

    for seat, key, video in zip(game.agents, test_keys, (args.video, None), strict=True):
        results = against_random(key, params, game, seat, args.games, video)
        won, drew, lost = ((results == result).mean() for result in (1, 0, -1))
        print(
            f"as {seat}: won {won:.1%}, drew {drew:.1%} and lost {lost:.1%} "
            f"of {len(results)} games against a random player"
        )
    print(f"{time.perf_counter() - started:.0f} s with compiling.")


if __name__ == "__main__":
    try:
        main()
    except jaxenvs.Error as error:
        sys.exit(str(error))
