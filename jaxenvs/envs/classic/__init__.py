"""The classic control tasks, with Gymnasium's spaces, starts, limits and rewards."""

from jaxenvs.envs.classic.acrobot import Acrobot
from jaxenvs.envs.classic.cartpole import CartPole
from jaxenvs.envs.classic.mountain_car import MountainCar
from jaxenvs.envs.classic.mountain_car_continuous import MountainCarContinuous
from jaxenvs.envs.classic.pendulum import Pendulum

__all__ = ["Acrobot", "CartPole", "MountainCar", "MountainCarContinuous", "Pendulum"]
