"""TD3 with hindsight replay, on a sparse reaching task. The same code runs native and host envs.

python examples/her_reach.py
python examples/her_reach.py --env FetchReach-v4    # needs jaxenvs[robotics]
"""

import argparse
import functools
import importlib
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxenvs

NUM_ENVS = 10
EPISODE = 50  # Both tasks' time limit. Neither ends sooner.
CAPACITY = 100_000
BATCH_SIZE = 128
UPDATES_PER_CYCLE = 100  # A cycle is an episode in each env, and then this many actor updates.
POLICY_DELAY = 2  # Critic updates for each of the actor's.
DISCOUNT = 0.95
TARGET_STEP = 0.02
ACTION_NOISE, TARGET_NOISE = 0.3, 0.1
ACTION_PENALTY = 0.1  # Keeps the actor's tanh out of saturation while the critics know little.
TEST_ROUNDS = 10  # Each is an episode in each env.
OPTIMIZER = optax.adam(1e-3)


class MLP(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(self.outputs)(x)


class Network(NamedTuple):
    params: Any
    target: Any
    optimizer_state: Any

    @classmethod
    def create(cls, params):
        return cls(params, params, OPTIMIZER.init(params))

    def descend(self, loss):
        changes, state = OPTIMIZER.update(jax.grad(loss)(self.params), self.optimizer_state)
        params = optax.apply_updates(self.params, changes)
        return Network(params, optax.incremental_update(params, self.target, TARGET_STEP), state)


def features(obs):
    offset = obs["desired_goal"] - obs["achieved_goal"]
    return jnp.concatenate([obs["observation"], offset], axis=-1)


class Trainer:
    """Everything that stays fixed for one batch of envs."""

    def __init__(self, envs, key):
        self.envs = envs
        self.buffer = jaxenvs.her.Buffer(
            envs, CAPACITY, strategy="future", relabel_ratio=0.8, gamma=DISCOUNT
        )
        self.actor, self.critic = MLP(envs.single_action_space.shape[0]), MLP(1)
        # The networks scale their own inputs, so the buffer holds the env's goals as they are.
        _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, EPISODE)
        seen = features(traj.obs)
        self.mean, self.deviation = seen.mean(axis=(0, 1)), seen.std(axis=(0, 1)) + 0.01

    def inputs(self, obs):
        return jax.vmap(lambda x: jnp.clip((x - self.mean) / self.deviation, -5, 5))(features(obs))

    def policy(self, params, obs):
        return jnp.tanh(self.actor.apply(params, self.inputs(obs)))

    def value(self, params, obs, action):
        return self.critic.apply(params, jnp.concatenate([self.inputs(obs), action], axis=-1))[:, 0]

    def act(self, params, noise, key, ts):
        action = self.policy(params, ts.obs)
        return jnp.clip(action + noise * jax.random.normal(key, action.shape, action.dtype), -1, 1)

    def init(self, key):
        reset_key, actor_key, *critic_keys = jax.random.split(key, 4)
        start = self.envs.reset(reset_key)
        x = self.inputs(start[1].obs)
        actor = self.actor.init(actor_key, x)
        x = jnp.concatenate([x, self.policy(actor, start[1].obs)], axis=-1)
        critics = [self.critic.init(key, x) for key in critic_keys]
        return start, self.buffer.init(), Network.create(actor), Network.create(critics)

    def update_critics(self, stored, actor, critics, key):
        sample_key, noise_key = jax.random.split(key)
        batch = self.buffer.sample(stored, sample_key, BATCH_SIZE)
        action = self.act(actor.target, TARGET_NOISE, noise_key, batch.replace(obs=batch.next_obs))
        next_value = jnp.minimum(*(self.value(q, batch.next_obs, action) for q in critics.target))
        target = batch.reward + batch.discount * next_value
        target = jnp.clip(target, -1 / (1 - DISCOUNT), 0)

        def loss(both):
            errors = [self.value(q, batch.obs, batch.action) - target for q in both]
            return jnp.mean(jnp.stack(errors) ** 2)

        return critics.descend(loss), batch.obs

    def update(self, stored, networks, key):
        actor, critics = networks
        update_critics = functools.partial(self.update_critics, stored, actor)
        critics, seen = jax.lax.scan(update_critics, critics, jax.random.split(key, POLICY_DELAY))
        obs = jax.tree.map(lambda leaf: leaf[-1], seen)

        def loss(params):
            action = self.policy(params, obs)
            value = self.value(critics.params[0], obs, action)
            return ACTION_PENALTY * jnp.mean(action**2) - jnp.mean(value)

        return (actor.descend(loss), critics), None

    def cycle(self, carry, key):
        start, stored, actor, critics = carry
        act_key, learn_key = jax.random.split(key)
        policy = functools.partial(self.act, actor.params, ACTION_NOISE)
        start, traj = jaxenvs.rollout(self.envs, policy, start, act_key, EPISODE)
        stored = self.buffer.add(stored, traj)
        keys = jax.random.split(learn_key, UPDATES_PER_CYCLE)
        networks, _ = jax.lax.scan(functools.partial(self.update, stored), (actor, critics), keys)
        return (start, stored, *networks), None

    def train(self, cycles, key):
        """Learn from scratch, and return the share of new episodes that end at their goal."""
        init_key, train_key, test_key = jax.random.split(key, 3)
        keys = jax.random.split(train_key, cycles)
        (start, _, actor, _), _ = jax.lax.scan(self.cycle, self.init(init_key), keys)
        policy = functools.partial(self.act, actor.params, 0.0)
        _, traj = jaxenvs.rollout(self.envs, policy, start, test_key, TEST_ROUNDS * EPISODE)
        return jnp.mean(traj.info["is_success"].astype(jnp.float32), where=traj.done)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--env", choices=["PointReach-v0", "FetchReach-v4"], default="PointReach-v0"
    )
    parser.add_argument("--seeds", type=int, default=1, help="how many runs")
    parser.add_argument("--cycles", type=int, default=15, help="of acting and learning")
    args = parser.parse_args(argv)

    options = {}
    if args.env == "FetchReach-v4":
        importlib.import_module("gymnasium_robotics")  # It registers the id.
        options = {"workers": 0}
    rates = []
    with jaxenvs.make_vec(args.env, NUM_ENVS, **options) as envs:
        train = jax.jit(Trainer(envs, jax.random.key(0)).train, static_argnums=0)
        for seed in range(args.seeds):
            rates.append(float(train(args.cycles, jax.random.key(seed))))
            print(f"{args.env}, seed {seed}: success {rates[-1]:.0%}", flush=True)
    return rates


if __name__ == "__main__":
    main()
