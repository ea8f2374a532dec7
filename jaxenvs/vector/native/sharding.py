"""Running a native batch over a mesh. Each device steps its own envs, and none talks to another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import flatten
from jaxenvs.numerics import placement


def as_mesh(mesh: Any, num_envs: int) -> Mesh | None:
    """What `mesh=` stands for. One that cannot hold this many envs evenly is refused."""
    if isinstance(mesh, str) and mesh == "auto":
        mesh = Mesh(jax.local_devices(), ("envs",)) if jax.local_device_count() > 1 else None
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise UsageError(
            f'mesh must be "auto" or a jax.sharding.Mesh with one axis, not {mesh!r}. '
            "Use jax.sharding.Mesh(jax.devices(), ('envs',))."
        )
    if num_envs % mesh.size:
        raise UsageError(
            f"{num_envs} envs do not divide evenly over {mesh.size} devices. "
            f"Use a multiple, such as {num_envs + -num_envs % mesh.size}."
        )
    return mesh


def compile_over(
    mesh: Mesh | None, backend: Any, fn: Callable[..., Any], shared_arguments: int = 0
) -> Callable[..., Any]:
    """Jit `fn(backend, ...)`, whose results and later arguments have a row for each env."""

    def call(constants: PyTree, *args: PyTree, own: Any = backend) -> PyTree:
        return fn(own.with_constants(constants), *args)

    call.__name__ = fn.__name__  # A profile shows it.
    if mesh is None:
        return functools.partial(jax.jit(call), backend.constants)
    # `shard_map` cannot close over arrays of an Explicit mesh, so the env's are passed in.
    leaves, structure = flatten(backend.env)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def on_device(arrays: dict[int, jax.Array], *args: PyTree) -> PyTree:
        env = structure.unflatten(arrays.get(index, leaf) for index, leaf in enumerate(leaves))
        return call(*args, own=backend.with_env(env))

    def sharded(arrays: dict[int, jax.Array], constants: PyTree, *args: PyTree) -> Any:
        # Under shard_map a reset's `cond` is decided on each device. Plain jit would all-reduce.
        axes = (None if index < shared_arguments else 0 for index in range(len(args)))
        run = placement.on_each_device(mesh, on_device, (None, 0, *axes), 0)
        return run(arrays, constants, *args)

    return functools.partial(jax.jit(sharded), arrays, backend.constants)
