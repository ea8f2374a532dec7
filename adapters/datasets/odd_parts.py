"""The parts of a dataset that no JAX array can hold. They are loaded as text infos."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from jaxtyping import PyTree

from jaxenvs.core import conform, spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import strings

from . import layout
from .layout import Columns

TEXT = ":text"  # Ends the key of numbers given as text, so that no one takes the codes for them.
Keys = tuple[Any, ...]


def parts(space: Space[Any], keys: Keys = ()) -> Iterator[tuple[Keys, Space[Any]]]:
    """Each leaf of any space, with the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        for key, child in _children(space):
            yield from parts(child, (*keys, key))
    else:
        yield keys, space


def _children(space: Any) -> list[tuple[Any, Space[Any]]]:
    return list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))


def is_array(space: Space[Any]) -> bool:
    """Whether a leaf space's values are arrays of one shape."""
    return isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete)


def rebuild(space: Space[Any], leaf: Callable[[Keys], Any], keys: Keys = ()) -> PyTree:
    """The space's tree, without the leaves for which `leaf` gives None."""
    if not isinstance(space, Dict | Tuple):
        return leaf(keys)
    children = {key: rebuild(child, leaf, (*keys, key)) for key, child in _children(space)}
    kept = {key: child for key, child in children.items() if child is not None}
    if children and not kept:
        return None
    return kept if isinstance(space, Dict) else tuple(kept.values())


def narrow_part(space: Any, values: np.ndarray, path: str) -> np.ndarray:
    """A leaf space's values in JAX's dtype. Those inside the space stay inside it."""
    narrow = conform.narrowed(values, spaces.dtype_of(space), path)
    if narrow.dtype.kind != "f" or narrow.dtype == values.dtype:
        return narrow
    is_inside = (values >= space.low) & (values <= space.high)
    low, high = (np.broadcast_to(bound, narrow.shape) for bound in spaces.inner_bounds(space))
    return np.clip(narrow, low, high, out=narrow, where=is_inside)


def as_text(rows: Any) -> np.ndarray:
    """A string for each row, with every digit."""
    plain = (row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in rows)
    return np.array([str(row) for row in plain], object)


def narrow_infos(episodes: Sequence[Columns]) -> list[str]:
    """Give the columns JAX's dtypes, in place. Those that have none become text, and are listed."""
    forms: dict[str, set[int | None]] = collections.defaultdict(set)
    narrowed: list[Columns] = [{} for _ in episodes]
    odd = set()
    for columns, narrow in zip(episodes, narrowed, strict=True):
        for name, column in columns.items():
            is_text = column.dtype == object and column.ndim == 1
            forms[name].add(None if is_text else column.ndim)
            if (fitted := column if is_text else _narrow_info(column)) is None:
                odd.add(name)
            else:
                narrow[name] = fitted
    dicts = {name[:at] for name in forms for at, letter in enumerate(name) if letter == "/"}
    odd |= {name for name in forms if len(forms[name]) > 1 or name in dicts}
    odd -= {name + layout.SHAPE for name in odd}
    for columns, narrow in zip(episodes, narrowed, strict=True):
        columns.update({name: column for name, column in narrow.items() if name not in odd})
        for name in odd & columns.keys():
            rows: Any = columns.pop(name)
            if (shapes := columns.pop(name + layout.SHAPE, None)) is not None:
                rows = [row[tuple(map(slice, at))] for row, at in zip(rows, shapes, strict=True)]
            columns[name + TEXT] = as_text(rows)
            if (mask := columns.pop(layout.mask_name(name), None)) is not None:
                columns[layout.mask_name(name + TEXT)] = mask
                columns[name + TEXT][~mask] = ""
    return sorted(odd)


def _narrow_info(column: np.ndarray) -> np.ndarray | None:
    if column.dtype.kind not in "biufc" or column.dtype.char in "gG":  # Or a long double.
        return None
    try:
        return conform.narrowed(column, jax.dtypes.canonicalize_dtype(column.dtype), "")
    except UsageError:
        return None


def drop_uncodable(episodes: Sequence[Columns]) -> list[str]:
    """Remove and list the text columns in which a string shares its code with another."""
    texts: dict[str, set[str]] = collections.defaultdict(set)
    for columns in episodes:
        for name, column in columns.items():
            if column.dtype == object:
                texts[name].update(column)
    dropped = []
    for name in sorted(texts):
        try:
            for text in sorted(texts[name]):
                strings.encode(text)
        except UsageError:
            dropped.append(name)
            for columns in episodes:
                columns.pop(name, None)
                columns.pop(layout.mask_name(name), None)
    return dropped
