"""Envs with several agents, by the rules of PettingZoo's and MPE2's."""

from jaxenvs.envs.multi_agent.connect_four import ConnectFour
from jaxenvs.envs.multi_agent.simple_spread import SimpleSpread

__all__ = ["ConnectFour", "SimpleSpread"]
