"""Envs for timing. Workers import this, so it does not import JAX."""

import functools
import time

import gymnasium
import numpy as np


class Sleeper(gymnasium.Env):
    """Sleeps in each step, and ten times as long in a share of them. It needs no core meanwhile."""

    observation_space = gymnasium.spaces.Box(0, 1, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seconds=0.001, slow_share=0.0):
        self.seconds, self.slow_share, self.obs = seconds, slow_share, np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.obs, {}

    def step(self, action):
        is_slow = self.slow_share and self.np_random.random() < self.slow_share
        self.spend(self.seconds * (10 if is_slow else 1))
        return self.obs, 0.0, False, False, {}

    spend = staticmethod(time.sleep)


class Burner(Sleeper):
    """The same, but it keeps a core busy."""

    @staticmethod
    def spend(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass


@functools.cache
def _pool(env_id, count):
    pool = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(env_id)] * count)
    pool.reset(seed=0)
    return pool


def step_alone(env_id, actions):
    """Take these steps in this process's own envs, and wait for nobody."""
    pool = _pool(env_id, actions.shape[1])
    for row in actions:
        pool.step(row)
