"""Record a Pendulum dataset, learn from it with no simulator, and then go on online.

The learner is TD3. Offline, a term keeps it near the data's actions (Fujimoto and Gu 2021). Online,
half of each batch still comes from the data (Ball et al. 2023).

python examples/offline.py    # It needs the extras examples and minari.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxenvs
from jaxenvs import replay
from jaxenvs.adapters import MinariWriter, from_minari

DATASET, TORQUE, EPISODE = "pendulum/clumsy-v0", 2.0, 200
N_STEP, GAMMA, TARGET_RATE, BATCH_SIZE = 2, 0.98, 0.01, 128
OPTIMIZER = optax.adam(1e-3)


def clumsy(key: jax.Array, ts: jaxenvs.VecTimeStep) -> jax.Array:
    """Pumps energy in and balances at the top, but acts at random in most steps."""
    cos, sin, speed = ts.obs.T
    pump = jnp.sign(speed) * jnp.sign(15 * (1 - cos) - speed**2 / 2)
    torque = jnp.where(cos > 0.85, -10 * sin - 2 * speed, TORQUE * pump).clip(-TORQUE, TORQUE)
    coin, draw = jax.random.uniform(key, (2, len(cos)))
    return jnp.where(coin < 0.6, TORQUE * (2 * draw - 1), torque)[:, None]


def record(key: jax.Array, episodes: int) -> None:
    envs = jaxenvs.make_vec("Pendulum-v1", episodes)
    with MinariWriter(DATASET, envs) as writer:
        writer.add(jaxenvs.rollout(envs, clumsy, envs.reset(key), key, EPISODE)[1])


class Network(nn.Module):
    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        x = jnp.concatenate(inputs, -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(1)(x)


def act(params: Any, obs: jax.Array, key: jax.Array, noise: float) -> jax.Array:
    action = jnp.tanh(Network().apply(params["actor"], obs))
    return TORQUE * (action + noise * jax.random.normal(key, action.shape)).clip(-1, 1)


def values(params: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.stack([Network().apply(one, obs, action)[:, 0] for one in params["critics"]])


def loss(params: Any, target: Any, batch: replay.Sample, key: jax.Array, cloning: float) -> Any:
    ahead = values(target, batch.next_obs, act(target, batch.next_obs, key, 0.1)).min(0)
    goal = batch.reward + batch.discount * ahead
    critics = ((values(params, batch.obs, batch.action) - goal[None]) ** 2).mean()
    action = act(params, batch.obs, key, 0)
    value = values(jax.lax.stop_gradient(params), batch.obs, action)[0]
    return critics - value.mean() + cloning * ((action - batch.action) ** 2).mean()


class Learner(NamedTuple):
    params: Any
    target: Any
    optimizer: Any


def update(learner: Learner, batch: replay.Sample, key: jax.Array, cloning: float) -> Learner:
    grads = jax.grad(loss)(learner.params, learner.target, batch, key, cloning)
    changes, optimizer = OPTIMIZER.update(grads, learner.optimizer)
    params = optax.apply_updates(learner.params, changes)
    return Learner(params, optax.incremental_update(params, learner.target, TARGET_RATE), optimizer)


def learn_offline(key: jax.Array, buffer: replay.Buffer, data: Any, updates: int) -> Learner:
    @jax.jit
    def run(learner: Learner, data: replay.ReplayState, keys: jax.Array) -> Learner:
        def take_turn(learner: Learner, key: jax.Array) -> tuple[Learner, None]:
            sample_key, loss_key = jax.random.split(key)
            return update(learner, buffer.sample(data, sample_key, BATCH_SIZE), loss_key, 1), None

        return jax.lax.scan(take_turn, learner, keys)[0]

    key, actor_key, *critic_keys = jax.random.split(key, 4)
    row = buffer.sample(data, key, 1)
    critics = [Network().init(key, row.obs, row.action) for key in critic_keys]
    params = {"actor": Network().init(actor_key, row.obs), "critics": critics}
    return run(
        Learner(params, params, OPTIMIZER.init(params)), data, jax.random.split(key, updates)
    )


def learn_online(
    key: jax.Array, learner: Learner, offline: replay.Buffer, data: Any, turns: int
) -> Learner:
    envs = jaxenvs.make_vec("Pendulum-v1", 2)
    online = replay.Buffer(envs, 100_000, n_step=N_STEP, gamma=GAMMA)

    def take_turn(data: replay.ReplayState, run: Any, key: jax.Array) -> tuple[Any, None]:
        (learner, stored, (state, ts)), keys = run, jax.random.split(key, 4)
        action = act(learner.params, ts.obs, keys[0], 0.1)
        state, next_ts = envs.step(state, action)
        stored = online.add(stored, jaxenvs.Transition.between(ts, action, next_ts))
        new = online.sample(stored, keys[1], BATCH_SIZE // 2)
        old = offline.sample(data, keys[2], BATCH_SIZE // 2)
        batch = jax.tree.map(lambda *halves: jnp.concatenate(halves), new, old)
        return (update(learner, batch, keys[3], 0), stored, (state, next_ts)), None

    @jax.jit
    def run(learner: Learner, data: replay.ReplayState, key: jax.Array) -> Any:
        reset_key, key = jax.random.split(key)
        first = learner, online.init(), envs.reset(reset_key)
        turn = functools.partial(take_turn, data)
        learner, _, (state, _) = jax.lax.scan(turn, first, jax.random.split(key, turns))[0]
        return learner, state

    learner, state = run(learner, data, key)
    envs.raise_faults(state)
    return learner


def report(name: str, learner: Learner, key: jax.Array, episodes: int) -> None:
    policy = lambda key, ts: act(learner.params, ts.obs, key, 0)  # noqa: E731
    envs = jaxenvs.make_vec("Pendulum-v1", episodes)
    returns = jaxenvs.evaluate(envs, policy, key, episodes, progress=False).returns
    print(f"{name}: mean return {returns.mean():.1f} over {episodes} fresh episodes")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--episodes", type=int, default=100, help="to record, and to score on")
    parser.add_argument("--offline", type=int, default=8_000, help="updates from the data alone")
    parser.add_argument("--online", type=int, default=4_000, help="updates with the simulator")
    parser.add_argument("--seed", type=int, default=0)
    args, started = parser.parse_args(), time.perf_counter()
    if min(args.episodes, args.offline, args.online) <= 0:
        parser.error("the counts must be above 0")
    record_key, offline_key, online_key, test_key = jax.random.split(jax.random.key(args.seed), 4)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        record(record_key, args.episodes)
        steps = from_minari(DATASET)
    print(f"the dataset: mean return {steps.episode_return[steps.done].mean():.1f}")
    buffer, data = replay.Buffer.from_data(steps, n_step=N_STEP, gamma=GAMMA)
    learner = learn_offline(offline_key, buffer, data, args.offline)
    report("offline", learner, test_key, args.episodes)
    learner = learn_online(online_key, learner, buffer, data, args.online)
    report("online", learner, test_key, args.episodes)
    print(f"{time.perf_counter() - started:.0f} s with compiling")


if __name__ == "__main__":
    try:
        main()
    except jaxenvs.Error as error:
        sys.exit(str(error))
