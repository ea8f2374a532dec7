"""A wrapper's work on a sharded batch: each device does its own envs' rows."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxenvs.core.trees import PyTree


def run(mesh: Mesh | None, fn: Callable[..., Any], shared: PyTree, by_env: PyTree) -> Any:
    """Call `fn(shared, by_env)`, which returns such a pair too, on each device's rows."""
    if mesh is None:
        return fn(shared, by_env)
    specs = PartitionSpec(), PartitionSpec(mesh.axis_names[0])
    if mesh.axis_types[0] == AxisType.Explicit:
        shared = jax.reshard(shared, NamedSharding(mesh, specs[0]))
        by_env = jax.reshard(by_env, NamedSharding(mesh, specs[1]))
    local = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return local(shared, by_env)


def total(mesh: Mesh | None, tree: PyTree) -> PyTree:
    """Inside `run`: the sum of `tree` over the devices."""
    return tree if mesh is None else jax.lax.psum(tree, mesh.axis_names[0])
