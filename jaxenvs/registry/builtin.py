"""The ids that ship with jaxenvs: each one's class, time limit and any fields that it sets."""

from typing import Any

BUILTIN: dict[str, tuple[str, int | None, dict[str, Any]]] = {
    "Acrobot-v1": ("jaxenvs.envs.classic:Acrobot", 500, {}),
    "CartPole-v1": ("jaxenvs.envs.classic:CartPole", 500, {}),
    "MountainCar-v0": ("jaxenvs.envs.classic:MountainCar", 200, {}),
    "MountainCarContinuous-v0": ("jaxenvs.envs.classic:MountainCarContinuous", 999, {}),
    "Pendulum-v1": ("jaxenvs.envs.classic:Pendulum", 200, {}),
    "Blackjack-v1": ("jaxenvs.envs.toy_text:Blackjack", None, {}),
    "CliffWalking-v1": ("jaxenvs.envs.toy_text:CliffWalking", None, {}),
    "FrozenLake-v1": ("jaxenvs.envs.toy_text:FrozenLake", 100, {}),
    "FrozenLake8x8-v1": ("jaxenvs.envs.toy_text:FrozenLake", 200, {"map_name": "8x8"}),
    "Taxi-v4": ("jaxenvs.envs.toy_text:Taxi", 200, {}),
    "BitFlip-v0": ("jaxenvs.envs.goal.bit_flip:limited_bit_flip", None, {}),
    "PointMaze-v0": ("jaxenvs.envs.goal:PointMaze", 200, {}),
    "PointReach-v0": ("jaxenvs.envs.goal:PointReach", 50, {}),
    # A limit of 42 would also flag the last move of a full board as truncated.
    "ConnectFour-v0": ("jaxenvs.envs.multi_agent:ConnectFour", 43, {}),
    "SimpleSpread-v0": ("jaxenvs.envs.multi_agent:SimpleSpread", 25, {}),
}
