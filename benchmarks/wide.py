"""Wide batches: the seconds to make one with many info keys or tasks, reset it and roll it out.

Nearly all of that is compiling. Each case runs once, from empty caches.
"""

import time

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box, Discrete
from harness import Report, arguments

import jaxenvs

TASKS = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")


class Native(jaxenvs.Env):
    keys: int = jaxenvs.static(0)
    at_reset: bool = jaxenvs.static(False)
    observation_space, action_space = Box(-np.inf, np.inf, ()), Discrete(2)

    def info(self, x):
        return {f"key {index}": x + index for index in range(self.keys)}

    def reset(self, key):
        x = jax.random.uniform(key)
        return x, jaxenvs.TimeStep(x, info=self.info(x) if self.at_reset else {})

    def step(self, x, action):
        x += action
        return x, jaxenvs.TimeStep(x, 1.0, x > 5, info=self.info(x))


class Host(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, ()), Discrete(2)

    def __init__(self, keys):
        self.info = {f"key {index}": [0.5, 1, True][index % 3] for index in range(keys)}

    def reset(self, *, seed=None, options=None):
        return np.float32(0), self.info

    def step(self, action):
        return np.float32(0), 1.0, False, False, self.info


def seconds(make):
    jax.clear_caches()
    key, start = jax.random.key(0), time.perf_counter()
    with make() as envs:
        made = time.perf_counter()
        first = jax.block_until_ready(envs.reset(key))
        reset = time.perf_counter()
        jax.block_until_ready(jaxenvs.rollout(envs, jaxenvs.random_policy(envs), first, key, 8))
        end = time.perf_counter()
    return {"make_vec": made - start, "reset": reset - made, "rollout": end - reset}


def main():
    args = arguments(__doc__).parse_args()
    keys, tasks = (2, 1) if args.quick else (300, 30)
    report = Report(args.json)
    cases = {
        f"{keys} keys, host": lambda: jaxenvs.make_vec(lambda: Host(keys), 8, workers=0),
        f"{keys} keys, native": lambda: jaxenvs.make_vec(Native(keys), 64),
        f"{keys} keys, native, at reset too": lambda: jaxenvs.make_vec(Native(keys, True), 64),
        f"{tasks} tasks": lambda: jaxenvs.make_vec([TASKS[i % 3] for i in range(tasks)], 4),
    }
    for case, make in cases.items():
        times = seconds(make)
        report.add(case, **times, seconds=sum(times.values()))


if __name__ == "__main__":
    main()
