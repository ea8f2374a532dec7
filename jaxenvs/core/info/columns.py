"""An `Info` as a flat list of columns, so that code which converts one need not walk its tree."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxenvs.core import trees
from jaxenvs.core.info import Info, Ragged, Text, columns_of, strings


class Column(NamedTuple):
    """One key of an `Info`, at any depth. In a template, its arrays are only shapes and dtypes.

    Attributes:
        path: the keys that lead to it.
        kind: what it holds. The keys of a "dict" are columns of their own.
        values: `[*batch, ...]`: padded if "ragged", int32 codes if "text", and None for a "dict".
        mask: `[*batch]`: where the key is present.
        shapes: `[*batch, rank]`: the true sizes if "ragged", or else None.
    """

    path: tuple[str, ...]
    kind: Literal["dict", "array", "ragged", "text"]
    values: Any
    mask: Any
    shapes: Any = None

    def item(self, row: int) -> str | np.ndarray:
        """One row of a NumPy column, as the env gave it: a string, or an array with no padding."""
        if self.kind == "text":
            return strings.decode(int(self.values[row]))
        sizes = self.shapes[row] if self.kind == "ragged" else ()
        return self.values[(row, *map(slice, sizes))].copy()

    def describe(self) -> str:
        """A few words for its type."""
        words = {"dict": "a dict", "text": "a string"}
        return words.get(self.kind) or trees.describe(self.values)


def columns(info: Info, parent: tuple[str, ...] = ()) -> list[Column]:
    """Every column of `info`, with each dict just before its keys. No array is copied."""
    found, masks = [], info.mask
    for key, stored in columns_of(info).items():
        path, mask = (*parent, key), masks[key]
        if isinstance(stored, Info):
            found += [Column(path, "dict", None, mask), *columns(stored, path)]
        elif isinstance(stored, Text):
            found.append(Column(path, "text", stored.values, mask))
        elif isinstance(stored, Ragged):
            found.append(Column(path, "ragged", stored.values, mask, stored.shapes))
        else:
            found.append(Column(path, "array", stored, mask))
    return found


def from_columns(columns: Iterable[Column], blank: Any, spill_ids: Any = None) -> Info:
    """The `Info` with these columns, in any order: the inverse of `columns`.

    Args:
        columns: they include the "dict" of each nested key.
        blank: an all-false mask. It gives the batch's shape to a dict with no keys.
        spill_ids: as from `spill_ids_of`.
    """
    children: dict[tuple[str, ...], list[Column]] = {}
    for column in columns:
        children.setdefault(column.path[:-1], []).append(column)

    def build(path: tuple[str, ...], ids: Any = None) -> Info:
        own = {column.path[-1]: column for column in children.get(path, ())}
        masks = {key: column.mask for key, column in own.items()}
        return Info({key: stored(column) for key, column in own.items()}, masks, blank, ids)

    def stored(column: Column) -> Any:
        if column.kind == "dict":
            return build(column.path)
        if column.kind == "ragged":
            return Ragged(column.values, column.shapes)
        return Text(column.values) if column.kind == "text" else column.values

    return build((), spill_ids)
