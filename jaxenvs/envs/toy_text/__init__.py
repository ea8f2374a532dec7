"""The toy-text tasks, with Gymnasium's spaces, options, infos, starts and rewards."""

from jaxenvs.envs.toy_text.blackjack import Blackjack
from jaxenvs.envs.toy_text.cliff_walking import CliffWalking
from jaxenvs.envs.toy_text.frozen_lake import FrozenLake
from jaxenvs.envs.toy_text.taxi import Taxi

__all__ = ["Blackjack", "CliffWalking", "FrozenLake", "Taxi"]
