"""PPO on several Atari games at once, with one network.

Each game keeps its own action set: the network scores the widest, and `envs.action_mask` rules
out the rest. The defaults only show that it runs. To see it learn:

    python examples/atari_multigame.py --envs-per-game 8 --steps 10_000_000 --episodes 10

It needs the extras `atari` and `examples`.
"""

import argparse
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.tree_util import Partial

import jaxenvs

DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.1
VALUE_WEIGHT, ENTROPY_WEIGHT = 0.5, 0.01


class Network(nn.Module):
    """From stacked frames `[N, 4, 84, 84]` to log-probabilities `[N, widest]` and values `[N]`."""

    width: int = 16

    @nn.compact
    def __call__(self, frames, action_mask):
        hidden = nn.initializers.orthogonal(2**0.5)
        x = jnp.moveaxis(frames, 1, -1).astype(jnp.float32) / 255
        for features, size, stride in ((self.width, 8, 4), (2 * self.width, 4, 2)):
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID", kernel_init=hidden)(x))
        x = nn.relu(nn.Dense(16 * self.width, kernel_init=hidden)(x.reshape(len(x), -1)))
        logits = nn.Dense(action_mask.shape[-1], kernel_init=nn.initializers.orthogonal(0.01))(x)
        # Not -inf, which would make the entropy NaN. The probability is still exactly 0.
        logits = jnp.where(action_mask, logits, -1e9)
        return nn.log_softmax(logits), nn.Dense(1)(x)[:, 0]


def pick(log_probs, actions):
    return jnp.take_along_axis(log_probs, actions[:, None], axis=1)[:, 0]


def advantages_of(traj, values, next_values):
    """GAE. A time limit ends the sum but keeps the value of `next_obs`; a termination has none."""
    errors = traj.reward + DISCOUNT * jnp.where(traj.terminated, 0, next_values) - values

    def look_back(later, step):
        error, done = step
        advantage = error + DISCOUNT * GAE_LAMBDA * jnp.where(done, 0, later)
        return advantage, advantage

    return jax.lax.scan(look_back, jnp.zeros_like(errors[0]), (errors, traj.done), reverse=True)[1]


def learn(agent, minibatch):
    """One gradient step."""
    obs, action_mask, actions, old_log_probs, advantages, targets = minibatch
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    def loss(params):
        log_probs, values = agent.apply_fn(params, obs, action_mask)
        ratio = jnp.exp(pick(log_probs, actions) - old_log_probs)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(axis=1)
        value_error = 0.5 * (values - targets) ** 2
        return (VALUE_WEIGHT * value_error - gain - ENTROPY_WEIGHT * entropy).mean()

    return agent.apply_gradients(grads=jax.grad(loss)(agent.params))


def train(envs, args):
    """Train, and return each game's mean score in a final evaluation."""
    network = Network(args.width)
    updates = max(1, args.steps // (args.rollout_steps * envs.num_envs))

    def policy(params, key, ts):
        log_probs, values = network.apply(params, ts.obs, envs.action_mask)
        actions = jax.random.categorical(key, log_probs)
        return actions, (pick(log_probs, actions), values)

    @jax.jit
    def collect(params, start, key):
        start, traj = jaxenvs.rollout(
            envs, Partial(policy, params), start, key, args.rollout_steps, has_aux=True
        )
        log_probs, values = traj.aux
        next_values = jax.lax.map(
            lambda obs: network.apply(params, obs, envs.action_mask)[1], traj.next_obs
        )
        advantages = advantages_of(traj, values, next_values)
        masks = jnp.tile(envs.action_mask[None], (args.rollout_steps, 1, 1))
        batch = traj.obs, masks, traj.action, log_probs, advantages, advantages + values
        batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        # `episode_done` marks whole games, and `episode_return` is their unclipped score.
        return start, batch, traj.episode_done, traj.episode_return

    @jax.jit
    def learn_from(agent, batch, rows):
        return learn(agent, jax.tree.map(lambda x: x[rows], batch))

    reset_key, init_key, train_key, eval_key = jax.random.split(jax.random.key(args.seed), 4)
    start = envs.reset(reset_key)
    rate = optax.linear_schedule(args.learning_rate, 0, updates * args.epochs * args.minibatches)
    agent = TrainState.create(
        apply_fn=network.apply,
        params=jax.jit(network.init)(init_key, start[1].obs, envs.action_mask),
        tx=optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5)),
    )

    rng, began = np.random.default_rng(args.seed), time.perf_counter()
    scores = [[] for _ in envs.task_names]
    for update in range(1, updates + 1):
        key = jax.random.fold_in(train_key, update)
        start, batch, finished, totals = collect(agent.params, start, key)
        for _ in range(args.epochs):
            for rows in np.array_split(rng.permutation(finished.size), args.minibatches):
                agent = learn_from(agent, batch, rows)

        for step, env in np.argwhere(finished):
            scores[envs.task_ids[env]].append(float(totals[step, env]))
        steps = update * finished.size
        recent = (
            f"{name} {np.mean(games[-20:]):.1f}" if games else f"{name} (no game over yet)"
            for name, games in zip(envs.task_names, scores, strict=True)
        )
        print(f"{steps:>10,} steps  {steps / (time.perf_counter() - began):,.0f}/s ", *recent)
    envs.raise_faults(start[0])

    final_policy = Partial(lambda params, key, ts: policy(params, key, ts)[0], agent.params)
    episodes = args.episodes * len(envs.task_names)
    result = jaxenvs.evaluate(envs, final_policy, eval_key, episodes=episodes)
    return {name: float(returns.mean()) for name, returns in result.by_task().items()}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--games", nargs="+", default=["ALE/Pong-v5", "ALE/Breakout-v5"])
    parser.add_argument("--envs-per-game", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2048, help="agent steps, over all envs")
    parser.add_argument("--rollout-steps", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--minibatches", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2.5e-4)
    parser.add_argument("--width", type=int, default=16, help="channels of the first layer")
    parser.add_argument("--episodes", type=int, default=1, help="of each game, to evaluate")
    parser.add_argument("--max-episode-steps", type=int, help="cut games short")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if not 1 <= args.minibatches <= args.rollout_steps:
        parser.error("--minibatches must be from 1 to --rollout-steps")

    with jaxenvs.make_vec(
        args.games,
        args.envs_per_game,
        max_episode_steps=args.max_episode_steps,
        episodic_life=True,
        reward_clipping=True,  # One scale of reward for every game.
    ) as envs:
        scores = train(envs, args)
    for name, score in scores.items():
        print(f"{name}: score {score:.1f}")
    return scores


if __name__ == "__main__":
    main()
