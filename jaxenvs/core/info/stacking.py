"""Turning plain dicts into an `Info`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.core import conform, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, Ragged, Text, When, columns_of, padding, strings


def from_dict(values: object, path: str = "info") -> Info:
    """One native env's info dict, which may hold tracers and `when`, as an `Info` with no axes."""
    if isinstance(values, Info):
        return values
    columns, mask = {}, {}
    for key, value in _checked_dict(values, path).items():
        if value is not None:
            columns[key], mask[key] = _column(value, f"{path}[{key!r}]")
    return Info(columns, mask, jnp.asarray(False))


def _checked_dict(values: object, path: str) -> Mapping[str, object]:
    if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
        raise UsageError(f"{path} must be a dict whose keys are strings, not {values!r}.")
    return values


def _column(value: object, path: str) -> tuple[Info | Text | jax.Array, jax.Array]:
    if isinstance(value, When):
        if jnp.shape(value.condition) != ():
            raise UsageError(
                f"{path} has a condition of shape {jnp.shape(value.condition)}. "
                "when() takes one bool for one env; use .any() or .all()."
            )
        column, present = _column(value.value, path)
        present &= jnp.asarray(value.condition, bool)
        return trees.zero_unless(present, column), present
    if isinstance(value, Mapping):
        return from_dict(value, path), jnp.asarray(True)
    if isinstance(value, str):
        return Text(jnp.int32(strings.encode(value))), jnp.asarray(True)
    array = jnp.asarray(value if trees.is_traced(value) else _narrow(value, path))
    return array.astype(array.dtype), jnp.asarray(True)  # The cast drops a weak type.


def _narrow(value: object, path: str) -> np.ndarray:
    """`value` in JAX's dtype for it, unless that would wrap or overflow."""
    exact = np.asarray(conform.as_array(value))
    if exact.dtype.kind in "OUSMm":
        raise UsageError(
            f"{path} is {value!r}. An info holds numbers, arrays of them, strings and dicts."
        )
    return conform.narrowed(exact, np.dtype(jax.dtypes.canonicalize_dtype(exact.dtype)), path)


def stack_infos(dicts: Sequence[Mapping[str, Any] | Sequence[Any]]) -> Info:
    """Pad dicts whose keys differ into one `Info`: the inverse of `to_list`.

    Args:
        dicts: a list of dicts, or nested lists of them. Each level becomes a leading axis.

    Examples:
        >>> info = stack_infos([{"a": 1}, {"a": 0.5, "b": True}])
        >>> info["a"].tolist(), info.mask["b"].tolist()
        ([1.0, 0.5], [False, True])
    """
    shape: tuple[int, ...] = ()
    flat: list[Any] = [dicts]
    while flat and all(isinstance(item, list | tuple) for item in flat):
        if len({len(item) for item in flat}) > 1:
            raise UsageError("The lists given to stack_infos differ in length. Make them equal.")
        shape += (len(flat[0]),)
        flat = [item for items in flat for item in items]
    if any(map(_needs_jax, flat)):
        infos = [from_dict(item) for item in flat]
        like = padding.unite(infos)
        padded = [padding.pad(info, like) for info in infos]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded)
    else:
        stacked = _stack_on_host(dict(enumerate(flat)), len(flat), "info")
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).reshape(shape + leaf.shape[1:]), stacked)


def _needs_jax(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_needs_jax, value.values()))
    return isinstance(value, When | Info | jax.core.Tracer)


def _stack_on_host(dicts: dict[int, Any], count: int, path: str) -> Info:
    """Stack in NumPy, a column at a time: one JAX call for each value would take far longer."""
    by_key: dict[str, dict[int, Any]] = {}
    for row, values in dicts.items():
        for key, value in _checked_dict(values, path).items():
            if value is not None:
                by_key.setdefault(key, {})[row] = value
    columns = {key: _stack_column(by_key[key], count, path, key) for key in by_key}
    mask = {key: np.isin(np.arange(count), list(by_key[key])) for key in by_key}
    return Info(columns, mask, np.zeros(count, bool))


def _stack_column(values: dict[int, object], count: int, parent: str, key: str) -> Any:
    path = f"{parent}[{key!r}]"
    if all(isinstance(value, Mapping) for value in values.values()):
        return _stack_on_host(values, count, path)
    items: dict[int, Any] = {
        row: _column(value, path)[0] if isinstance(value, Mapping) else _host_item(value, path)
        for row, value in values.items()
    }
    templates = [padding.template({key: item}) for item in items.values()]
    like = columns_of(padding.unite(templates, parent))[key]
    column = jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), like)
    for row, item in items.items():
        if isinstance(column, Text):
            column.values[row] = item.values
        elif isinstance(column, Ragged):
            column.values[(row, *map(slice, item.shape))] = item
            column.shapes[row] = item.shape
        else:
            column[row] = item
    return column


def _host_item(value: object, path: str) -> Text | np.ndarray:
    return Text(strings.encode(value)) if isinstance(value, str) else _narrow(value, path)
