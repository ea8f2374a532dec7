"""Writing observations and reading actions, with no value changed in silence."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


class ContractError(Exception):
    """An env gave something that its spaces or Gymnasium's API do not allow."""


def as_numbers(value: Any) -> np.ndarray | None:
    """`value` as an array of numbers, or None if it is something else."""
    try:
        array = np.asarray(value)
    except Exception:  # An object's `__array__` may raise anything.
        return None
    return array if array.dtype.kind in "biufc" else None


def cast_exactly(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray | None:
    """`array` as `dtype`, or None if that changes a value by more than a float's rounding."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if array.dtype.kind in "fc" and dtype.kind in "fc":
            same = np.isinf(cast) == np.isinf(array)
        else:
            same = (cast == array) & (cast.real.astype(array.dtype) == array)
    return cast if same.all() else None


class _LeafWriter:
    def __init__(self, column: np.ndarray, mask: np.ndarray | None, path: str) -> None:
        self._column, self._mask, self._path = column, mask, path
        self._rows = [column[row, ...] for row in range(len(column))]  # Indexing is slower.
        self._shape, dtype = column.shape[1:], column.dtype
        # A float that overflows becomes infinite, and the batch flags that as a fault.
        self._safe = (dtype, np.dtype(np.float64)) if dtype.kind == "f" else (dtype,)
        is_count = dtype.kind in "iu" and not self._shape
        self._counts = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if is_count else range(0)

    def write(self, row: int, value: Any) -> None:
        if type(value) is np.ndarray:
            if value.shape != self._shape or value.dtype not in self._safe:
                value = self._convert(value)
        elif not (type(value) in (int, np.int64) and int(value) in self._counts):
            value = self._convert(value)
        self._rows[row][...] = value
        if self._mask is not None:
            self._mask[row] = True

    def _convert(self, value: Any) -> np.ndarray:
        array, dtype = as_numbers(value), self._column.dtype
        if array is None:
            raise ContractError(f"{self._path} is {value!r}, not {dtype} numbers. Fix the env.")
        if array.shape != self._shape:
            if array.size != 1 or self._column[0].size != 1:
                raise ContractError(
                    f"{self._path} has shape {array.shape}, but its space has shape "
                    f"{self._shape}. Pad it in a wrapper, or correct observation_space."
                )
            array = array.reshape(self._shape)
        if dtype.kind == "f" and array.dtype.kind != "c":
            return array
        cast = cast_exactly(array, dtype)
        if cast is None:
            raise ContractError(
                f"{self._path} is {array.dtype} from {array.min()} to {array.max()}, which "
                f"{dtype} cannot hold. Correct the dtype of observation_space; for 64 bits, "
                "also turn on jax_enable_x64."
            )
        return cast

    def clear(self, row: int) -> None:
        self._column[row] = 0
        if self._mask is not None:
            self._mask[row] = False


class _BranchWriter:
    def __init__(self, columns: Any, masks: Any, path: str) -> None:
        self._is_dict, self._path = isinstance(columns, dict), path
        self._parts = {
            key: obs_writer(columns[key], masks and masks[key], f"{path}[{key!r}]")
            for key in (columns if self._is_dict else range(len(columns)))
        }

    def write(self, row: int, value: Any) -> dict[Any, Any]:
        if self._is_dict and isinstance(value, Mapping):
            for key in self._parts.keys() - value.keys():
                self._parts[key].clear(row)
            items: Any = value.items()
        elif not self._is_dict and hasattr(value, "__len__") and len(value) == len(self._parts):
            items = enumerate(value)
        else:
            wanted = "a dict" if self._is_dict else f"a tuple of {len(self._parts)}"
            raise ContractError(
                f"{self._path} is a {type(value).__name__}, but its space needs {wanted}. "
                "Fix the env, or correct observation_space."
            )
        undeclared = {}
        for key, item in items:
            if key not in self._parts:
                undeclared[key] = item
            elif inner := self._parts[key].write(row, item):
                undeclared[str(key)] = inner
        return undeclared

    def clear(self, row: int) -> None:
        for part in self._parts.values():
            part.clear(row)


def obs_writer(columns: Any, masks: Any = None, path: str = "obs") -> Any:
    """An object whose `write(row, obs)` fills a tree of columns, and gives any undeclared keys."""
    kind = _LeafWriter if isinstance(columns, np.ndarray) else _BranchWriter
    return kind(columns, masks, path)


def with_undeclared(info: Any, undeclared: Mapping[Any, Any] | None) -> Any:
    """An info, checked, with an observation's undeclared keys. One that clashes gets "obs/"."""
    if info is None:
        info = {}
    if not isinstance(info, Mapping):
        raise ContractError(f"info is a {type(info).__name__}, not a dict. Fix the env.")
    moved = {f"obs/{k}" if k in info else k: value for k, value in (undeclared or {}).items()}
    return {**info, **moved}


def as_reward(reward: Any) -> float:
    """One number, or an error."""
    if isinstance(reward, float | int | np.floating):
        return float(reward)
    array = as_numbers(reward)
    if array is None or array.shape:
        found = f"is {reward!r}" if array is None else f"has shape {array.shape}"
        raise ContractError(f"reward {found}, but must be one number, of shape (). Fix the env.")
    return float(array)


def action_reader(columns: Any, space: Any) -> Callable[[int], Any]:
    """A function from a row to its action, in the space's dtypes. The env may keep or alter it."""
    if type(columns) is dict:
        named = {key: action_reader(columns[key], part) for key, part in space.spaces.items()}
        return lambda row: {key: read(row) for key, read in named.items()}
    if type(columns) is tuple:
        readers = list(map(action_reader, columns, space.spaces))
        return lambda row: tuple(read(row) for read in readers)
    copy = columns.astype(space.dtype)
    return (lambda row: copy[row, ...]) if isinstance(space, spaces.Box) else list(copy).__getitem__
