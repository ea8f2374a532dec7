"""From the actions that Gymnasium's and SB3's callers write to those that a batch takes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Space, Tuple
from jaxtyping import PyTree

from jaxenvs.core import conform, spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.vector import guards


def checked(
    envs: VecEnv, actions: Any, running: np.ndarray, mask: np.ndarray | None
) -> PyTree[np.ndarray]:
    """A copy in the batch's dtypes. In the compiled call a bad action would only be replaced."""

    def narrow(_: str, leaf: Space[Any], value: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # A waiting env's action is ignored, however large.
            return value.astype(spaces.dtype_of(leaf))

    space = guards.space_of(envs)
    actions = spaces.map_space(_loosened, space, _with_tuples(space, actions), path="actions")
    actions = guards.conform(envs, actions, envs.num_envs)
    guards.refuse_invalid(envs, actions, running, mask=mask)
    return spaces.map_space(narrow, space, actions)


def as_row(space: Space[Any], action: Any, path: str = "action") -> PyTree[np.ndarray]:
    """One env's action, as the actions of a batch of one."""

    def add_axis(path: str, leaf: Space[Any], value: object) -> np.ndarray:
        wanted = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        return np.asarray(conform.checked(value, wanted, path, kinds="biuf"))[None]

    return spaces.map_space(add_axis, space, _with_tuples(space, action), path=path)


def stacked(space: Space[Any], actions: Any, count: int) -> PyTree[np.ndarray]:
    """SB3's form, in which `actions[i]` is env i's, as one tree of arrays.

    A dict or a tuple of whole columns is taken too, where it cannot be read that way.
    """
    if not isinstance(space, Dict | Tuple) or isinstance(actions, Mapping):
        return actions
    length = len(list(actions)) if np.iterable(actions) else None
    if isinstance(space, Tuple) and count != length == len(space):
        return actions
    if length != count:
        raise UsageError(f"step needs a list of {count} actions, one for each env, not {actions}.")
    rows = (as_row(space, one, f"actions[{index}]") for index, one in enumerate(actions))
    return spaces.map_space(lambda _, __, *parts: np.concatenate(parts), space, *rows)


def _with_tuples(space: Space[Any], value: Any) -> Any:
    """Gymnasium reads an array as a tuple, along its first axis."""
    if isinstance(space, Tuple):
        value = tuple(value) if getattr(value, "ndim", 0) else value
        if isinstance(value, tuple | list) and len(value) == len(space):
            return tuple(map(_with_tuples, space.spaces, value))
    elif isinstance(space, Dict) and isinstance(value, Mapping) and value.keys() == space.keys():
        return {key: _with_tuples(space[key], part) for key, part in value.items()}
    return value


def _loosened(_: str, leaf: Space[Any], value: npt.ArrayLike) -> np.ndarray:
    """A value of another kind of dtype, if the libraries' users pass those and none is changed."""
    array = np.asarray(conform.as_array(value))
    wanted, given = spaces.dtype_of(leaf).kind, array.dtype.kind
    if wanted == "f" and given in "iu":
        return array.astype(float)
    if isinstance(leaf, Discrete) and given == "b":
        return array.astype(int)
    if isinstance(leaf, Box | MultiBinary) and wanted in "iu" and given == "f":  # As SB3 samples.
        with np.errstate(invalid="ignore"):
            whole = array.astype(np.int64)
        return whole if (whole == array).all() else array
    return array
