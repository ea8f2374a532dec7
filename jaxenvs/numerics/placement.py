"""Working on, and reading, arrays that a mesh may have spread over devices and processes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxenvs.numerics.threefry import is_key


def _spec(mesh: Mesh, axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names[0])


def is_explicit(mesh: Mesh | None) -> bool:
    """Whether shardings over this mesh are part of arrays' types."""
    return mesh is not None and mesh.axis_types[0] == AxisType.Explicit


def shard_like(leaf: jax.Array, like: Any) -> jax.Array:
    """`leaf` with the sharding in another's type, if that has one."""
    sharding = like.sharding
    return leaf if sharding is None or sharding.mesh.empty else jax.reshard(leaf, sharding)


def whole(leaf: jax.Array) -> jax.Array:
    """`leaf` on every device, if its type says that it is spread over them."""
    sharding = jax.typeof(leaf).sharding
    is_spread = any(axis is not None for axis in sharding.spec)
    return jax.reshard(leaf, sharding.update(spec=PartitionSpec())) if is_spread else leaf


def place(mesh: Mesh | None, tree: PyTree, axis: int | None) -> PyTree:
    """Shard `tree` along the envs' axis, if the mesh's types make that the caller's job."""
    if mesh is None or not is_explicit(mesh):
        return tree
    return jax.reshard(tree, NamedSharding(mesh, _spec(mesh, axis)))


def on_each_device(
    mesh: Mesh | None, fn: Callable[..., Any], in_axes: tuple[int | None, ...], out_axes: Any
) -> Callable[..., Any]:
    """`fn` for a device's share of the envs. An axis runs over envs, or is None if none does."""
    if mesh is None:
        return fn
    in_specs, out_specs = jax.tree.map(
        lambda axis: _spec(mesh, axis), (in_axes, out_axes), is_leaf=lambda axis: axis is None
    )
    local = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return lambda *args: local(*(place(mesh, *pair) for pair in zip(args, in_axes, strict=True)))


def vmap_over(fn: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`fn`, vmapped over this many leading axes."""
    return jax.vmap(vmap_over(fn, axes - 1)) if axes else fn


def total(mesh: Mesh | None, tree: PyTree) -> PyTree:
    """In `on_each_device`: the sum of `tree` over the devices."""
    return tree if mesh is None else jax.lax.psum(tree, mesh.axis_names[0])


def replicate(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Under `jit`: give every device the whole of each array."""
    if mesh is None or is_explicit(mesh):
        return place(mesh, tree, None)
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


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
