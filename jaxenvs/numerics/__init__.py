"""What exists to suit XLA. Env authors get the fast functions that the built-in envs use."""

from jaxenvs.numerics.threefry import uniform
from jaxenvs.numerics.trig import cos, sin

__all__ = ["cos", "sin", "uniform"]
