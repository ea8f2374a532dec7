"""Speed trick: hold a small vector as one array for each of its entries.

A batch of short vectors has a short last axis, which XLA does not vectorise on CPU. As columns,
the arithmetic runs along the batch, and the vector is put together only where it is read.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import PyTree

_WIDEST = 8


class Columns(struct.PyTreeNode):
    """The entries of a vector."""

    entries: tuple[jax.Array, ...]


def split(tree: PyTree, batch_axes: int = 0) -> PyTree:
    """Replace each short vector with its `Columns`."""

    def split_leaf(leaf: jax.Array) -> Any:
        if leaf.ndim != batch_axes + 1 or not 0 < leaf.shape[-1] <= _WIDEST:
            return leaf
        return Columns(tuple(leaf[..., index] for index in range(leaf.shape[-1])))

    return jax.tree.map(split_leaf, tree)


def join(tree: PyTree) -> PyTree:
    """Undo `split`."""
    return jax.tree.map(
        lambda node: jnp.stack(node.entries, axis=-1) if isinstance(node, Columns) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Columns),
    )


def all_finite(tree: PyTree, batch_axes: int = 1) -> jax.Array:
    """For each row, whether all its floats are finite."""
    leaves = jax.tree.leaves(split(tree, batch_axes))
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    verdicts = (jnp.isfinite(leaf).all(axis=range(batch_axes, leaf.ndim)) for leaf in floats)
    return functools.reduce(operator.and_, verdicts, jnp.ones(leaves[0].shape[:batch_axes], bool))
