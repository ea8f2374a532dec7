"""Speed trick: an `Info` with hundreds of columns travels through a step as a few stacks.

XLA takes milliseconds to compile each operation on each array, and longer the more of them a loop
carries. A `Bundle` has its batch axes first, so whatever works on rows works on it. Users never
see one, and a narrow info is left as it is.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxenvs.core import trees
from jaxenvs.core.info import Info, padding
from jaxenvs.core.trees import Tree
from jaxenvs.numerics import fusion

_WIDE = 64  # Arrays, so half as many keys. Past it, reading one column computes them all.
_FUSED = 8  # XLA makes one kernel of a concatenation with up to this many operands.


class Bundle(struct.PyTreeNode):
    """An info's arrays, with those of one shape and dtype stacked after the batch axes."""

    stacks: list[Any]
    structure: Any = struct.field(pytree_node=False)
    places: tuple[tuple[int, int], ...] = struct.field(pytree_node=False)  # Stack and position.
    rank: int = struct.field(pytree_node=False)  # Of the first stack, less its batch axes.

    @property
    def axis(self) -> int:
        """The one that the arrays are stacked on."""
        return self.stacks[0].ndim - self.rank

    def split(self, pick: Any) -> Info:
        """The info whose arrays are `pick(stack, position)`."""
        return self.structure.unflatten(pick(stack, position) for stack, position in self.places)


def is_wide(info: Info | None) -> bool:
    """Whether it is bundled."""
    return len(jax.tree.leaves(info)) > _WIDE


def _bundled(info: Info, stack: Any) -> Any:
    if not is_wide(info):
        return info
    leaves, structure = trees.flatten(info)
    groups: dict[Any, list[Any]] = {}
    places = []
    for leaf in leaves:
        group = groups.setdefault(kind := (leaf.shape, leaf.dtype), [])
        places.append((list(groups).index(kind), len(group)))
        group.append(leaf)
    rank = leaves[0].ndim - len(info.shape) + 1
    return Bundle([stack(group) for group in groups.values()], structure, tuple(places), rank)


def template(like: Info) -> Any:
    """The template of what `close` gives."""
    return _bundled(like, lambda group: trees.with_axes(group[0], len(group)))


def close(info: Any) -> Any:
    """A `Bundle` of a wide info, and anything else as it is. One just opened costs nothing."""
    if not (isinstance(info, Info) and is_wide(info)):
        return info
    return vars(info).get("bundle") or _stack(info)


@jax.jit
def _stack(info: Info) -> Bundle:
    def stack(group: list[jax.Array]) -> jax.Array:
        parts = [jnp.stack(group[at : at + _FUSED]) for at in range(0, len(group), _FUSED)]
        return jnp.moveaxis(jnp.concatenate(fusion.once(parts)), 0, len(info.shape))

    return _bundled(info, stack)


def as_info(bundle: Any) -> Info:
    """What `close` was given."""
    if not isinstance(bundle, Bundle):
        return bundle
    info = _split(bundle)
    if trees.is_traced(bundle):
        vars(info)["bundle"] = bundle
    return info


@jax.jit
def _split(bundle: Bundle) -> Info:
    stacks = [jnp.moveaxis(stack, bundle.axis, 0) for stack in bundle.stacks]
    # Slices at positions that XLA cannot see share one kernel.
    stacks, at = fusion.once((stacks, list(np.arange(max(map(len, stacks)), dtype=np.uint32))))
    return bundle.split(
        lambda stack, i: jax.lax.dynamic_index_in_dim(stacks[stack], at[i], 0, False)
    )


def views(bundle: Any) -> Info:
    """`as_info` for NumPy arrays, which it writes through to."""
    if not isinstance(bundle, Bundle):
        return bundle
    return bundle.split(lambda stack, i: np.moveaxis(bundle.stacks[stack], bundle.axis, 0)[i])


def pad(info: Any, like: Info) -> Any:
    """`padding.pad`, from and to what `close` gives."""
    if isinstance(info, Bundle) and trees.without_axes(info, info.axis) == template(like):
        return info
    return close(padding.pad(as_info(info), like))


def closed(tree: Tree) -> Tree:
    """`tree`, with its wide infos bundled."""
    return jax.tree.map(close, tree, is_leaf=lambda node: isinstance(node, Info))


def opened(tree: Tree) -> Tree:
    """`tree`, as users see it."""
    return jax.tree.map(as_info, tree, is_leaf=lambda node: isinstance(node, Bundle))
