"""A step's `Info` as a dict for each env, or as Gymnasium's columns and masks."""

from typing import Any

import jax
import numpy as np

from jaxenvs.core.backend import Spill
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, spill_ids_of
from jaxenvs.core.info.columns import Column, columns
from jaxenvs.core.vec_env import VecEnv

from . import batches

_ABSENT = object()


def as_dicts(envs: VecEnv, info: Info) -> list[dict[str, Any]]:
    """Each env's info as it gave it, with the values that fitted no column."""
    return _with_spills(info, _spills_of(envs, info, True))


def as_columns(envs: VecEnv, info: Info, rows: np.ndarray | bool = True) -> dict[str, Any]:
    """Gymnasium's form of the infos of `rows`: a column and a `_key` mask for each key present."""
    infos = _columns(info, rows)
    if spills := _spills_of(envs, info, rows):
        chosen = np.broadcast_to(rows, envs.num_envs)
        dicts = [one if chosen[row] else {} for row, one in enumerate(_with_spills(info, spills))]
        for key in dict.fromkeys(spill.path[0] for spill in spills):
            infos[key], infos[f"_{key}"] = _gathered([one.get(key, _ABSENT) for one in dicts])
    return infos


def add(infos: dict[str, Any], key: str, values: object, present: np.ndarray) -> None:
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
            add(parent, column.path[-1], nested if is_dict else _column(column, present), present)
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
    for spill in reversed(batch.spills() if wanted else []):  # A row's lie together, near the end.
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
            add(nested, key, *_gathered([one.get(key, _ABSENT) for one in dicts]))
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
