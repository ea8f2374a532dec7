"""Actions as Gymnasium's and SB3's callers write them, and infos as they read them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Space, Tuple
from jaxtyping import PyTree

from jaxenvs.core import conform, spaces
from jaxenvs.core.backend import Spill
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, spill_ids_of
from jaxenvs.core.info.columns import Column, columns
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.vector import guards

from . import batches

_ABSENT = object()


def checked_actions(
    envs: VecEnv, actions: Any, running: np.ndarray, mask: np.ndarray | None
) -> PyTree[np.ndarray]:
    """A copy in the batch's dtypes. It refuses a bad action, which a compiled step cannot do."""

    def narrow(_: str, leaf: Space[Any], value: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # A waiting env's action is ignored, however large.
            return value.astype(spaces.dtype_of(leaf))

    space = guards.space_of(envs)
    actions = spaces.map_space(_loosened, space, _with_tuples(space, actions), path="actions")
    actions = guards.conform(envs, actions, envs.num_envs)
    guards.refuse_invalid(envs, actions, running, mask=mask)
    return spaces.map_space(narrow, space, actions)


def action_as_row(space: Space[Any], action: Any, path: str = "action") -> PyTree[np.ndarray]:
    """One env's action, as the actions of a batch of one."""

    def add_axis(path: str, leaf: Space[Any], value: object) -> np.ndarray:
        wanted = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        return np.asarray(conform.checked(value, wanted, path, kinds="biuf"))[None]

    return spaces.map_space(add_axis, space, _with_tuples(space, action), path=path)


def stacked_actions(space: Space[Any], actions: Any, count: int) -> PyTree[np.ndarray]:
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
    rows = (action_as_row(space, one, f"actions[{index}]") for index, one in enumerate(actions))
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
    """Cast ints to floats, and bools or whole floats to ints, as both libraries allow."""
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


def info_dicts(envs: VecEnv, info: Info) -> list[dict[str, Any]]:
    """Each env's info as it gave it, with the values that fitted no column."""
    return _with_spills(info, _spills_of(envs, info, True))


def info_columns(envs: VecEnv, info: Info, rows: np.ndarray | bool = True) -> dict[str, Any]:
    """Gymnasium's form of the infos of `rows`: a column and a `_key` mask for each key present."""
    infos = _columns(info, rows)
    if spills := _spills_of(envs, info, rows):
        chosen = np.broadcast_to(rows, envs.num_envs)
        dicts = [one if chosen[row] else {} for row, one in enumerate(_with_spills(info, spills))]
        for key in dict.fromkeys(spill.path[0] for spill in spills):
            infos[key], infos[f"_{key}"] = _gathered([one.get(key, _ABSENT) for one in dicts])
    return infos


def add_column(infos: dict[str, Any], key: str, values: object, present: np.ndarray) -> None:
    """Put in a column and its mask."""
    if key in infos or f"_{key}" in infos:
        raise UsageError(
            f"An info key of the env clashes with {key!r} or its mask '_{key}' in Gymnasium's "
            "vector infos. Rename the key."
        )
    infos[key], infos[f"_{key}"] = values, present.copy()


def _columns(info: Info, rows: np.ndarray | bool) -> dict[str, Any]:
    infos: dict[str, Any] = {}
    parents: dict[tuple[str, ...], Any] = {(): (infos, rows)}
    for column in columns(info):
        parent, has_parent = parents[column.path[:-1]]
        present = np.asarray(column.mask) & has_parent
        nested: dict[str, Any] = {}
        if is_dict := column.kind == "dict":
            parents[column.path] = nested, present
        if present.any():
            values = nested if is_dict else _column(column, present)
            add_column(parent, column.path[-1], values, present)
    return infos


def _column(column: Column, present: np.ndarray) -> np.ndarray:
    """An array of numbers if the present rows have one shape, or else of objects."""
    values = column.values
    if column.kind == "ragged" and ((shapes := column.shapes[present]) == shapes[0]).all():
        values = values[(slice(None), *map(slice, shapes[0]))]
    elif column.kind != "array":
        values = np.full(len(present), None, object)
        for row in np.flatnonzero(present).tolist():
            values[row] = column.item(row)
        return values
    values = np.array(values, _python_type(values.dtype) if values.ndim == 1 else None)
    values[~present] = 0
    return values


def _python_type(dtype: np.dtype[Any]) -> type | None:
    """Python's numbers make 64-bit columns in Gymnasium, and JAX holds them in this dtype."""
    kind = {"i": int, "f": float}.get(dtype.kind)
    return kind if kind and dtype == jax.dtypes.canonicalize_dtype(kind) else None


def _spills_of(envs: VecEnv, info: Info, rows: np.ndarray | bool) -> list[Spill]:
    """The values that these rows of the latest step spilled."""
    ids = spill_ids_of(info)
    if ids is None or not ids.any() or (batch := batches.inside(envs)) is None:
        return []
    wanted = {(row, int(ids[row])) for row in np.flatnonzero((ids != 0) & rows).tolist()}
    found, missing = [], set(wanted)
    for spill in reversed(batch.spills() if wanted else []):  # The latest come last.
        if (spill.env, spill.id) in wanted:
            found.append(spill)
            missing.discard((spill.env, spill.id))
        elif not missing:
            break
    return found[::-1]


def _with_spills(info: Info, spills: list[Spill]) -> list[dict[str, Any]]:
    dicts = info.to_list()
    for spill in spills:
        parent = dicts[spill.env]
        for key in spill.path[:-1]:
            parent = parent.setdefault(key, {})
        parent[spill.path[-1]] = spill.value()
    return dicts


def _gathered(values: list[Any]) -> tuple[Any, np.ndarray]:
    """The column and the mask for any Python values, one for each env."""
    present = np.array([value is not _ABSENT for value in values])
    given = [value for value in values if value is not _ABSENT]
    if all(isinstance(value, dict) for value in given):
        dicts: list[Any] = [{} if value is _ABSENT else value for value in values]
        nested: dict[str, Any] = {}
        for key in dict.fromkeys(key for one in given for key in one):
            add_column(nested, key, *_gathered([one.get(key, _ABSENT) for one in dicts]))
        return nested, present
    are_numbers = all(isinstance(value, int | float | np.number | np.ndarray) for value in given)
    if are_numbers and len(set(map(np.shape, given))) == 1:
        dense = np.array(given)
        column = np.zeros((len(values), *dense.shape[1:]), dense.dtype)
        column[present] = dense
        return column, present
    column = np.full(len(values), None, object)
    for row in np.flatnonzero(present).tolist():
        column[row] = values[row]
    return column, present
