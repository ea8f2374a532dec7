"""Envs that show what a wrapper did to them, and the moves that the tests share."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxenvs
from jaxenvs import wrappers

KEY = np.array([0, 7], np.uint32)
BOTH, FIRST, SECOND = np.array([True, True]), np.array([True, False]), np.array([False, True])
PUSH = np.zeros(2, np.int32)


class Mirror(jaxenvs.Env):
    """Shows and pays the action that it got, and ends after `limit` steps."""

    limit: int = 3
    high: float = jaxenvs.static(6.0)

    @property
    def observation_space(self):
        return Box(-np.inf, np.inf, (1,), np.float32)

    @property
    def action_space(self):
        return Box(2, self.high, (1,), np.float32)

    def reset(self, key):
        return jnp.int32(0), jaxenvs.TimeStep(obs=jnp.zeros(1, jnp.float32))

    def step(self, n, action):
        return n + 1, jaxenvs.TimeStep(action, action[0], terminated=n + 1 >= self.limit)


class GymMirror(gymnasium.Env):
    """The twin of `Mirror`."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float32)
    action_space = Box(2, 6, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        self.n = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.n += 1
        return np.array(action), float(action[0]), self.n >= 3, False, {}


class Row(jaxenvs.Env):
    """Shows `width` copies of `base` plus its step count, and ends after 2 steps."""

    width: int = jaxenvs.static(1)
    base: float = 1.0

    @property
    def observation_space(self):
        return Box(-np.inf, np.inf, (self.width,), np.float32)

    @property
    def action_space(self):
        return Discrete(self.width + 1)

    def reset(self, key):
        return jnp.float32(0), jaxenvs.TimeStep(jnp.full(self.width, self.base, jnp.float32))

    def step(self, n, action):
        obs = jnp.full(self.width, n + 1 + self.base, jnp.float32)
        return n + 1, jaxenvs.TimeStep(obs, terminated=n + 1 >= 2, info={"action": action})


def full_stack(envs):
    """Every built-in wrapper, round a batch with continuous actions."""
    envs = wrappers.ClipAction(wrappers.RescaleAction(wrappers.StickyAction(envs, 0.5)))
    envs = wrappers.TransformObservation(envs, lambda obs: {"b": obs, "a": jnp.tanh(obs)})
    envs = wrappers.FlattenObservation(wrappers.FrameStack(envs, 2))
    envs = wrappers.TransformReward(wrappers.NormalizeObservation(envs), lambda r: r + 1)
    return wrappers.NormalizeReward(envs)


def play(envs):
    """Two envs of 3 steps: a step, one with env 1 paused, an ending, a reset of env 1, a step."""
    actions = np.zeros(envs.action_space.shape, np.int32)
    state, ts = envs.reset(KEY)
    steps = [ts]
    for call, mask in [("step", BOTH), ("step", FIRST), ("step", BOTH), ("reset", SECOND)]:
        if call == "step":
            state, ts = envs.step(state, actions, mask)
        else:
            state, ts = envs.reset_where(state, mask)
        steps.append(ts)
    state, ts = envs.step(state, actions, BOTH)
    return state, jax.tree.map(lambda *leaves: np.stack(leaves), *steps, ts)


# What `play` gives for counters, as [call, env].
OBS = np.array([[0, 0], [1, 1], [2, 1], [0, 2], [0, 0], [1, 1]], np.float32)
NEXT_OBS = np.array([[0, 0], [1, 1], [2, 1], [3, 2], [0, 0], [1, 1]], np.float32)
VALID = np.array([[0, 0], [1, 1], [1, 0], [1, 1], [0, 0], [1, 1]], bool)
RETURNS = np.array([[0, 0], [1, 1], [2, 1], [3, 2], [3, 0], [1, 1]], np.float32)
