"""Gymnasium twins of the fakes. Workers import this, so it does not import JAX."""

import copy
import os
import sys
import time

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


class Scripted(GymCounter):
    """Gives these infos in each episode: the first at reset, then one for each step."""

    def __init__(self, infos):
        super().__init__(len(infos) - 1)
        self.infos = infos

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.infos[0]

    def step(self, action):
        return *super().step(action)[:4], self.infos[self.n]


class Fragile(GymCounter):
    """A counter that fails on request. Its infos say which process runs it."""

    FINE, RAISE, EXIT, HANG = range(4)

    def __init__(self, limit=100):
        super().__init__(limit)
        self.action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        obs, _ = super().reset(seed=seed)
        return obs, {
            "pid": os.getpid(),
            "draw": self.np_random.random(),
            "jax": "jax" in sys.modules,
        }

    def step(self, action):
        if action == self.RAISE:
            raise ValueError("the fragile env broke")
        if action == self.EXIT:
            os._exit(7)
        if action == self.HANG:
            time.sleep(600)
        return *super().step(action)[:4], {}


FRAGILE = {"probe_steps": 0, "info_spec": {"pid": 0, "draw": 0.0, "jax": False}}


class Walk(gymnasium.Env):
    """A random walk with random endings, so that every value depends on the seed."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.normal(size=2)
        return self.at, {}

    def step(self, action):
        self.at += self.np_random.normal(size=2) + action
        return self.at, self.at[0], self.np_random.random() < 0.3, False, {}


class Echo(gymnasium.Env):
    """Shows its last action, which must be in its space and free of JAX."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        space = copy.deepcopy(self.observation_space)
        space.seed(seed)
        return space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        assert _is_numpy(action)
        return action, 0, False, False, {}


def _is_numpy(value):
    if isinstance(value, dict | tuple):
        return all(map(_is_numpy, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray | np.generic)


class Showing(gymnasium.Env):
    """Shows these observations in turn, whether or not they are in its space."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, space, observations, reward=0.0, info=()):
        self.observation_space, self.observations = space, observations
        self.reward, self.info = reward, dict(info)

    def reset(self, *, seed=None, options=None):
        self.n = 0
        return self.observations[0], {}

    def step(self, action):
        self.n += 1
        done = self.n == len(self.observations) - 1
        return self.observations[self.n], self.reward, done, False, self.info


class Images(GymCounter):
    """A counter whose observation is an image filled with the count."""

    def __init__(self):
        super().__init__(200)
        self.observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((84, 84, 3), np.uint8), {}

    def step(self, action):
        _, *rest = super().step(action)
        return np.full((84, 84, 3), self.n, np.uint8), *rest


class SeedSpy(gymnasium.Wrapper):
    """Reports the seed of a reset in its info, so that a test can replay the env by hand."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        return obs, info if seed is None else {**info, "seed": seed}


class Dreamer(gymnasium.Wrapper):
    """Crafter as DreamerV3 users wrap it. Only `image` is in every observation."""

    def __init__(self, env, declares_reward):
        super().__init__(env)
        spaces = {"image": env.observation_space}
        if declares_reward:
            spaces["log_reward"] = gymnasium.spaces.Box(-np.inf, np.inf, (), np.float32)
        self.observation_space = gymnasium.spaces.Dict(spaces)

    def reset(self, *, seed=None, options=None):
        image, info = super().reset(seed=seed, options=options)
        return {"image": image}, info

    def step(self, action):
        image, reward, terminated, truncated, info = super().step(action)
        obs = {"image": image, "log_reward": np.float32(info["reward"])}
        if terminated or truncated:
            obs |= {f"log_achievement_{k}": count for k, count in info["achievements"].items()}
        return obs, reward, terminated, truncated, info


class Gated(Fragile):
    """An action from 4 on waits for the file of that name, so a test decides who finishes first."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.action_space = folder, gymnasium.spaces.Discrete(9)

    def step(self, action):
        while action >= 4 and not (self.folder / str(action)).exists():
            time.sleep(0.002)
        return super().step(action)


class Noise(gymnasium.Env):
    """Random images and endings, so that a frame in the wrong place shows."""

    observation_space = gymnasium.spaces.Dict(
        image=gymnasium.spaces.Box(0, 255, (80, 80), np.uint8),
        depth=gymnasium.spaces.Box(0, 1, (40, 40), np.float32),
        count=gymnasium.spaces.Discrete(1000),
    )
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        return self.draw(), float(action), self.np_random.random() < 0.3, False, {}

    def draw(self):
        return {
            "image": self.np_random.integers(256, size=(80, 80), dtype=np.uint8),
            "depth": self.np_random.random((40, 40), np.float32),
            "count": self.np_random.integers(1000),
        }


class Scaled(gymnasium.Wrapper):
    scale = 1.0

    def step(self, action):
        if action == 1:
            raise RuntimeError("broken")
        obs, reward, *rest = super().step(action)
        return obs, reward * self.scale, *rest

    def times(self, value, plus=0):
        return self.scale * value + plus

    def faulty(self):
        return self.no_such_thing


class Painter(GymCounter):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None, paints_at_reset=False, timeout=1):
        super().__init__()
        self.render_mode, self.paints_at_reset = render_mode, paints_at_reset
        self.size, self.shade = 2 if render_mode else 0, 0

    def reset(self, **options):
        self.shade = 200 if self.render_mode or not self.paints_at_reset else 0
        return super().reset(**options)

    def render(self):
        return np.full((self.size, 2, 3), self.shade, np.uint8)


class Dice:
    """The old API, with no way to seed it."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.rng = np.random.default_rng()

    def reset(self):
        return self.rng.random(1, np.float32)

    def step(self, action):
        return self.rng.random(1, np.float32), 0.0, False, {}


def scaled():
    return gymnasium.Wrapper(Scaled(GymCounter(9)))


class ListModules:
    """A call for a pool's stepper, which gives the modules of its process."""

    method = None

    def run_on(self, stepper):
        return set(sys.modules), []
