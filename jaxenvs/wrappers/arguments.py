"""Checks and conversions that the built-in wrappers' constructors share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Space
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError, explaining


def real_number(name: str, value: Any, low: float, high: float = math.inf) -> Any:
    """A finite scalar from `low` to `high`, as a float. A traced one is taken on trust."""
    if trees.is_traced(value) and np.shape(value) == ():
        return value
    array = np.asarray(value)
    is_number = array.shape == () and array.dtype.kind in "iuf" and np.isfinite(array)
    if not is_number or not low <= float(array) <= high:
        wanted = f"from {low} to {high}" if math.isfinite(high) else f"of at least {low}"
        raise UsageError(f"{name} must be a number {wanted}, not {value!r}.")
    return float(array)


def is_continuous(leaf: Space[Any]) -> bool:
    """Whether a leaf space is a `Box` of floats."""
    return isinstance(leaf, Box) and leaf.dtype.kind == "f"


def try_out(name: str, fn: object, trial: Callable[[PyTree], object], example: PyTree) -> None:
    """Trace the caller's function now, so that a mistake shows where the wrapper is made."""
    if not callable(fn):
        raise UsageError(f"{name} needs a function of one env's value, not {fn!r}.")
    advice = " It is compiled, so it must use jax.numpy for host envs too."
    with explaining(f"{name}'s fn", UsageError, advice):
        jax.eval_shape(trial, example)
