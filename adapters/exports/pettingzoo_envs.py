"""What `to_pettingzoo` returns. Importing this imports PettingZoo."""

from typing import Any

import numpy as np
from gymnasium import Space
from pettingzoo import AECEnv, ParallelEnv

from jaxenvs.core.errors import UsageError

from .driver import ResetNeeded
from .table import Table


class _Export:
    def __init__(self, table: Table, render_mode: str | None) -> None:
        self._table, self.render_mode = table, render_mode
        self.metadata = {"name": table.envs.task_names[0], "render_modes": ["rgb_array"]}
        self.possible_agents, self.agents = list(table.names), list[str]()
        self.observation_spaces, self.action_spaces = table.observation_spaces, table.action_spaces
        if table.state_space is not None:
            self.state_space = table.state_space

    def observation_space(self, agent: str) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    def state(self) -> np.ndarray:
        return self._table.state()

    def render(self) -> np.ndarray | None:
        return None if self.render_mode is None else self._table.render()

    def close(self) -> None:
        self._table.envs.close()


class ParallelExport(_Export, ParallelEnv[str, Any, Any]):
    """All the living agents get a result from each step. One that is not acting needs no action."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._table.reset(seed, options)
        self.agents = list(self.possible_agents)
        return self._observations(), self._table.results(self.agents)[-1]

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        self._table.step(actions)
        obs = self._observations()
        rewards, terminations, truncations, infos = self._table.results(self.agents)
        self.agents = [one for one in self.agents if not (terminations[one] or truncations[one])]
        return obs, rewards, terminations, truncations, infos

    def _observations(self) -> dict[str, Any]:
        return {agent: self._table.observe(agent) for agent in self.agents}


class AECExport(_Export, AECEnv[str, Any, Any]):
    """Asks each acting agent in turn, and steps once all have answered."""

    agent_selection: str
    terminations: dict[str, bool]
    truncations: dict[str, bool]
    _chosen: dict[str, Any]

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._table.reset(seed, options)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._begin_round()

    def observe(self, agent: str) -> Any:
        return self._table.observe(agent)

    def step(self, action: Any) -> None:
        if not self.agents:
            raise ResetNeeded("The episode has ended, or none has begun. Call reset first.")
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        if action is None:
            raise UsageError(f"{agent} is still playing, so its action cannot be None.")
        chosen = self._chosen | {agent: action}
        waiting = [one for one in self._table.acting() if one not in chosen]
        if waiting:
            self._table.check(chosen)
            self._chosen, self.agent_selection = chosen, waiting[0]
            self._cumulative_rewards[agent] = 0.0
            return self._clear_rewards()
        self._table.step(chosen)
        self._cumulative_rewards[agent] = 0.0
        self._begin_round()
        return self._accumulate_rewards()

    def _begin_round(self) -> None:
        self._chosen = {}
        results = self._table.results(self.agents)
        self.rewards, self.terminations, self.truncations, self.infos = results
        self.agent_selection = (self._table.acting() or self.agents)[0]
        self._skip_agent_selection = None
        self._deads_step_first()
