"""Keeping some envs' rows of the caller's own data."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import ArrayLike, Bool, Int, PyTree

from jaxenvs.core.errors import UsageError
from jaxenvs.core.snapshot import Snapshot
from jaxenvs.core.trees import Tree, describe, flatten, is_traced
from jaxenvs.numerics import fusion, placement
from jaxenvs.numerics.threefry import is_key


def as_indices(
    indices: object, count: int, *, may_repeat: bool = False
) -> Int[np.ndarray, " kept"]:
    """Concrete positions below `count`, from positions or from a mask of that length."""
    if is_traced(indices):
        raise UsageError("take changes shapes, so call it outside jit. Inside, pause with active=.")
    array = np.asarray(indices)
    if array.dtype == bool and array.shape == (count,):
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(
            f"indices must be a list of ints, or a mask of {count} bools, not {describe(array)}."
        )
    outside = array[(array < 0) | (array >= count)]
    if outside.size:
        raise UsageError(f"Index {outside[0]} is out of range: there are {count} envs, from 0.")
    if not may_repeat and len(array) == count > 2 and array.max() <= 1:
        raise UsageError(f"indices is {array}, which looks like a mask. Make it bool.")
    return array.astype(int)


def _is_list_without_arrays(node: object) -> bool:
    """Such as a list of frames for each env, before the first. It must not pass unchanged."""
    return isinstance(node, list) and bool(node) and not jax.tree.leaves(node)


def _is_snapshot(node: object) -> bool:
    return isinstance(node, Snapshot)


def _as_traced(indices: object) -> jax.Array:
    array = jnp.asarray(indices)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UsageError(
            f"Traced indices must be a vector of ints, not {describe(array)}. A mask would change "
            "shapes, so use it outside jit. Inside, pause with active=."
        )
    return array


@functools.partial(jax.jit, static_argnums=2, inline=True)  # Eager indexing takes a millisecond.
def _take_rows(leaf: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    leaf, rows = map(placement.whole, (leaf, rows))
    index = (slice(None),) * axis + (rows,)
    return leaf.at[index].get(mode="clip" if is_key(leaf) else "fill", wrap_negative_indices=False)


def take(
    tree: Tree,
    indices: Int[ArrayLike, " kept"] | Bool[ArrayLike, " envs"] | Sequence[int],
    axis: PyTree[int | str | None] = 0,
) -> Tree:
    """Keep the rows `indices` of every array in `tree`, as `envs.take` does for a batch.

    Args:
        tree: arrays, in any containers. NumPy arrays stay NumPy arrays.
        indices: the positions to keep, in order, or a mask of bools. Positions may be traced: one
            that is then out of range gives NaN, True or an extreme integer, and in a snapshot a
            row that `restore` flags.
        axis: a tree prefix, like `vmap`'s `in_axes`. An int is the axis that runs over envs,
            None leaves a part alone, and "items" marks a list with one entry for each env.

    Examples:
        >>> take((np.arange(3), ["a", "b", "c"]), [2, 0], axis=(0, "items"))
        (array([2, 0]), ['c', 'a'])
    """
    lengths: dict[int, str] = {}
    has_snapshot = any(map(_is_snapshot, jax.tree.leaves(tree, _is_snapshot)))

    traced = functools.cache(lambda: fusion.stored(_as_traced(indices)))

    def positions(length: int, name: str) -> Any:
        lengths.setdefault(length, name)
        if len(lengths) > 1:
            found = " but ".join(f"{where} has {n}" for n, where in lengths.items())
            raise UsageError(f"The parts disagree on the number of envs: {found}. Check axis=.")
        if is_traced(indices):
            return traced()
        return as_indices(indices, length, may_repeat=has_snapshot)

    def take_part(prefix: KeyPath, part_axis: Any, part: PyTree) -> PyTree:
        def take_leaf(path: KeyPath, leaf: Any) -> Any:
            name = "tree" + jax.tree_util.keystr(prefix + path)
            if not -getattr(leaf, "ndim", 0) <= part_axis < getattr(leaf, "ndim", 0):
                raise UsageError(
                    f"{name} is {describe(leaf)}, which has no axis {part_axis}. In axis=, mark "
                    'it None to leave it alone, or its list "items" if that has one entry an env.'
                )
            rows, own_axis = positions(leaf.shape[part_axis], name), int(part_axis % leaf.ndim)
            if not is_traced((leaf, rows)):
                if not isinstance(leaf, jax.Array):
                    return leaf[(slice(None),) * own_axis + (rows,)]
                # A sharded batch, too, comes back unsharded.
                leaf = placement.gather(leaf, getattr(leaf.sharding, "mesh", None))
            return _take_rows(leaf, rows, own_axis)

        if part_axis is None:
            return part
        if isinstance(part_axis, int | np.integer):
            return jax.tree.map_with_path(take_leaf, part, is_leaf=_is_list_without_arrays)
        name = "tree" + jax.tree_util.keystr(prefix)
        if part_axis != "items" or not isinstance(part, list | tuple):
            raise UsageError(
                f'The axis for {name} is {part_axis!r}. Use an int, None, or "items" for a list.'
            )
        as_indices(indices, len(part), may_repeat=True)  # A list cannot be indexed under jit.
        return type(part)(part[row] for row in positions(len(part), name))

    try:
        flatten(axis, is_leaf=lambda node: node is None)[1].flatten_up_to(tree)
    except ValueError as error:
        raise UsageError(f"axis={axis!r} is not a prefix of the tree: {error}") from error
    return jax.tree.map_with_path(take_part, axis, tree, is_leaf=lambda node: node is None)
