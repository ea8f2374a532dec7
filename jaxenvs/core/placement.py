"""Reading arrays that a mesh may have spread over devices and processes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxenvs.core.keys import is_key
from jaxenvs.core.trees import PyTree


def replicate(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Under `jit`: give every device the whole of each array."""
    if mesh is None:
        return tree
    whole = NamedSharding(mesh, PartitionSpec())
    if mesh.axis_types[0] == AxisType.Explicit:
        return jax.reshard(tree, whole)
    return jax.lax.with_sharding_constraint(tree, whole)


_jit_replicate = jax.jit(replicate, static_argnums=1)


def gather(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Concrete arrays as unsharded ones. With several processes, all must call it."""
    if mesh is None:
        return tree

    def unshard(leaf: Any) -> jax.Array:
        if is_key(leaf):
            data = unshard(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = _jit_replicate(leaf, mesh)
        return jnp.asarray(jax.device_get(leaf))

    return jax.tree.map(unshard, tree)


def is_local(tree: PyTree) -> bool:
    """Whether this process can read all of these concrete arrays without the others."""
    return all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree))
