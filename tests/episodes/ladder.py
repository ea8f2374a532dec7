"""An env with levels and masks, and a plain-Python model of a batch of it."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import jaxenvs

LIMIT, BUDGET = 4, 4  # The time limit, and the return at which `spend` cuts an episode.


def legal(rung):
    return rung % 3 != np.arange(3, dtype=np.int32)


class Ladder(jaxenvs.GoalEnv):
    """Climbs a rung in each step, up to `height`. An action pays its number, and one is illegal.

    Each episode has a random tag, so that no two look alike.
    """

    height: int = 3
    observation_space = property(
        lambda self: Dict(
            observation=Box(0, np.inf, (2,)),
            achieved_goal=Box(0, np.inf, ()),
            desired_goal=Box(0, np.inf, ()),
        )
    )
    action_space = property(lambda self: Discrete(3))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["pay"]

    def show(self, state, **fields):
        rung, tag, height = map(jnp.float32, (*state, self.height))
        obs = {"observation": jnp.stack([rung, tag]), "achieved_goal": tag + rung}
        obs["desired_goal"] = height
        return state, jaxenvs.TimeStep(obs, action_mask=legal(state[0]), **fields)

    def reset(self, key):
        tag = 10 * jax.random.randint(key, (), 0, 10**5, jnp.int32)
        return self.show((jnp.int32(0), tag), info={"tag": tag})

    def step(self, state, action):
        rung, pay = state[0] + 1, jnp.float32(action)
        fields = {"reward": pay, "terminated": rung >= self.height, "info": {"pay": pay}}
        return self.show((rung, state[1]), **fields)


def heights(key):
    return {"height": jax.random.randint(key, (), 1, 6, jnp.int32)}


def spend(envs):
    return jaxenvs.wrappers.EndEpisode(envs, truncated=lambda ts: ts.episode_return >= BUDGET)


@dataclasses.dataclass
class Episode:
    height: int
    tag: int
    rung: int = 0
    total: float = 0
    ended: bool = False

    @property
    def frames(self):
        """The last two observations."""
        return [[max(self.rung - 1, 0), self.tag], [self.rung, self.tag]]


class Slot:
    """One env of a batch. Its methods give the row that they expect.

    `pieces` has each run of steps that no ending or cut divides.
    """

    def __init__(self, starts, autoreset):
        self.starts, self.autoreset, self.pieces = iter(starts), autoreset, []

    def idle(self):
        now = self.episode
        return {
            **dict.fromkeys(["obs", "next_obs"], now.frames),
            **dict.fromkeys(["action_mask", "next_action_mask"], legal(now.rung).tolist()),
            **dict.fromkeys(["terminated", "truncated", "episode_done", "valid"], False),
            **{"first": self.first, "height": now.height, "reward": 0, "fault": 0},
            **dict(zip(["episode_return", "episode_length"], self.totals, strict=True)),
        }

    def become(self, episode):
        self.episode, self.first, self.totals = episode, True, (episode.total, episode.rung)
        self.pieces.append([])
        return self.idle()

    def reset(self, height=None):
        drawn, tag = next(self.starts)
        return self.become(Episode(height or drawn, tag))

    def restore(self, saved):
        return self.become(copy.copy(saved))

    def step(self, action):
        now = self.episode
        if now.ended:
            return self.idle()
        now.rung, now.total = now.rung + 1, now.total + action
        terminated, truncated = now.rung >= now.height, now.rung >= LIMIT or now.total >= BUDGET
        self.pieces[-1].append((now.tag + now.rung, action, terminated))
        now.ended, self.first = terminated or truncated, False
        if now.ended and self.autoreset:
            self.reset()
        self.totals = now.total, now.rung
        return self.idle() | {
            **{"next_obs": now.frames, "next_action_mask": legal(now.rung).tolist()},
            **{"terminated": terminated, "truncated": truncated, "episode_done": now.ended},
            **{"reward": action, "valid": True},
        }
