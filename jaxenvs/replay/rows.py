"""Speed trick: a row's fields lie side by side, so that a random read visits one place.

All 32-bit values share one matrix of words, and bools are bits in it. Every other dtype has a
matrix of its own, so that images stay uint8.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, Shaped

from jaxenvs.core.trees import pad_to

_WORDS = "uint32"
_BITS = 32

# Gives columns `start` to `stop` of a named matrix, for the rows that are being read.
Reader = Callable[[str, int, int], jax.Array]


class Column(NamedTuple):
    """Where one leaf lies. For bools, `start` counts bits, which come first among the words."""

    matrix: str
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _is_column(node: object) -> bool:
    return isinstance(node, Column)


class RowLayout:
    """The layout of one row, from a tree of its leaves' shapes and dtypes.

    Attributes:
        columns: that tree, with a `Column` for each leaf.
        widths: the width of each matrix, by the name of its dtype. None is 0.
    """

    def __init__(self, like: PyTree[jax.ShapeDtypeStruct]) -> None:
        bits = sum(leaf.size for leaf in jax.tree.leaves(like) if leaf.dtype == bool)
        self._bit_words = -(-bits // _BITS)
        ends = {"bool": 0, _WORDS: self._bit_words}

        def place(leaf: jax.ShapeDtypeStruct) -> Column:
            matrix = _WORDS if leaf.dtype.itemsize == 4 else leaf.dtype.name
            start = ends.get(matrix, 0)
            ends[matrix] = start + leaf.size
            return Column(matrix, start, leaf.shape, leaf.dtype)

        self.columns = jax.tree.map(place, like)
        self.widths = {name: end for name, end in ends.items() if end and name != "bool"}

    def pack(self, rows: PyTree[Array], axes: tuple[int, ...]) -> dict[str, jax.Array]:
        """The matrices that hold `rows`, whose leaves have these leading axes."""
        parts: dict[str, list[jax.Array]] = {}
        columns = jax.tree.leaves(self.columns, _is_column)
        for column, leaf in zip(columns, jax.tree.leaves(rows), strict=True):
            flat = leaf.reshape(*axes, math.prod(column.shape))
            if column.matrix == _WORDS:
                flat = lax.bitcast_convert_type(flat, jnp.uint32)
            parts.setdefault(column.matrix, []).append(flat)
        if self._bit_words:
            bits = pad_to(jnp.concatenate(parts["bool"], -1), (self._bit_words * _BITS,))
            bits = bits.reshape(*axes, self._bit_words, _BITS).astype(jnp.uint32)
            words = jnp.sum(bits << _positions(bits.shape), -1, jnp.uint32)
            parts.setdefault(_WORDS, []).insert(0, words)
        return {name: jnp.concatenate(parts[name], -1) for name in self.widths}


def unpack(columns: PyTree[Column], read: Reader, count: int) -> PyTree[Shaped[Array, "count ..."]]:
    """`count` rows of some of a layout's columns."""

    def unpack_one(column: Column) -> jax.Array:
        shape, size = (count, *column.shape), math.prod(column.shape)
        if not size:
            return jnp.zeros(shape, column.dtype)
        if column.dtype != np.bool_:
            values = read(column.matrix, column.start, column.start + size)
            return lax.bitcast_convert_type(values, column.dtype).reshape(shape)
        first, offset = divmod(column.start, _BITS)
        words = read(_WORDS, first, -(-(column.start + size) // _BITS))
        bits = words[..., None] >> _positions((*words.shape, _BITS))
        return (bits.reshape(count, -1)[:, offset : offset + size] & 1).astype(bool).reshape(shape)

    return jax.tree.map(unpack_one, columns, is_leaf=_is_column)


def as_bits(values: jax.Array) -> jax.Array:
    """Floats as integers, which are equal only if their bits are, and add 0 without a change."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return lax.bitcast_convert_type(values, np.dtype(f"uint{8 * values.dtype.itemsize}"))


def _positions(shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 1)
