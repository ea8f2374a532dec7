"""Goal-conditioned tasks, for hindsight replay. Each step's info has `is_success`."""

from jaxenvs.envs.goal.bit_flip import BitFlip
from jaxenvs.envs.goal.point_maze import PointMaze
from jaxenvs.envs.goal.point_reach import PointReach

__all__ = ["BitFlip", "PointMaze", "PointReach"]
