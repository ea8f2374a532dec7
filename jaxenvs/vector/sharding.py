"""Running a native batch over a mesh. Each device steps its own envs, and none talks to another."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import PyTree


def check_mesh(mesh: Any, num_envs: int) -> None:
    """Refuse a mesh that cannot hold this many envs evenly."""
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise UsageError(
            f"mesh must be a jax.sharding.Mesh with one axis, not {mesh!r}. "
            "Use jax.make_mesh((jax.device_count(),), ('envs',))."
        )
    if num_envs % mesh.size:
        raise UsageError(
            f"{num_envs} envs do not divide evenly over {mesh.size} devices. "
            f"Use a multiple, such as {num_envs + -num_envs % mesh.size}."
        )


def compile_over(
    mesh: Mesh | None, fn: Callable[..., Any], shared_arguments: int = 0
) -> Callable[..., Any]:
    """Jit `fn`, whose results and later arguments have a row for each env."""
    if mesh is None:
        return jax.jit(fn)
    by_env = PartitionSpec(mesh.axis_names[0])

    def sharded(*args: PyTree) -> Any:
        specs = tuple(PartitionSpec() if i < shared_arguments else by_env for i in range(len(args)))
        if mesh.axis_types[0] == AxisType.Explicit:
            placements = (NamedSharding(mesh, spec) for spec in specs)
            args = tuple(map(jax.reshard, args, placements))
        # Under shard_map a reset's `cond` is decided on each device. Plain jit would all-reduce.
        local = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=by_env, check_vma=False)
        return local(*args)

    return jax.jit(sharded)
