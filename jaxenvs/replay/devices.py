"""Where replay runs. Over a mesh, each device keeps the rows of its own envs."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.numerics import placement
from jaxenvs.replay.rows import as_bits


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
    summed = placement.total(mesh, trees.zero_unless(is_mine, jax.tree.map(as_bits, rows)))
    return jax.tree.map(_as_it_was, summed, rows)


def _as_it_was(total: jax.Array, leaf: jax.Array) -> jax.Array:
    return total.astype(bool) if leaf.dtype == bool else total.view(leaf.dtype)
