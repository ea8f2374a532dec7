"""Show eight native envs under simple policies: python examples/gallery.py docs/images/envs.gif"""

import argparse

import gymnasium
import jax
import numpy as np
from PIL import Image

import jaxenvs

FRAMES, FPS, HEIGHT = 72, 16, 160


def best_actions(id):
    """A policy for a grid, by value iteration on Gymnasium's table of the same env."""
    table = gymnasium.make(id).unwrapped.P
    values = np.zeros(len(table))

    def worth(outcomes):
        return sum(p * (reward + 0.95 * values[s] * (not end)) for p, s, reward, end in outcomes)

    for _ in range(50):
        q = np.array([[worth(outcomes) for outcomes in row.values()] for row in table.values()])
        values = q.max(axis=1)
    return lambda obs: q.argmax(axis=1)[obs]


def swing_up(obs):
    cos, sin, speed = obs
    if cos > 0.85:
        return [-10 * sin - 2 * speed]
    return [speed * (15 - 15 * cos - speed**2 / 2)]  # Push until the energy suffices.


def record(id, policy, steps_a_frame):
    env = jaxenvs.make(id)
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    keys = iter(jax.random.split(jax.random.key(3), FRAMES))
    state, ts = reset(next(keys))
    for steps in np.diff(np.floor(np.arange(FRAMES + 1) * steps_a_frame)).astype(int):
        image = Image.fromarray(env.render(state))
        yield np.asarray(image.resize((image.width * HEIGHT // image.height, HEIGHT), Image.BOX))
        for _ in range(steps):
            action = np.asarray(policy(jax.device_get(ts.obs)), env.action_space.dtype)
            state, ts = reset(next(keys)) if ts.done else step(state, action)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="envs.gif", help="a .gif or .mp4 file to write")
    path = parser.parse_args().path
    films = [
        record("CartPole-v1", lambda obs: obs @ [0.3, 0.3, 5, 0.4] > -0.3, 3),
        record("Pendulum-v1", swing_up, 1),
        record("FrozenLake-v1", best_actions("FrozenLake-v1"), 1 / 3),
        record("PointReach-v0", lambda obs: 3 * (obs["desired_goal"] - obs["achieved_goal"]), 2),
        record("MountainCar-v0", lambda obs: 2 * (obs[1] > 0), 2),
        record("Acrobot-v1", lambda obs: 2 * (obs[5] > 0), 1),
        record("Taxi-v4", best_actions("Taxi-v4"), 1 / 3),
        record("Blackjack-v1", lambda obs: obs[0] < 17, 1 / 10),
    ]
    print(jaxenvs.save_video(zip(*films, strict=True), path, fps=FPS))


if __name__ == "__main__":
    main()
