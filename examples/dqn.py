"""Double DQN (van Hasselt et al. 2016) with n-step returns and prioritised replay.

python examples/dqn.py                                       # CartPole
python examples/dqn.py --env ALE/Pong-v5 --steps 10000000    # the network of Mnih et al. 2015
python examples/dqn.py --checkpoint run                      # run it again to resume
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization
from gymnasium.spaces import Discrete
from tqdm import tqdm

import jaxenvs
from jaxenvs import replay, wrappers

# Periods count turns. In a turn every env takes a step, and the network is updated once.
VECTORS = {"steps": 400_000, "num_envs": 8, "capacity": 200_000, "warmup": 2_000}
VECTORS |= {"batch_size": 64, "learning_rate": 1e-3, "target_period": 100, "exploration": 40_000}
ATARI = {"steps": 10_000_000, "num_envs": 8, "capacity": 1_000_000, "warmup": 10_000}
ATARI |= {"batch_size": 32, "learning_rate": 1e-4, "target_period": 1_000, "exploration": 1_000_000}
VECTORS["save_period"], ATARI["save_period"] = 10_000, 50_000
N_STEP, GAMMA, ALPHA, LEAST_EPSILON = 3, 0.99, 0.6, 0.01


class QNetwork(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        if obs.ndim == 2:
            x = nn.relu(nn.Dense(128)(nn.relu(nn.Dense(128)(obs))))
        else:
            x = jnp.moveaxis(obs, 1, -1).astype(jnp.float32) / 255  # The frames are the channels.
            for features, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
                x = nn.relu(nn.Conv(features, (size, size), stride, "VALID")(x))
            x = nn.relu(nn.Dense(512)(x.reshape(len(x), -1)))
        return nn.Dense(self.actions)(x)


class Run(NamedTuple):
    params: Any
    target: Any
    optimizer: Any
    stored: replay.ReplayState
    start: Any


def loss(params: Any, target: Any, network: QNetwork, batch: replay.Sample) -> Any:
    """The network picks the next action and the target values it. Also gives the TD errors."""

    def value(params: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(network.apply(params, obs), action[:, None], 1)[:, 0]

    best = network.apply(params, batch.next_obs).argmax(-1)
    goal = batch.reward + batch.discount * value(target, batch.next_obs, best)
    error = value(params, batch.obs, batch.action) - goal
    return (batch.weight * optax.huber_loss(error)).mean(), error


def save(folder: Path, turn: int, run: Run, envs: jaxenvs.VecEnv, buffer: replay.Buffer) -> None:
    saved = {
        "learner": serialization.to_state_dict(run[:3]),
        "buffer": buffer.state_dict(run.stored),
        "envs": envs.state_dict(*run.start),
    }
    # Or Orbax would copy the buffer first.
    handler = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    ocp.type_handlers.register_type_handler(np.ndarray, handler, override=True)
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as kept:
        kept.save(turn, args=ocp.args.StandardSave(saved))


def resume(folder: Path, learner: Any, envs: jaxenvs.VecEnv, buffer: replay.Buffer) -> Any:
    """The latest saved turn and the parts of its run, or None."""
    with ocp.CheckpointManager(folder) as kept:
        if (turn := kept.latest_step()) is None:
            return None
        saved = kept.restore(turn, args=ocp.args.StandardRestore())
    print(f"Resuming at step {turn * envs.num_envs:,}.")
    learner = serialization.from_state_dict(learner, saved["learner"])
    # Native envs and Atari games go on exactly. A Gymnasium env must start a new episode.
    start = envs.load_state_dict(saved["envs"], restart_episodes=not envs.capabilities.can_snapshot)
    return turn, learner, buffer.load_state_dict(saved["buffer"]), start


def train(key: jax.Array, envs: jaxenvs.VecEnv, network: QNetwork, args: Any) -> Any:
    buffer = replay.Buffer(envs, args.capacity, n_step=N_STEP, gamma=GAMMA, alpha=ALPHA)
    print(f"The buffer takes {buffer.nbytes / 1e9:.2f} GB for {buffer.capacity:,} rows.")
    turns, warmup = (-(-steps // envs.num_envs) for steps in (args.steps, args.warmup))
    optimizer = optax.adam(optax.linear_schedule(args.learning_rate, 0, turns), eps=1.5e-4)
    epsilon = optax.linear_schedule(1, LEAST_EPSILON, max(args.exploration // envs.num_envs, 1))

    def take_turn(run: Run, turn: jax.Array, learns: bool) -> tuple[Run, Any]:
        coin_key, action_key, sample_key = jax.random.split(jax.random.fold_in(key, turn), 3)
        state, ts = run.start
        explores = jax.random.bernoulli(coin_key, epsilon(turn), ts.first.shape)
        greedy = network.apply(run.params, ts.obs).argmax(-1)
        action = jnp.where(explores, jaxenvs.sample(envs.action_space, action_key), greedy)
        state, next_ts = envs.step(state, action)
        stored = buffer.add(run.stored, jaxenvs.Transition.between(ts, action, next_ts))
        run = run._replace(stored=stored, start=(state, next_ts))
        if learns:
            batch = buffer.sample(stored, sample_key, args.batch_size, 0.4 + 0.6 * turn / turns)
            grads, error = jax.grad(loss, has_aux=True)(run.params, run.target, network, batch)
            changes, optimizer_state = optimizer.update(grads, run.optimizer)
            params = optax.apply_updates(run.params, changes)
            target = optax.periodic_update(params, run.target, turn, args.target_period)
            stored = buffer.update_priorities(stored, batch.index, abs(error) + 1e-3)
            run = Run(params, target, optimizer_state, stored, run.start)
        return run, (next_ts.episode_return, next_ts.episode_done)

    # With the run donated, the buffer is changed in place.
    @functools.partial(jax.jit, donate_argnums=0, static_argnums=2)
    def take_turns(run: Run, turns: jax.Array, learns: bool) -> tuple[Run, jax.Array]:
        turn = functools.partial(take_turn, learns=learns)
        run, (returns, done) = (
            jax.lax.scan(turn, run, turns) if len(turns) > 1 else turn(run, turns[0])
        )
        return run, returns.mean(where=done)

    key, reset_key, init_key = jax.random.split(key, 3)
    start = envs.reset(reset_key)
    params = network.init(init_key, start[1].obs)
    learner = params, params, optimizer.init(params)
    resumed = args.checkpoint and resume(args.checkpoint, learner, envs, buffer)
    saved_at, learner, stored, start = resumed or (0, learner, buffer.init(), start)
    # Arrays that are donated together must not be one array.
    learner, start = jax.tree.map(jnp.copy, (learner, start))
    run = Run(*learner, stored, start)
    # On a CPU, XLA is many times slower at a convolution's gradient inside a loop.
    length = 250 if start[1].obs.ndim == 2 else 1
    total, initial = turns * envs.num_envs, saved_at * envs.num_envs
    with tqdm(total=total, initial=initial, unit="step", desc=args.env) as bar:
        for first in range(saved_at, turns, length):
            chunk = jnp.arange(first, end := min(first + length, turns))
            run, mean = take_turns(run, chunk, first >= warmup)
            if not jnp.isnan(mean):  # Some episode ended.
                bar.set_postfix(mean_return=f"{mean:.1f}", refresh=False)
            bar.update(len(chunk) * envs.num_envs)
            if args.checkpoint and (end >= saved_at + args.save_period or end == turns):
                save(args.checkpoint, saved_at := end, run, envs, buffer)
    envs.raise_faults(run.start[0])
    return run.params


def make_envs(args: Any) -> jaxenvs.VecEnv:
    if args.env.startswith("ALE/"):
        return jaxenvs.make_vec(args.env, args.num_envs, episodic_life=True, reward_clipping=True)
    envs = wrappers.FlattenObservation(jaxenvs.make_vec(args.env, args.num_envs))
    space = envs.single_action_space
    if not isinstance(space, Discrete) or space.start != 0:
        sys.exit(f"DQN takes Discrete actions from 0, not {space}. See examples/sac.py.")
    return envs


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, help="fresh episodes to score on; 0 for none")
    parser.add_argument(
        "--checkpoint", type=lambda text: Path(text).absolute(), help="a folder to save the run in"
    )
    for name, value in VECTORS.items():
        words = f"by default {value:,}, or {ATARI[name]:,} for Atari"
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), help=words)
    is_atari = parser.parse_args().env.startswith("ALE/")
    parser.set_defaults(**ATARI if is_atari else VECTORS, episodes=8 if is_atari else 100)
    args = parser.parse_args()
    if min(getattr(args, name) for name in VECTORS) <= 0:
        parser.error("the sizes, the periods and the learning rate must be above 0")
    return args


def main() -> None:
    args, started = parse_arguments(), time.perf_counter()
    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    with make_envs(args) as envs:
        network = QNetwork(int(envs.single_action_space.n))
        params = train(train_key, envs, network, args)
        if args.episodes:
            greedy = lambda key, ts: network.apply(params, ts.obs).argmax(-1)  # noqa: E731
            max_steps = None if envs.has_time_limit else 10_000
            result = jaxenvs.evaluate(envs, greedy, test_key, args.episodes, max_steps=max_steps)
            print(f"mean return {result.returns.mean():.1f} over {args.episodes} fresh episodes")
    print(f"{time.perf_counter() - started:.0f} s with compiling")


if __name__ == "__main__":
    try:
        main()
    except jaxenvs.Error as error:
        sys.exit(str(error))
