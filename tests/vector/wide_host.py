"""A Gymnasium env with a wide info. Workers import this, so it does not import JAX."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

KEYS = 36


def info_at(t, keys=KEYS):
    info = {f"k{i}": [t + i, (t + i) / 2, t % 3 == i % 2][i % 3] for i in range(keys)}
    return info | {"word": "go", "deep": {"pair": [t, t]}}


class WideHost(gymnasium.Env):
    observation_space, action_space = Box(0, 3, ()), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32(0), expected(0)

    def step(self, action):
        self.t += 1
        return np.float32(self.t), 1.0, self.t == 3, False, expected(self.t)


def expected(t):
    return info_at(t) | {"deep": {"pair": np.array([t, t])}} | ({"odd": t} if t % 2 else {})
