"""Where replay runs. Over a mesh, each device keeps the rows of its own envs."""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxenvs.core import trees
from jaxenvs.core.trees import PyTree


def _spec(mesh: Mesh, axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names[0])


def place(mesh: Mesh | None, tree: PyTree, axis: int | None) -> PyTree:
    """Shard `tree` along the envs' axis, if the mesh's types make that the caller's job."""
    if mesh is None or mesh.axis_types[0] != AxisType.Explicit:
        return tree
    return jax.reshard(tree, NamedSharding(mesh, _spec(mesh, axis)))


def on_each_device(
    mesh: Mesh | None, fn: Callable[..., Any], in_axes: tuple[int | None, ...], out_axis: int | None
) -> Callable[..., Any]:
    """`fn` for a device's share of the envs. An axis runs over envs, or is None if none does."""
    if mesh is None:
        return fn
    specs = tuple(_spec(mesh, axis) for axis in in_axes)
    local = jax.shard_map(
        fn, mesh=mesh, in_specs=specs, out_specs=_spec(mesh, out_axis), check_vma=False
    )
    return lambda *args: local(*(place(mesh, *pair) for pair in zip(args, in_axes, strict=True)))


def first_env(mesh: Mesh | None, count: int) -> jax.Array:
    """In `on_each_device`: the index of the first of this device's `count` envs."""
    device = 0 if mesh is None else jax.lax.axis_index(mesh.axis_names[0])
    return jnp.uint32(device) * count


def of_all_envs(mesh: Mesh | None, values: jax.Array) -> jax.Array:
    """In `on_each_device`: a value for each env of every device."""
    return values if mesh is None else jax.lax.all_gather(values, mesh.axis_names[0], tiled=True)


def pool(mesh: Mesh | None, is_mine: jax.Array, rows: PyTree) -> PyTree:
    """In `on_each_device`: every row, each from the one device that has it."""
    if mesh is None:
        return rows
    summed = jax.lax.psum(trees.zero_unless(is_mine, rows), mesh.axis_names[0])
    return jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), summed, rows)


def memory_bytes(mesh: Mesh | None) -> float:
    """The most that the devices could hold, or infinity if that is not known."""
    devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    if devices[0].platform != "cpu":
        each = (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
        return each * (1 if mesh is None else mesh.size)
    if not hasattr(os, "sysconf"):
        return math.inf
    hosts = 1 if mesh is None else mesh.size / len(devices)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * hosts
