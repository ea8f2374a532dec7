"""DQN on BitFlip-v0, with and without hindsight: figure 1 of Andrychowicz et al. 2017.

    python examples/her_bitflip.py
    python examples/her_bitflip.py --bits 10 20 30 40 50 --seeds 3

With n bits, a random policy finds the goal about once in 2**n steps, so plain DQN soon has no
reward to learn from. Hindsight turns each failure into a success at the goal that it did reach.
"""

import argparse
import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax

import jaxenvs

NUM_ENVS = 32
CAPACITY = 200_000
BATCH_SIZE = 128
UPDATES_PER_CYCLE = 40  # A cycle acts for n steps in each env, and then learns.
EXPLORATION = 0.1
LEARNING_RATE = 1e-3
TARGET_STEP = 0.5  # How far the target network moves towards the learnt one in each cycle.
TEST_EPISODES = 1_000


class QNetwork(nn.Module):
    """The value of flipping each bit: one hidden layer, and a dueling head."""

    @nn.compact
    def __call__(self, obs):
        bits = jnp.concatenate([obs["observation"], obs["desired_goal"]], axis=-1)
        hidden = nn.relu(nn.Dense(256)(2 * bits.astype(jnp.float32) - 1))
        advantage = nn.Dense(obs["observation"].shape[-1])(hidden)
        return nn.Dense(1)(hidden) + advantage - advantage.mean(axis=-1, keepdims=True)


def act(params, key, ts, exploration=EXPLORATION):
    values = QNetwork().apply(params, ts.obs)
    coin_key, action_key = jax.random.split(key)
    explores = jax.random.bernoulli(coin_key, exploration, ts.first.shape)
    random = jax.random.randint(action_key, ts.first.shape, 0, values.shape[-1])
    return jnp.where(explores, random, values.argmax(axis=-1))


def loss(params, target_params, batch):
    # The horizon is the usual distance to a goal, half of the bits, or else 10 steps.
    discount = max(0.9, 1 - 2 / batch.obs["observation"].shape[-1])
    next_value = QNetwork().apply(target_params, batch.next_obs).max(axis=-1)
    # Only `terminated` stops the bootstrap, and the buffer has recomputed it for the new goal.
    target = batch.reward + discount * jnp.where(batch.terminated, 0, next_value)
    target = jnp.clip(target, -1 / (1 - discount), 0)
    values = QNetwork().apply(params, batch.obs)
    value = jnp.take_along_axis(values, batch.action[:, None], axis=-1)[:, 0]
    return jnp.mean((value - target) ** 2)


def train(n_bits, relabel_ratio, cycles, key):
    """Learn from scratch, and return the share of new episodes that the greedy policy solves."""
    envs = jaxenvs.make_vec("BitFlip-v0", NUM_ENVS, n_bits=n_bits)
    buffer = jaxenvs.her.Buffer(envs, CAPACITY, strategy="future", relabel_ratio=relabel_ratio)
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, cycles * UPDATES_PER_CYCLE))

    def cycle(carry, key):
        start, stored, learner, target_params = carry
        act_key, learn_key = jax.random.split(key)
        policy = jax.tree_util.Partial(act, learner[0])
        start, traj = jaxenvs.rollout(envs, policy, start, act_key, n_bits)
        stored = buffer.add(stored, traj)

        def update(learner, key):
            params, optimizer_state = learner
            grads = jax.grad(loss)(params, target_params, buffer.sample(stored, key, BATCH_SIZE))
            changes, optimizer_state = optimizer.update(grads, optimizer_state)
            return (optax.apply_updates(params, changes), optimizer_state), None

        learner, _ = jax.lax.scan(update, learner, jax.random.split(learn_key, UPDATES_PER_CYCLE))
        target_params = optax.incremental_update(learner[0], target_params, TARGET_STEP)
        return (start, stored, learner, target_params), None

    reset_key, network_key, train_key, test_key = jax.random.split(key, 4)
    start = envs.reset(reset_key)
    params = QNetwork().init(network_key, start[1].obs)
    carry = start, buffer.init(), (params, optimizer.init(params)), params
    (_, _, (params, _), _), _ = jax.lax.scan(cycle, carry, jax.random.split(train_key, cycles))

    # Without autoreset, each env plays exactly one episode.
    tests = jaxenvs.make_vec("BitFlip-v0", TEST_EPISODES, n_bits=n_bits, autoreset=False)
    greedy = functools.partial(act, params, exploration=0.0)
    _, traj = jaxenvs.rollout(tests, greedy, tests.reset(test_key), test_key, n_bits)
    return traj.info["is_success"].any(axis=0).mean()


def plot(bits, success, path):
    figure = matplotlib.figure.Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, rates in success.items():
        percent = 100 * np.array(rates)
        axes.plot(bits, percent.mean(axis=1), marker="o", label=name)
        axes.fill_between(bits, percent.min(axis=1), percent.max(axis=1), alpha=0.2)
    axes.set(xlabel="Bits", ylabel="Success (%)", xticks=bits, ylim=(-4, 104), title="BitFlip-v0")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, nargs="+", default=[5, 10, 15, 20])
    parser.add_argument("--seeds", type=int, default=1, help="how many runs of each kind")
    parser.add_argument("--cycles", type=int, help="of acting and learning (default: 0.75 bits²)")
    parser.add_argument("--plot", type=Path, default=Path("results/her_bitflip.png"))
    args = parser.parse_args(argv)

    success = {"DQN + HER": [], "DQN": []}
    for n_bits in args.bits:
        cycles = args.cycles or max(3 * n_bits**2 // 4, 50)
        for name, relabel_ratio in zip(success, (0.8, 0.0), strict=True):
            run = jax.jit(functools.partial(train, n_bits, relabel_ratio, cycles))
            rates = [float(run(jax.random.key(seed))) for seed in range(args.seeds)]
            success[name].append(rates)
            shown = ", ".join(f"{rate:.1%}" for rate in rates)
            print(f"{n_bits:>2} bits, {name:<9}: success {shown}", flush=True)
    plot(args.bits, success, args.plot)
    return success


if __name__ == "__main__":
    main()
