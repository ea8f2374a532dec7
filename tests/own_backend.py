"""A backend as a user would write one, with public names alone. Its envs are `Counter`'s twins."""

import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxenvs
from jaxenvs.adapters import CallbackBackend, HostEnvs, HostResults

SPACE = Box(0, np.inf, (), np.float32)


class Counters(HostEnvs):
    def __init__(self, results, limit):
        super().__init__(results)
        self.limit = limit

    def reset(self, seeds):
        self.reset_where(np.ones(len(seeds), bool))

    def reset_where(self, mask):
        self.results.obs[mask] = 0
        self.results.reset_info["start"][mask] = self.results.reset_info.mask["start"][mask] = True

    def send(self, actions, active, at_limit, autoreset):
        results, info = self.results, self.results.info
        results.obs[active] += 1
        ended = results.obs >= self.limit
        for column, values in [
            (results.final_obs, results.obs),
            (results.terminated, ended),
            (results.truncated, at_limit),
            (info["action"], actions),
            (info["score"], results.obs * ended),
            (info.mask["score"], ended),
        ]:
            column[active] = values[active]
        results.reward[active] = info.mask["action"][active] = 1
        self.reset_where(active & (ended | at_limit) & autoreset)

    def take(self, indices):
        return Counters(self.results.take(indices), self.limit)


def make_backend(source, num_envs, env_kwargs):
    results = HostResults(num_envs, SPACE, {"start": 0, "action": 0, "score": 0.0})
    task = jaxenvs.Task(source, SPACE, Discrete(2))
    return CallbackBackend(task, Counters(results, **env_kwargs))
