"""`tree[index]`, for a tree whose leaves share leading axes."""

from typing import Any

import jax
import numpy as np

from jaxenvs.core.trees import Tree, is_traced


def index_leading(tree: Tree, index: Any, shape: tuple[int, ...]) -> Tree:
    """Index the leading axes `shape` of every leaf, as NumPy would index an array of that shape."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(np.array(part) if isinstance(part, list | np.ndarray) else part for part in parts)
    # JAX would clamp an index that is out of range, and let a spare one reach a leaf's own axes.
    if is_traced(parts):
        jax.eval_shape(lambda rows: rows[parts], jax.ShapeDtypeStruct(shape, bool))
    else:
        np.broadcast_to(False, shape)[parts]
    has_ellipsis = any(part is Ellipsis for part in parts)

    used = len(shape) if has_ellipsis else sum(map(_axes_used, parts))

    def index_leaf(path: Any, leaf: Any) -> Any:
        if leaf.shape[:used] != shape[:used]:
            raise IndexError(
                f"{jax.tree_util.keystr(path)} has the shape {leaf.shape}, which does not start "
                f"with {shape[:used]}. Leave it out first, as in traj.replace(aux=None)."
            )
        return leaf[parts + (slice(None),) * (leaf.ndim - len(shape)) * has_ellipsis]

    return jax.tree.map_with_path(index_leaf, tree)


def _axes_used(part: Any) -> int:
    return 0 if part is None else part.ndim if getattr(part, "dtype", None) == np.bool_ else 1
