"""Giving different infos one structure.

A *template* is an `Info` with no batch axes whose leaves need only a shape and a dtype.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, Ragged, Text, columns_of, describe_column, spill_ids_of
from jaxenvs.core.trees import pad_to

FLAG = jax.ShapeDtypeStruct((), np.bool_)
_SPILL_ID = jax.ShapeDtypeStruct((), np.int32)


def template(columns: dict[str, Any], *, can_spill: bool = False) -> Info:
    """The template with these columns."""
    return Info(columns, dict.fromkeys(columns, FLAG), FLAG, _SPILL_ID if can_spill else None)


def join_dtypes(dtypes: Iterable[Any]) -> np.dtype[Any]:
    """The dtype for values of all these dtypes. Integers with floats make at least float32."""
    distinct: set[np.dtype[Any]] = set(map(np.dtype, dtypes))
    floats = {dtype for dtype in distinct if jnp.issubdtype(dtype, jnp.inexact)}
    if floats and len(distinct) > 1:
        distinct = floats | {np.dtype(np.float32)}
    with jax.numpy_dtype_promotion("standard"):
        joined = np.dtype(jnp.result_type(*distinct))
    # With x64 off no integer holds both int32 and uint32. A float rounds, but does not wrap.
    wraps = not floats and not all(np.can_cast(dtype, joined) for dtype in distinct)
    return np.dtype(np.float32) if wraps else joined


def unite(templates: Sequence[Info], path: str = "info") -> Info:
    """The template that holds everything which any of `templates` holds."""
    found: dict[str, list[Any]] = {}
    for one in templates:
        for key, column in columns_of(one).items():
            found.setdefault(key, []).append(column)
    columns = {key: _unite_columns(found[key], f"{path}[{key!r}]") for key in found}
    return template(columns, can_spill=any(spill_ids_of(one) is not None for one in templates))


def _unite_columns(columns: list[Any], path: str) -> Info | Text | Ragged | jax.ShapeDtypeStruct:
    arrays = [column.values if isinstance(column, Ragged) else column for column in columns]
    kinds = [type(a) if isinstance(a, Info | Text) else a.ndim for a in arrays]
    for kind, column in zip(kinds, columns, strict=True):
        if kind != kinds[0]:
            raise UsageError(
                f"{path} is {describe_column(columns[0])} in one info and "
                f"{describe_column(column)} in another. Give the two different keys."
            )
    if kinds[0] is Info:
        return unite(columns, path)
    if kinds[0] is Text:
        return Text(jax.ShapeDtypeStruct((), np.int32))
    shape = tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
    values = jax.ShapeDtypeStruct(shape, join_dtypes(array.dtype for array in arrays))
    if any(isinstance(column, Ragged) or column.shape != shape for column in columns):
        return Ragged(values, jax.ShapeDtypeStruct((len(shape),), np.int32))
    return values


def absent(like: PyTree[jax.ShapeDtypeStruct], batch_shape: tuple[int, ...]) -> PyTree[Array]:
    """An info, or one column, with the structure of the template `like` and nothing present."""
    return jax.tree.map(lambda leaf: jnp.zeros(batch_shape + leaf.shape, leaf.dtype), like)


def pad(info: Info, like: Info) -> Info:
    """Give `info` the structure of a template that was united from its own."""
    columns, mask = {}, {}
    for key, wanted in columns_of(like).items():
        if key in info:
            columns[key] = _pad_column(columns_of(info)[key], wanted, info.mask[key])
            mask[key] = info.mask[key]
        else:
            columns[key], mask[key] = absent((wanted, FLAG), info.shape)
    spill_ids = spill_ids_of(info)
    if spill_ids is None and spill_ids_of(like) is not None:
        spill_ids = absent(_SPILL_ID, info.shape)
    return Info(columns, mask, None if columns else absent(FLAG, info.shape), spill_ids)


def _pad_column(column: Any, wanted: Any, present: jax.Array | np.ndarray) -> Any:
    if isinstance(wanted, Info):
        return pad(column, wanted)
    if isinstance(wanted, Text):
        return column
    if not isinstance(wanted, Ragged):
        return column.astype(wanted.dtype)
    if not isinstance(column, Ragged):
        shape = np.int32(column.shape[present.ndim :])
        shapes = jnp.broadcast_to(shape, (*present.shape, wanted.values.ndim))
        column = Ragged(column, jnp.where(present[..., None], shapes, 0))
    values = pad_to(column.values, wanted.values.shape).astype(wanted.values.dtype)
    return Ragged(values, column.shapes)
