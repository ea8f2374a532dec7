"""Evolution strategies (Salimans et al. 2017), with the whole population in one call.

python examples/evolution.py           # Acrobot, to a return near -80
python examples/evolution.py --fused   # a GPU thread for each env of each member
python examples/evolution.py --env Pendulum-v1

On Pendulum some seeds reach -200, and others learn only to balance and stay near -800.
"""

import argparse
import functools
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Discrete
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from tqdm import trange

import jaxenvs

HIDDEN, NOISE, LEARNING_RATE = 16, 0.2, 0.1


class Actor(nn.Module):
    """A small network that gives its best action."""

    space: Any

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        hidden = nn.tanh(nn.Dense(HIDDEN)(obs))
        if isinstance(self.space, Discrete):
            return nn.Dense(int(self.space.n))(hidden).argmax(-1)
        return float(self.space.high[0]) * nn.tanh(nn.Dense(self.space.shape[0])(hidden))


def train(args: argparse.Namespace) -> jaxenvs.Evaluation:
    envs = jaxenvs.make_vec(args.env, args.episodes)
    actor = Actor(envs.single_action_space)
    init_key, train_key, test_key = jax.random.split(jax.random.key(args.seed), 3)
    mean, unravel = ravel_pytree(actor.init(init_key, jnp.zeros(envs.observation_space.shape)))
    schedule = optax.linear_schedule(LEARNING_RATE, 0.01, args.generations)
    optimizer = optax.adam(schedule)

    def act(params: Any, key: jax.Array, ts: jaxenvs.VecTimeStep) -> Any:
        return actor.apply(params, ts.obs)

    def play(weights: jax.Array, key: jax.Array, episodes: int) -> jaxenvs.Evaluation:
        policy = Partial(act, unravel(weights))
        return jaxenvs.evaluate(envs, policy, key, episodes, fused=args.fused, progress=False)

    @jax.jit
    def generation(mean: jax.Array, opt_state: Any, key: jax.Array) -> tuple[Any, ...]:
        noise_key, play_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (args.population // 2, len(mean)))
        noise = jnp.concatenate([noise, -noise])
        # All members meet the same starts, so that luck does not rank them.
        each = functools.partial(play, key=play_key, episodes=args.episodes)
        fitness = jax.vmap(each)(mean + NOISE * noise).returns.mean(axis=1)
        ranks = (fitness[:, None] > fitness).mean(axis=1)
        updates, opt_state = optimizer.update(-(ranks @ noise) / len(noise), opt_state)
        return mean + updates, opt_state, fitness.mean()

    opt_state = optimizer.init(mean)
    for number in (bar := trange(args.generations, unit="generation")):
        mean, opt_state, fitness = generation(
            mean, opt_state, jax.random.fold_in(train_key, number)
        )
        bar.set_postfix_str(f"mean return {fitness:.0f}", refresh=False)
    return play(mean, test_key, episodes=1000)


def main(argv: list[str] | None = None) -> jaxenvs.Evaluation:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--env", default="Acrobot-v1", choices=["Acrobot-v1", "Pendulum-v1"])
    parser.add_argument("--fused", action="store_true", help="run the episodes as one kernel")
    parser.add_argument("--generations", type=int, default=150)
    parser.add_argument("--population", type=int, default=128, help="an even number")
    parser.add_argument("--episodes", type=int, default=8, help="for each member, in a generation")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.population < 2 or args.population % 2:
        parser.error("--population must be even and at least 2, as members come in mirrored pairs")
    started = time.perf_counter()
    result = train(args)
    print(f"{result}, after {time.perf_counter() - started:.0f} s")
    return result


if __name__ == "__main__":
    main()
