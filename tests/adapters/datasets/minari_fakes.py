"""Envs with awkward infos. Workers import this, so it loads neither JAX nor Minari."""

import fractions

import gymnasium
import numpy as np

from tests.host_fakes import GymCounter


class Chatty(gymnasium.Env):
    """Three steps, whose infos differ. With `PROBED` as its `info_spec`, the rest spills."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n, self.episode = 0, self.episode + 1
        return np.float32(0), infos(self.episode)[0]

    def step(self, action):
        self.n += 1
        return np.float32(self.n), 1.0, self.n == 3, False, infos(self.episode)[self.n]


def infos(episode):
    """The four infos of one of `Chatty`'s episodes."""
    return [
        {"a": 1, "seed": 2**40 + episode},
        {"a": 2, "b": 0.0, "say": "héllo", "path": np.int32([1, 2]), "_a": 5, "x/y": 1.5},
        {"c": 7, "path": np.int32([1, 2, 3, 4]), "deep": {"p": 1, "late": (None, {b"k"})}},
        {"path": np.int32([]), "deep": {"p": 2}, "new": episode, "third": fractions.Fraction(1, 3)},
    ]


PROBED = {"a": 0, "b": 0.0, "c": 0, "say": "", "_a": 0, "x/y": 0.0, "deep": {"p": 0}}
PROBED["path"] = np.int32([0, 0])


class Numbered(GymCounter):
    """Spills its episode's number at reset and at each step, and pays that number."""

    number = -1

    def reset(self, *, seed=None, options=None):
        self.number += 1
        return super().reset(seed=seed)[0], {"a/b": self.number}

    def step(self, action):
        obs, _, done, *_ = super().step(action)
        return obs, self.number, done, False, {"a/b": self.number, "step": {self.n}}
