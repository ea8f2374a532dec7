"""Games whose right answers can be worked out by hand, and a plain-Python model of one."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxenvs
from tests.agents.host_races import LAPS, NAMES, SIZES, WIDTHS

KEY = jax.random.key(0)


class Race(jaxenvs.MultiAgentEnv):
    """Each agent sees the count of steps, is paid its action plus 1, and stops after its laps."""

    laps: jax.Array = np.int32(LAPS)
    agents = NAMES
    observation_spaces = property(
        lambda self: {name: Box(0, 99, (width,)) for name, width in zip(NAMES, WIDTHS, strict=True)}
    )
    action_spaces = property(lambda self: dict(zip(NAMES, map(Discrete, SIZES), strict=True)))

    def show(self, count, **fields):
        pairs = zip(NAMES, WIDTHS, strict=True)
        obs = {name: jnp.full(width, count, jnp.float32) for name, width in pairs}
        return count, jaxenvs.TimeStep(obs, global_obs=jnp.float32(10 * count)[None], **fields)

    def reset(self, key):
        return self.show(jnp.int32(0), info={"start": 1})

    def step(self, count, actions):
        reward = jnp.where(count < self.laps, actions + 1, 0)
        ended = count + 1 >= self.laps
        return self.show(count + 1, reward=reward, agent_terminated=ended, info={"took": actions})


class RaceModel:
    """One env of a batch of `Race`. Its methods give the row that they expect."""

    def __init__(self, limit, autoreset):
        self.limit, self.autoreset = limit, autoreset

    def standing(self, count, prefix=""):
        obs = [[count] * width + [0] * (max(WIDTHS) - width) for width in WIDTHS]
        shown = {"obs": obs, "acting": [count < laps for laps in LAPS], "global_obs": [10 * count]}
        return {prefix + name: value for name, value in shown.items()}

    def idle(self):
        return {
            **self.standing(self.count),
            **self.standing(self.count, "next_"),
            **dict.fromkeys(["terminated", "truncated", "valid", "episode_done"], False),
            **{"reward": [0] * 3, "agent_terminated": [False] * 3, "first": self.first, "fault": 0},
            **{"episode_return": self.shown[0], "episode_length": self.shown[1]},
            "action_mask": [[action < size for action in range(3)] for size in SIZES],
            "obs_mask": [[place < width for place in range(2)] for width in WIDTHS],
        }

    def reset(self, _=None):
        self.count, self.total, self.first, self.stopped = 0, [0] * 3, True, False
        self.shown = self.total, 0
        return self.idle()

    def step(self, actions):
        if self.stopped:
            return self.idle()
        reward = [(x + 1) * (self.count < laps) for x, laps in zip(actions, LAPS, strict=True)]
        count = self.count = self.count + 1
        total = self.total = np.add(self.total, reward).tolist()
        terminated, truncated = count >= max(LAPS), count >= self.limit
        self.first, self.stopped = False, terminated or truncated
        if self.stopped and self.autoreset:
            self.reset()
        self.shown = total, count
        return self.idle() | {
            **self.standing(count, "next_"),
            **{"terminated": terminated, "truncated": truncated, "valid": True, "reward": reward},
            "episode_done": terminated or truncated,
            "agent_terminated": [count == laps for laps in LAPS],
        }


class Turns(jaxenvs.MultiAgentEnv):
    """The agents move in the given order, and -1 ends the game. Move k pays k to all, or 100 k."""

    order: jax.Array = np.int32([0, 1, -1, -1, -1, -1])
    agents = ("me", "you")
    observation_space = property(lambda self: Discrete(9))
    action_space = property(lambda self: Discrete(3))

    def show(self, move, **fields):
        acting = jnp.arange(2) == jnp.asarray(self.order)[move]
        return move, jaxenvs.TimeStep(jnp.full(2, move), acting=acting, **fields)

    def reset(self, key):
        return self.show(jnp.int32(0), info={"start": 1})

    def step(self, move, actions):
        move += 1
        is_over = jnp.asarray(self.order)[move] < 0
        reward = move * np.int32([1, 100])
        return self.show(move, reward=reward, terminated=is_over, info={"took": actions})


def roll(envs, steps, key=KEY):
    policy = jaxenvs.random_policy(envs)
    return jax.device_get(jaxenvs.rollout(envs, policy, envs.reset(key), key, steps)[1])
