"""Envs that show all that is done to them, and a strict comparison. Workers import this."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Diary(gymnasium.Env):
    """A random walk that notes its resets. Every number that it gives is exact in float32."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 7}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.observation_space, self.action_space = Box(-1e4, 1e4, (2,), np.float64), Discrete(2)
        self.render_mode, self.resets, self.floor = render_mode, [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options or None))
        self.at = self.np_random.integers(99, size=2) + (options or {}).get("floor", self.floor)
        return self.at / 1, {"floor": self.floor}

    def step(self, action):
        self.at = self.at + self.np_random.integers(3, size=2) + action
        died = bool(self.np_random.random() < 0.25)
        info = {"x": int(self.at[0]), "near": {"y": float(self.at[1]) / 4, "died": died}}
        info |= {"at": self.at.astype(np.float32), "word": "left"} if action == 0 else {}
        return self.at / 1, float(self.at[0]) / 2, died, False, info

    def render(self):
        if self.render_mode == "ansi":
            return str(self.at)
        return np.full((2, 2, 3), self.at[0] % 256, np.uint8)

    def raise_floor(self, by, *, times=1):
        self.floor += by * times
        return self.floor


def limited_diary(render_mode=None):
    return gymnasium.wrappers.TimeLimit(Diary(render_mode), 4)


class Hoarder(Diary):
    """Its infos have values that no column can hold, one of them only for action 1."""

    def step(self, action):
        *values, info = super().step(action)
        info["near"]["seen"] = {int(self.at[0])}
        return *values, info | ({"x": 2**40} if action else {})


def assert_same(ours, theirs, path="result"):
    """Equal in values, types and dtypes, at every depth."""
    assert type(ours) is type(theirs), path
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(ours, list | tuple) or getattr(ours, "dtype", None) == np.dtype(object):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        np.testing.assert_array_equal(ours, theirs, path, strict=True)
