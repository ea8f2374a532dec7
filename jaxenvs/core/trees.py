"""Operations on pytrees whose leaves share leading batch axes."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, PyTree

from jaxenvs.core.errors import UsageError

Tree = TypeVar("Tree")  # A pytree that comes back with the same structure.


def flatten(tree: object, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose declared result type a checker cannot read."""
    return jax.tree.flatten(tree, is_leaf)


def same_structure(one: object, other: object) -> bool:
    """Whether two trees have the same containers and keys."""
    return flatten(one)[1] == flatten(other)[1]


def same_shapes(one: PyTree, other: PyTree) -> bool:
    """Whether two trees have the same structure, and leaves of the same shapes."""
    try:
        chex.assert_trees_all_equal_shapes(*jax.tree.map(jax.typeof, (one, other)))
    except AssertionError:
        return False
    return True


def is_same(one: object, other: object) -> bool:
    """Whether two trees hold the very same arrays, so that nothing was computed between them."""
    return same_structure(one, other) and jax.tree.all(jax.tree.map(operator.is_, one, other))


def with_axes(tree: PyTree, *axes: int) -> PyTree[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of `tree`, with these axes in front."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*axes, *leaf.shape), leaf.dtype), tree)


def without_axes(tree: PyTree, count: int) -> PyTree[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of `tree`, less its first `count` axes."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[count:], leaf.dtype), tree)


def fresh_containers(tree: Tree) -> Tree:
    """The same leaves in new dicts and lists, for a caller's function that may assign into them."""
    return jax.tree.map(lambda leaf: leaf, tree)


def detached(tree: Tree) -> Tree:
    """`tree` with copies of its NumPy arrays, for a call that returns before it has read them.

    Dispatch is asynchronous, and JAX does not copy an array that happens to be aligned.
    """
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def where(condition: Bool[ArrayLike, "*batch"], if_true: Tree, if_false: Tree) -> Tree:
    """Choose whole rows. `condition` has the leaves' leading axes."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(expand_like(condition, a), a, b)

    return jax.tree.map(choose, if_true, if_false)


def any_of(flags: Iterable[Any]) -> Any:
    """The elementwise "or" of one or more arrays."""
    return functools.reduce(operator.or_, flags)


def zero_unless(condition: Bool[ArrayLike, "*batch"], tree: Tree) -> Tree:
    """Zero the rows where `condition` is false."""
    return where(condition, tree, jax.tree.map(jnp.zeros_like, tree))


def expand_like(rows: ArrayLike, leaf: ArrayLike) -> jax.Array:
    """Append axes of size 1, so that one value for each row broadcasts against `leaf`."""
    return jnp.reshape(rows, jnp.shape(rows) + (1,) * (jnp.ndim(leaf) - jnp.ndim(rows)))


def rows(tree: Tree, indices: ArrayLike | slice | tuple[ArrayLike | slice, ...] | None) -> Tree:
    """Index every leaf along its first axis."""
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def pad_to(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Pad the trailing axes with zeros, up to `shape`."""
    lead = array.ndim - len(shape)
    widths = [(0, want - have) for want, have in zip(shape, array.shape[lead:], strict=True)]
    return jnp.pad(array, [(0, 0)] * lead + widths) if any(w for _, w in widths) else array


def is_traced(tree: object) -> bool:
    """Whether any leaf belongs to a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Whether a `jit`, a `scan` or the like is tracing the caller, whatever its arguments are."""
    return is_traced(jnp.zeros(()) + 0)


def check_concrete(tree: object, method: str, advice: str = "") -> None:
    """Refuse a call under a transformation."""
    if is_traced(tree):
        raise UsageError(f"{method} needs concrete arrays. Call it outside jit{advice}.")


def describe(leaf: object) -> str:
    """A short form such as `float32[8,4]`."""
    if not hasattr(leaf, "dtype") or not hasattr(leaf, "shape"):
        return repr(leaf)
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def summarize(tree: object) -> str:
    """One line for a repr: the values of small arrays, the shapes of large ones."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {summarize(item)}" for key, item in tree.items()) + "}"
    if isinstance(tree, tuple | list):
        return "(" + ", ".join(map(summarize, tree)) + ")"
    if not isinstance(tree, jax.Array | np.ndarray):
        return repr(tree)
    if is_traced(tree) or tree.size > 8 or jnp.issubdtype(tree.dtype, jax.dtypes.prng_key):
        return describe(tree)
    return " ".join(np.array2string(np.asarray(tree), precision=3, separator=", ").split())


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
