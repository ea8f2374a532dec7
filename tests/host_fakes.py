"""Gymnasium twins of the fakes. Workers import this, so it does not import JAX."""

import gymnasium
import numpy as np


class GymCounter(gymnasium.Env):
    """Shows 0 at reset, adds 1 and pays 1 each step, and terminates at `limit`."""

    def __init__(self, limit=3):
        self.limit = limit
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n = 0
        return np.float32(0), {"start": 1}

    def step(self, action):
        self.n += 1
        done = self.n >= self.limit
        info = {"action": int(action)} | ({"score": float(self.n)} if done else {})
        return np.float32(self.n), 1.0, done, False, info
