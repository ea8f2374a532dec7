"""Inside a caller's `shard_map`, an array's type says over which mesh axes it differs.

A loop's carry must keep its type. A counter that starts as zeros is the same on all devices, and
differs after one step, so it must be typed as differing from the start.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def is_manual() -> bool:
    """Whether the caller is inside a `shard_map`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _axes_of(leaf: object) -> frozenset[Any]:
    typed = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
    return getattr(getattr(typed, "manual_axis_type", None), "varying", frozenset())


def alike(tree: Tree, *others: object) -> Tree:
    """`tree`, with each array typed to differ wherever any array here does."""
    if not is_manual():
        return tree
    axes = frozenset().union(*map(_axes_of, jax.tree.leaves((tree, others))))

    def widen(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _axes_of(leaf), key=str))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(widen, tree)


def for_loop(carry: Tree, body: Callable[[Tree], object]) -> Tree:
    """A loop's first carry, typed to differ wherever the results of its body will."""
    return alike(carry, jax.eval_shape(body, alike(carry))) if is_manual() else carry
