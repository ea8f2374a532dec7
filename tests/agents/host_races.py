"""The twin of `Race` in PettingZoo. Workers import this, so it does not import JAX."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

NAMES, LAPS, SIZES, WIDTHS = ("a", "b", "c"), (2, 4, 3), (2, 3, 1), (1, 2, 2)


class HostRace(ParallelEnv):
    possible_agents, state_space = NAMES, Box(0, 999, (1,))

    def __init__(self):
        self.metadata, self.bonus = {"name": "HostRace"}, 0

    def observation_space(self, agent):
        return Box(0, 99, (WIDTHS[NAMES.index(agent)],))

    def action_space(self, agent):
        return Discrete(SIZES[NAMES.index(agent)])

    def state(self):
        return np.float32([10 * self.count])

    def show(self):
        pairs = zip(NAMES, WIDTHS, strict=True)
        return {name: np.full(width, self.count, np.float32) for name, width in pairs}

    def reset(self, seed=None, options=None):
        self.count, self.agents = (options or {}).get("count", 0), list(NAMES)
        return self.show(), {name: {} for name in NAMES}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action in self.action_space(name) for name, action in actions.items())
        self.count += 1
        ended = {name: self.count >= LAPS[NAMES.index(name)] for name in actions}
        self.agents = [name for name in actions if not ended[name]]
        rewards = {name: action + 1 + self.bonus for name, action in actions.items()}
        infos = {name: {"took": action} for name, action in actions.items()}
        return self.show(), rewards, ended, dict.fromkeys(actions, False), infos


class MaskInInfo(HostRace):
    def reset(self, seed=None, options=None):
        obs, infos = super().reset(seed, options)
        return obs, infos | {"b": {"action_mask": np.int8([0, 0, 1])}}
