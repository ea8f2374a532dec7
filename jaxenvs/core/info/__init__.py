"""`Info`: dicts whose keys differ, held as one pytree of padded columns and masks."""

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from flax import serialization, struct
from jaxtyping import Array, ArrayLike, Bool

from jaxenvs.core import old_formats
from jaxenvs.core.errors import suggest
from jaxenvs.core.info import strings
from jaxenvs.core.trees import check_concrete, describe, index_leading


class When(struct.PyTreeNode):
    """An info value that is present only where `condition` holds."""

    condition: Bool[ArrayLike, ""]
    value: object


def when(condition: Bool[ArrayLike, ""], value: object) -> When:
    """Make a native env's info key conditional.

    Args:
        condition: whether the key is present on this step.
        value: a number, an array, a string or a dict of those.

    Examples:
        >>> import jaxenvs
        >>> infos = [{"score": when(done, 7)} for done in (False, True)]
        >>> jaxenvs.stack_infos(infos).to_list()
        [{}, {'score': 7}]
    """
    return When(condition, value)


class Text(struct.PyTreeNode):
    """A column of strings, as the int32 codes of `jaxenvs.core.info.strings`."""

    values: Any


class Ragged(struct.PyTreeNode):
    """A column of arrays padded with zeros. `shapes` is int32 `[..., rank]`: the true sizes."""

    values: Any
    shapes: Any


@jax.tree_util.register_pytree_with_keys_class
class Info(Mapping[str, Any]):
    """The infos of many steps or envs: a pytree, and a mapping over the union of their keys.

    `info["k"]` is zero where the key was absent, and `info.mask["k"]` is true where it was
    present. A column is an array `[*batch, ...]`, or an `Info` for a nested dict. Any index but a
    string picks rows, as in `info[done]`. Make one with `stack_infos`.
    """

    def __init__(
        self,
        columns: dict[str, Any],
        mask: dict[str, Any],
        blank: Any = None,
        spill_ids: Any = None,
    ) -> None:
        self._columns = columns  # Each an array, an Info, a Text or a Ragged.
        self._mask = mask
        # With no key, no mask carries the batch's shape, so the all-false `blank` does. Spill ids
        # have that shape too, and share its place so that saved trees keep their entries.
        self._blank: Any = spill_ids if columns or spill_ids is not None else blank

    @property
    def mask(self) -> Mapping[str, Bool[Array | np.ndarray, "*batch"]]:
        """For each key, where it is present."""
        return MappingProxyType(self._mask)

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes that all columns share, such as `(T, N)`."""
        return tuple(next(iter(self._mask.values()), self._blank).shape)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return index_leading(self, key, self.shape)
        if key not in self._columns:
            raise KeyError(f"No info has {key!r}.{suggest(str(key), self)} Keys: {list(self)}")
        column = self._columns[key]
        return column.values if isinstance(column, Text | Ragged) else column

    def get(self, key: str, default: Any = None) -> Any:
        """The column `key`, or `default` if no info has it.

        Args:
            key: the column's name.
            default: what to give in its place.
        """
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: object) -> bool:
        return key in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._columns))

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Info({', '.join(f'{key}={describe_column(self[key])}' for key in self)})"

    def to_list(self) -> Any:
        """The original dicts, in lists nested over the leading axes (one dict if there are none).

        Scalars come back as Python numbers or strings, and arrays as NumPy arrays.
        """
        check_concrete(self, "to_list")
        dicts = _to_dicts(jax.tree.map(np.asarray, self))
        table = np.empty(len(dicts), object)
        table[:] = dicts
        return table.reshape(self.shape).tolist()

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        """The pytree protocol."""
        return [(jax.tree_util.GetAttrKey(name), part) for name, part in _parts(self).items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> "Info":
        """The pytree protocol."""
        info = object.__new__(cls)  # A library may put anything in place of a child.
        info._columns, info._mask, info._blank = children
        return info


def _parts(info: Info) -> dict[str, Any]:
    return {"columns": info._columns, "mask": info._mask, "blank": info._blank}


def _from_flax(like: Info, saved: Any) -> Info:
    parts = serialization.from_state_dict(_parts(like), old_formats.info(saved))
    return Info.tree_unflatten(None, parts.values())


serialization.register_serialization_state(
    Info, lambda info: serialization.to_state_dict(_parts(info)), _from_flax
)


def columns_of(info: Info) -> Mapping[str, Any]:
    """The columns as they are stored, with `Text` and `Ragged` still wrapped."""
    return MappingProxyType(info._columns)


def spill_ids_of(info: Info) -> Any:
    """Where values can spill: for each row the int32 id of its `Spill`s, or 0. Elsewhere None."""
    return None if info._blank is None or info._blank.dtype == bool else info._blank


def describe_column(column: object) -> str:
    """A few words for a column's type."""
    if isinstance(column, Text):
        return "a string"
    return describe(column.values if isinstance(column, Ragged) else column)


def _to_dicts(info: Info) -> list[dict[str, Any]]:
    """One dict for each row, in row-major order."""
    count, lead = int(np.prod(info.shape)), len(info.shape)
    dicts: list[dict[str, Any]] = [{} for _ in range(count)]

    def flat(array: np.ndarray) -> np.ndarray:
        return array.reshape(count, *array.shape[lead:])

    for key, column in columns_of(info).items():
        present = np.flatnonzero(info.mask[key])
        values: list[Any]
        if isinstance(column, Info):
            nested = _to_dicts(column)
            values = [nested[row] for row in present]
        else:
            array = flat(info[key])[present]
            values = array.tolist() if array.ndim == 1 else list(array)
        if isinstance(column, Text):
            values = [strings.decode(code) for code in values]
        elif isinstance(column, Ragged):
            shapes = flat(column.shapes)[present]
            values = [v[tuple(map(slice, s))] for v, s in zip(values, shapes, strict=True)]
        for row, value in zip(present, values, strict=True):
            dicts[row][key] = value
    return dicts
