"""Speed trick: many small arrays cross between XLA and the host as a few blocks.

Each argument or result of a callback costs Python time, and an env can have dozens of info keys.
On the host the arrays are views of one piece of memory. In XLA they are slices, which fuse.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core.trees import flatten

_LARGE = 2**14  # An array of this many bytes gets its own block, so XLA need not copy it out.
_ALIGNMENT = 64


class _Place(NamedTuple):
    block: int
    start: int  # In the block's units, like `stop`.
    stop: int


def _unit(dtype: Any) -> np.dtype[Any]:
    """A block's dtype. None is 64 bits wide, since a callback's thread may have x64 off."""
    return np.dtype(np.uint32 if np.dtype(dtype).itemsize >= 4 else np.uint8)


class Packing:
    """Where each leaf of a tree of shapes and dtypes lies.

    Attributes:
        blocks: the shape and dtype of each block. None is empty.
        nbytes: the memory that they need on the host.
    """

    def __init__(self, like: PyTree) -> None:
        self._leaves, self._structure = flatten(like)
        self._places: dict[int, _Place] = {}  # By leaf. An empty leaf has none.
        self.blocks: list[jax.ShapeDtypeStruct] = []
        shared: dict[Any, int] = {}
        # The widest dtypes go first, so that every leaf is aligned.
        for index, leaf in sorted(enumerate(self._leaves), key=lambda x: -x[1].dtype.itemsize):
            nbytes, unit = math.prod(leaf.shape) * leaf.dtype.itemsize, _unit(leaf.dtype)
            if not nbytes:
                continue
            block = len(self.blocks)
            if nbytes < _LARGE:
                block = shared.setdefault(unit, block)
            if block == len(self.blocks):
                self.blocks.append(jax.ShapeDtypeStruct((0,), unit))
            start = self.blocks[block].size
            self._places[index] = _Place(block, start, start + nbytes // unit.itemsize)
            self.blocks[block] = jax.ShapeDtypeStruct((self._places[index].stop,), unit)
        self._offsets, self.nbytes = [], 0
        for one in self.blocks:
            self._offsets.append(self.nbytes)
            self.nbytes += -(-one.size * one.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def views(self, memory: Any = None) -> tuple[list[np.ndarray], PyTree]:
        """The blocks and the tree, as NumPy views of `memory` (by default, new zeros)."""
        memory = np.zeros(self.nbytes, np.uint8) if memory is None else memory
        blocks: list[np.ndarray] = [
            np.ndarray(block.shape, block.dtype, memory, offset)
            for block, offset in zip(self.blocks, self._offsets, strict=True)
        ]

        def view(index: int, leaf: Any) -> np.ndarray:
            if index not in self._places:
                return np.zeros(leaf.shape, leaf.dtype)
            block, start, stop = self._places[index]
            return blocks[block][start:stop].view(leaf.dtype).reshape(leaf.shape)

        return blocks, self._structure.unflatten([view(*x) for x in enumerate(self._leaves)])

    def pack(self, tree: PyTree) -> list[jax.Array]:
        """Traced: the blocks that hold `tree`."""
        values = self._structure.flatten_up_to(tree)
        parts: list[list[jax.Array]] = [[] for _ in self.blocks]
        for index, place in self._places.items():
            value = jax.lax.stop_gradient(jnp.asarray(values[index], self._leaves[index].dtype))
            value = value.astype(np.uint8) if value.dtype == bool else value
            unit = self.blocks[place.block].dtype
            parts[place.block].append(jax.lax.bitcast_convert_type(value, unit).ravel())
        return [jnp.concatenate(part) for part in parts]

    def unpack(self, blocks: list[jax.Array]) -> PyTree:
        """Traced: the tree that `blocks` hold."""

        def read(index: int, leaf: Any) -> jax.Array:
            if index not in self._places:
                return jnp.zeros(leaf.shape, leaf.dtype)
            block, start, stop = self._places[index]
            units = blocks[block][start:stop]
            if leaf.dtype == bool:
                return units.reshape(leaf.shape).astype(bool)
            width = leaf.dtype.itemsize // units.dtype.itemsize
            units = units.reshape((*leaf.shape, width) if width > 1 else leaf.shape)
            return jax.lax.bitcast_convert_type(units, leaf.dtype)

        return self._structure.unflatten([read(*x) for x in enumerate(self._leaves)])
