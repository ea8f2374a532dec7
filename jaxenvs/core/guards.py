"""Guards: no bad action reaches an env, and no non-finite value passes unflagged.

A batch and each wrapper that acts use them, each with its own action space.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete, Space

from jaxenvs.core import columns, spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv


def space_of(envs: VecEnv) -> Space[Any]:
    """One env's action space, or the whole batch's where the tasks differ."""
    return envs.action_space if envs.single_action_space is None else envs.single_action_space


def shape_of(envs: VecEnv, leaf: Any) -> tuple[int, ...]:
    """The shape of one env's action, for a leaf of `space_of(envs)`."""
    return leaf.shape[envs.single_action_space is None :]


def bounds_of(envs: VecEnv, leaf: Any, like: Any, env_ids: Any, xp: Any = jnp) -> list[Any]:
    """The bounds of a leaf of `space_of(envs)`, shaped like the actions of the envs `env_ids`."""
    bounds: Any = spaces.bounds(leaf)
    if envs.single_action_space is None and env_ids is not None:
        bounds = [xp.broadcast_to(bound, leaf.shape)[env_ids] for bound in bounds]
    return [xp.broadcast_to(bound, like.shape) for bound in bounds]


def as_mask(name: str, mask: Any, count: int) -> Any:
    """One bool for each env, or an error. Integers are refused, since they may be indices."""
    mask = _as_array(mask)
    if mask.shape != (count,) or mask.dtype != bool:
        raise UsageError(
            f"{name} must be bool[{count}], one flag for each env, not {trees.describe(mask)}."
        )
    return mask


def as_ids(env_ids: Any) -> Any:
    """A vector of integers, whatever their values."""
    ids = _as_array(env_ids)
    ids = ids if ids.size else ids.astype(np.int32)  # NumPy takes an empty list for floats.
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise UsageError(f"env_ids must be a vector of ints, not {trees.describe(ids)}.")
    return ids


def _as_array(value: Any) -> Any:
    """`value` as an array. What is none, such as a dict or a ragged list, has the dtype object."""
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value) if trees.is_traced(value) else np.asarray(value)
    except (TypeError, ValueError):
        return np.empty((), object)


def conform(envs: VecEnv, actions: PyTree, count: int) -> PyTree:
    """`actions` as a tree of arrays. A wrong tree, shape or kind of dtype is refused."""

    def conform_leaf(path: str, leaf: Space[Any], given: Any) -> Any:
        value = _as_array(given)
        wanted = jax.ShapeDtypeStruct((count, *shape_of(envs, leaf)), spaces.dtype_of(leaf))
        kinds = {"f": "f", "b": "b"}.get(wanted.dtype.kind, "iu")
        kinds += "b" if isinstance(leaf, MultiBinary) else ""
        kind = "f" if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype.kind
        if value.shape != wanted.shape or kind not in kinds:
            found = f"{trees.describe(value)} (shape {value.shape})"
            remedy = "Reshape it" if value.shape != wanted.shape else "Cast it"
            if kind == "O":
                found, remedy = f"a {type(given).__name__}", "Pass one array"
            raise UsageError(
                f"{path} is {found}, but {envs!r} with the space {leaf} needs "
                f"{trees.describe(wanted)} (shape {wanted.shape}). {remedy}."
            )
        if isinstance(value, np.ndarray) and kind in "iu" and value.dtype.itemsize == 8:
            # JAX would wrap a large value round into the valid range.
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
            value = np.clip(value, limits.min, limits.max)
        return value

    return spaces.map_space(conform_leaf, space_of(envs), actions, path="actions")


def _are_valid(envs: VecEnv, actions: PyTree, env_ids: Any, xp: Any) -> Any:
    """For each env, whether its action may pass. `xp` is NumPy or `jax.numpy`."""

    def check(_: str, leaf: Space[Any], value: Any) -> Any:
        value = xp.asarray(value)
        cast = value.astype(spaces.dtype_of(leaf))
        if isinstance(leaf, Box) and cast.dtype.kind == "f":
            return _all_in_row(xp.isfinite(cast), 1)
        fine = xp.ones(value.shape, bool)
        if not isinstance(leaf, Box):
            low, high = bounds_of(envs, leaf, value, env_ids, xp)
            fine = (cast >= low) & (cast <= high)
        if cast.dtype != value.dtype:  # The cast must not have wrapped the value round.
            signs = (x < xp.zeros_like(x) for x in (cast, value))
            fine &= (cast.astype(value.dtype) == value) & operator.eq(*signs)
        return _all_in_row(fine, 1)

    verdicts = jax.tree.leaves(spaces.map_space(check, space_of(envs), actions))
    return functools.reduce(operator.and_, verdicts)


def sanitize(envs: VecEnv, actions: PyTree, env_ids: Any = None) -> tuple[PyTree, jax.Array]:
    """The actions in their space's dtypes with each bad one replaced, and which envs had one."""
    valid = _are_valid(envs, actions, env_ids, jnp)

    def replace(_: str, leaf: Space[Any], value: jax.Array) -> jax.Array:
        low, high = bounds_of(envs, leaf, value, env_ids)
        fallback = jnp.clip(jnp.zeros_like(low), low, high) if isinstance(leaf, Box) else low
        return trees.where(valid, value.astype(low.dtype), fallback)

    return spaces.map_space(replace, space_of(envs), actions), ~valid


def refuse_invalid(envs: VecEnv, actions: PyTree, running: Any, env_ids: Any = None) -> None:
    """Raise for the first running env whose concrete action is invalid."""
    with np.errstate(over="ignore"):
        is_bad = ~_are_valid(envs, actions, env_ids, np) & np.asarray(running)
    # Concrete arguments can also be constants of a function that is being jitted.
    if is_bad.any() and not trees.is_traced(jnp.zeros(()) + 0):
        position = int(is_bad.argmax())
        action = jax.tree.map(lambda leaf: np.asarray(leaf)[position].tolist(), actions)
        env = position if env_ids is None else int(env_ids[position])
        space, is_wrapper = space_of(envs), hasattr(envs, "envs")
        task = repr(envs) if is_wrapper else envs.task_names[envs.task_ids[env]]
        if envs.single_action_space is None and isinstance(space, MultiDiscrete):
            space = space[env]
        raise UsageError(
            f"The action {action} for env {env} of {task} is out of range or not finite: the "
            f"space is {space}. No env was stepped. Check the policy's output."
        )


def _all_in_row(flags: Any, batch_axes: int) -> Any:
    return flags.all(axis=tuple(range(batch_axes, flags.ndim)))


def all_finite(tree: PyTree, batch_axes: int = 1) -> jax.Array:
    """For each row, whether all its floats are finite."""
    leaves = jax.tree.leaves(columns.split(tree, batch_axes))
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    verdicts = (_all_in_row(jnp.isfinite(leaf), batch_axes) for leaf in floats)
    return functools.reduce(operator.and_, verdicts, jnp.ones(leaves[0].shape[:batch_axes], bool))


def flag(fault: Fault, condition: jax.Array) -> jax.Array:
    """`fault` where the condition holds, and 0 elsewhere."""
    return jnp.where(condition, np.int32(fault), np.int32(0))
