"""Operations on pytrees whose leaves share leading batch axes."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any


def flatten(tree: PyTree, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose declared result type a checker cannot read."""
    return jax.tree.flatten(tree, is_leaf)


def same_structure(one: PyTree, other: PyTree) -> bool:
    """Whether two trees have the same containers and keys."""
    return flatten(one)[1] == flatten(other)[1]


def fresh_containers(tree: PyTree) -> PyTree:
    """The same leaves in new dicts and lists, for a caller's function that may assign into them."""
    return jax.tree.map(lambda leaf: leaf, tree)


def where(condition: Any, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Choose whole rows. `condition` has the leaves' leading axes."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(expand_like(condition, a), a, b)

    return jax.tree.map(choose, if_true, if_false)


def zero_unless(condition: Any, tree: PyTree) -> PyTree:
    """Zero the rows where `condition` is false."""
    return where(condition, tree, jax.tree.map(jnp.zeros_like, tree))


def expand_like(rows: Any, leaf: Any) -> jax.Array:
    """Append axes of size 1, so that one value for each row broadcasts against `leaf`."""
    return jnp.reshape(rows, jnp.shape(rows) + (1,) * (jnp.ndim(leaf) - jnp.ndim(rows)))


def rows(tree: PyTree, indices: Any) -> PyTree:
    """Index every leaf along its first axis."""
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def pad_to(array: Any, shape: tuple[int, ...]) -> jax.Array:
    """Pad the trailing axes with zeros, up to `shape`."""
    lead = array.ndim - len(shape)
    widths = [(0, want - have) for want, have in zip(shape, array.shape[lead:], strict=True)]
    return jnp.pad(array, [(0, 0)] * lead + widths) if any(w for _, w in widths) else array


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf belongs to a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def describe(leaf: Any) -> str:
    """A short form such as `float32[8,4]`."""
    if not hasattr(leaf, "dtype") or not hasattr(leaf, "shape"):
        return repr(leaf)
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def summarize(tree: PyTree) -> str:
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
