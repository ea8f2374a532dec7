"""Running a native batch over a mesh. Each device steps its own envs, and none talks to another."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxenvs.core import placement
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

    def sharded(*args: PyTree) -> Any:
        # Under shard_map a reset's `cond` is decided on each device. Plain jit would all-reduce.
        axes = tuple(None if index < shared_arguments else 0 for index in range(len(args)))
        return placement.on_each_device(mesh, fn, axes, 0)(*args)

    return jax.jit(sharded)
