"""Hindsight replay against Stable-Baselines3's HerReplayBuffer, on the same episodes.

Rows have Fetch's sizes: an observation of 25, goals of 3 and an action of 4, all float32.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict
from harness import Report, arguments, ratio, side_by_side

import jaxenvs

NUM_ENVS, EPISODE, RADIUS = 16, 50, 0.05
OURS, THEIRS = "jaxenvs", "Stable-Baselines3"


class Arm(jaxenvs.GoalEnv):
    """A drifting point with Fetch's spaces, reward and info."""

    @property
    def observation_space(self):
        sizes = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
        return Dict({key: Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()})

    @property
    def action_space(self):
        return Box(-1, 1, (4,))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(jnp.linalg.norm(achieved_goal - desired_goal) > RADIUS).astype(jnp.float32)

    def reset(self, key):
        values = jax.random.uniform(key, (28,), jnp.float32)
        obs = {"observation": values[3:], "achieved_goal": values[3:6], "desired_goal": values[:3]}
        return obs, jaxenvs.TimeStep(obs)

    def step(self, obs, action):
        values = obs["observation"].at[:4].add(0.02 * action)
        obs = {**obs, "observation": values, "achieved_goal": values[:3]}
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})
        return obs, jaxenvs.TimeStep(obs, reward, info={"is_success": reward + 1})


class RewardServer:
    """All that their buffer asks of an env: a batched NumPy reward, with no wrapper in the way."""

    def env_method(self, name, achieved, desired, infos, indices):
        return [-(np.linalg.norm(achieved - desired, axis=-1) > RADIUS).astype(np.float32)]


def fill_ours(envs, traj, capacity):
    buffer = jaxenvs.her.Buffer(envs, capacity)
    add, stored = jax.jit(buffer.add, donate_argnums=0), buffer.init()
    for _ in range(-(-capacity // traj.valid.size)):
        stored = add(stored, traj)
    return buffer, stored


def fill_theirs(envs, traj, capacity):
    if importlib.util.find_spec("stable_baselines3") is None:
        return None
    from stable_baselines3 import HerReplayBuffer

    spaces = envs.single_observation_space, envs.single_action_space
    buffer = HerReplayBuffer(capacity, *spaces, RewardServer(), device="cpu", n_envs=NUM_ENVS)
    fields = jax.device_get((traj.obs, traj.next_obs, traj.action, traj.reward, traj.done))
    steps = [jax.tree.map(lambda x, t=t: x[t], fields) for t in range(len(traj.valid))]
    for index in range(capacity // NUM_ENVS):
        step = steps[index % len(steps)]
        buffer.add(*step, [{"TimeLimit.truncated": done} for done in step[-1]])
    return buffer


def bytes_of_theirs(buffer):
    """Their arrays alone, without the dict that each row's info pointer leads to."""
    values = [*vars(buffer).values(), *buffer.observations.values()]
    values += buffer.next_observations.values()
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def sampler(buffer, stored, batch_size, count):
    """A compiled loop that writes out every field of each batch, so that none is optimised away."""

    @jax.jit
    def loop(stored, key):
        def draw(_, key):
            return buffer.sample(stored, key, batch_size), None

        keys = jax.random.split(key, count)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, None, key)[0])
        return jax.lax.scan(draw, blank, keys)[0]

    seeds = iter(range(2**31))
    return lambda: loop(stored, jax.random.key(next(seeds)))


def adder(buffer, stored, step, count):
    """Donated adds of one step, each a call from Python."""
    add, held = jax.jit(buffer.add, donate_argnums=0), [stored]

    def run():
        for _ in range(count):
            held[0] = add(held[0], step)
        return held[0]

    return run


def repeat(count, function, *args):
    for _ in range(count):
        function(*args)


def main():
    args = arguments(__doc__).parse_args()
    small, large, loops, repeats = (1_600, 8_000, 4, 1) if args.quick else (10**4, 10**6, 500, 7)
    report = Report(args.json)
    envs, key = jaxenvs.make_vec(Arm(), NUM_ENVS, max_episode_steps=EPISODE), jax.random.key(0)
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, 10 * EPISODE)
    ours, theirs = fill_ours(envs, traj, large), fill_theirs(envs, traj, large)

    for batch_size, target in ((256, 20), (4_096, 6)):
        count = max(loops // 20, 1)
        contenders = {
            OURS: sampler(*ours, batch_size, loops),
            THEIRS: theirs and functools.partial(repeat, count, theirs.sample, batch_size),
        }
        work = {OURS: loops * batch_size, THEIRS: count * batch_size}
        rates = side_by_side(contenders, work, repeats)
        case = f"rows sampled from {large:,}, batch {batch_size:,}"
        report.add(case, rates, speedup=ratio(rates, OURS, THEIRS), target=target)

    sizes = {OURS: ours[0].nbytes, THEIRS: theirs and bytes_of_theirs(theirs)}
    report.add(
        "bytes a row", **{name: size and round(size / large) for name, size in sizes.items()}
    )

    names = [f"capacity {small:,}", f"capacity {large:,}"]
    buffers = dict(zip(names, (fill_ours(envs, traj, small), ours), strict=True))
    contenders = {name: sampler(*pair, 256, loops) for name, pair in buffers.items()}
    rates = side_by_side(contenders, loops, repeats)
    report.add("samples of 256, by capacity", rates, cost_ratio=ratio(rates, *names))

    step = jax.tree.map(lambda leaf: leaf[0], traj)
    contenders = {name: adder(*pair, step, loops) for name, pair in buffers.items()}
    rates = side_by_side(contenders, loops, repeats)
    report.add("donated adds, by capacity", rates, cost_ratio=ratio(rates, *names), at_most=3)


if __name__ == "__main__":
    main()
