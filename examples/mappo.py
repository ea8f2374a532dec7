"""MAPPO (Yu et al. 2022) on SimpleSpread-v0, with the whole training compiled as one function.

python examples/mappo.py
python examples/mappo.py --agents 4 --video results/team.gif

The agents share one actor, and each acts on its own observation. The critic is central: it sees
`global_obs`, and is needed only in training.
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
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

import jaxenvs

HORIZON, EPOCHS, MINIBATCHES = 25, 2, 4
GAMMA, GAE_LAMBDA, CLIP, ENTROPY_BONUS = 0.9, 0.7, 0.2, 0.03


class Network(nn.Module):
    outputs: int
    gain: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.he_uniform())(x))
        init = nn.initializers.variance_scaling(self.gain**2, "fan_in", "uniform")
        return nn.Dense(self.outputs, kernel_init=init)(x)


class Team:
    """The actor maps `[..., agents, obs]` to logits, and the critic gives each agent's value."""

    def __init__(self, envs: jaxenvs.VecEnv) -> None:
        self.actor = Network(int(envs.single_action_space.n), gain=0.01)
        self.critic = Network(len(envs.agents), gain=1.0)

    def init(self, key: jax.Array, ts: jaxenvs.VecTimeStep) -> Any:
        actor_key, critic_key = jax.random.split(key)
        return self.actor.init(actor_key, ts.obs), self.critic.init(critic_key, ts.global_obs)

    def log_probs(self, params: Any, obs: jax.Array) -> jax.Array:
        return nn.log_softmax(self.actor.apply(params[0], obs))

    def values(self, params: Any, global_obs: jax.Array) -> jax.Array:
        return self.critic.apply(params[1], global_obs)


def chosen(log_probs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def estimate_advantages(
    traj: jaxenvs.Transition, value: jax.Array, next_value: jax.Array
) -> jax.Array:
    """GAE for each agent. Rewards are `[steps, envs, agents]`, and endings are the whole env's."""
    surprise = traj.reward + GAMMA * jnp.where(traj.terminated[..., None], 0, next_value) - value

    def back(later: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
        surprise, done = row
        advantage = surprise + GAMMA * GAE_LAMBDA * jnp.where(done[:, None], 0, later)
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(value[0]), (surprise, traj.done), reverse=True)[1]


def loss(params: Any, team: Team, batch: Any) -> jax.Array:
    obs, global_obs, action, old_log_prob, advantage, target = batch
    log_probs = team.log_probs(params, obs)
    ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    error = team.values(params, global_obs) - target
    return (0.5 * error**2 - gain - ENTROPY_BONUS * entropy).mean()


def train(key: jax.Array, envs: jaxenvs.VecEnv, args: argparse.Namespace, report: Any) -> Any:
    """One whole run. Gives the weights, the state of the envs, and the learning curve."""
    team = Team(envs)
    schedule = optax.linear_schedule(args.learning_rate, 0, args.updates * EPOCHS * MINIBATCHES)
    optimizer = optax.adam(schedule, eps=1e-5)

    def learn(learner: Any, batch: Any) -> Any:
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(
            jax.grad(loss)(params, team, batch), optimizer_state
        )
        return (optax.apply_updates(params, changes), optimizer_state), None

    def update(loop: Any, inputs: Any) -> Any:
        (params, optimizer_state), start = loop
        index, (rollout_key, shuffle_key) = inputs

        def policy(key: jax.Array, ts: jaxenvs.VecTimeStep) -> Any:
            log_probs = team.log_probs(params, ts.obs)
            action = jax.random.categorical(key, log_probs)
            return action, chosen(log_probs, action)

        start, traj = jaxenvs.rollout(envs, policy, start, rollout_key, HORIZON, has_aux=True)
        # `next_global_obs` is never a reset's, so the time limit bootstraps correctly.
        value, next_value = (
            team.values(params, x) for x in (traj.global_obs, traj.next_global_obs)
        )
        advantage = estimate_advantages(traj, value, next_value)

        # A row is one step of one env, with all its agents.
        data = traj.obs, traj.global_obs, traj.action, traj.aux, advantage, advantage + value
        rows = jnp.broadcast_to(jnp.arange(traj.done.size), (EPOCHS, traj.done.size))
        order = jax.random.permutation(shuffle_key, rows, axis=1, independent=True)
        order = order.reshape(EPOCHS * MINIBATCHES, -1)
        batches = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[order], data)
        learner, _ = jax.lax.scan(learn, (params, optimizer_state), batches)

        jax.debug.callback(report, index)
        return (learner, start), traj.episode_return.mean(-1).mean(where=traj.episode_done)

    init_key, reset_key, train_key = jax.random.split(key, 3)
    start = envs.reset(reset_key)
    params = team.init(init_key, start[1])
    inputs = jnp.arange(args.updates), jax.random.split(train_key, (args.updates, 2))
    ((params, _), (state, _)), curve = jax.lax.scan(
        update, ((params, optimizer.init(params)), start), inputs
    )
    return params, state, curve


def save_curve(curve: np.ndarray, random_return: float, args: argparse.Namespace) -> None:
    steps = np.arange(1, args.updates + 1) * args.num_envs * HORIZON
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    axes.plot(steps, curve, label="MAPPO, in training")
    axes.axhline(random_return, color="grey", linestyle="--", label="a random team")
    axes.set(title="SimpleSpread-v0", xlabel="env steps", ylabel="mean return of an agent")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--agents", type=int, default=3, help="and as many landmarks")
    parser.add_argument("--steps", type=int, default=2_000_000, help="env steps")
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=1000, help="fresh episodes to score on")
    parser.add_argument("--plot", type=Path, default=Path("results/mappo.png"))
    parser.add_argument("--video", type=Path, help="a .gif or .mp4 of the trained team")
    args = parser.parse_args()
    if min(args.steps, args.num_envs, args.episodes) < 1:
        parser.error("--steps, --num-envs and --episodes must be at least 1")
    if args.num_envs % MINIBATCHES:
        parser.error(f"--num-envs must be a multiple of {MINIBATCHES}")
    args.updates = -(-args.steps // (args.num_envs * HORIZON))
    return args


def main() -> None:
    args, started = parse_arguments(), time.perf_counter()
    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    envs = jaxenvs.make_vec("SimpleSpread-v0", args.num_envs, N=args.agents)
    with tqdm(total=args.updates, unit="update") as bar:

        def report(index: jax.Array) -> None:
            bar.update(int(index) + 1 - bar.n)

        run = jax.jit(functools.partial(train, envs=envs, args=args, report=report))
        params, state, curve = run(train_key)
        envs.raise_faults(state)

    def likeliest(key: jax.Array, ts: jaxenvs.VecTimeStep) -> jax.Array:
        return Team(envs).log_probs(params, ts.obs).argmax(-1)

    def score(policy: Any, video: Path | None = None) -> float:
        """The mean over agents and episodes. One key gives both teams the same starts."""
        result = jaxenvs.evaluate(
            envs, policy, test_key, args.episodes, video=video, fps=10, progress=False
        )
        return float(result.returns.mean())

    trained, random = score(likeliest, args.video), score(jaxenvs.random_policy(envs))
    save_curve(np.asarray(curve), random, args)
    for name, mean in (("trained", trained), ("random", random)):
        print(f"{name} team: mean return {mean:.1f} over {args.episodes} fresh episodes")
    print(f"{time.perf_counter() - started:.0f} s with compiling. Learning curve: {args.plot}")


if __name__ == "__main__":
    try:
        main()
    except jaxenvs.Error as error:
        sys.exit(str(error))
