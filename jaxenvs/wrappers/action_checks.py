"""Checking actions against a wrapper's own space, so that no hook makes a bad one look good.

A bad action is passed on as one that is bad for the wrapped batch too. So that batch replaces it
and sets the fault, and every wrapper in between sees the row as faulted.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, Space

from jaxenvs.core import placement, spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.arguments import leaves_of


def space_of(envs: VecEnv) -> Space[Any]:
    """One env's action space, or the whole batch's where the tasks differ."""
    return envs.action_space if envs.single_action_space is None else envs.single_action_space


def shape_of(envs: VecEnv, leaf: Any) -> tuple[int, ...]:
    """The shape of one env's action, for a leaf of `space_of(envs)`."""
    return leaf.shape[envs.single_action_space is None :]


def bounds_of(envs: VecEnv, leaf: Any, like: jax.Array, env_ids: Any) -> list[jax.Array]:
    """The bounds of a leaf of `space_of(envs)`, shaped like the actions of the envs `env_ids`."""
    bounds: Any = spaces.bounds(leaf)
    if envs.single_action_space is None and env_ids is not None:
        bounds = [jnp.broadcast_to(bound, leaf.shape)[env_ids] for bound in bounds]
    return [jnp.broadcast_to(bound, like.shape) for bound in bounds]


def is_continuous(leaf: Space[Any]) -> bool:
    """Whether a leaf space is a `Box` of floats."""
    return isinstance(leaf, Box) and leaf.dtype.kind == "f"


def full_mask(space: Space[Any] | None, count: int) -> np.ndarray | None:
    """The `action_mask` of envs that all have this space."""
    return np.ones((count, space.n), bool) if isinstance(space, Discrete) else None


def as_mask(name: str, mask: Any, count: int) -> Any:
    """One bool for each env, or an error."""
    mask = _as_array(mask)
    if mask.shape != (count,) or mask.dtype != bool:
        raise UsageError(
            f"{name} must be bool[{count}], one flag for each env, not {trees.describe(mask)}."
        )
    return mask


def as_ids(env_ids: Any) -> Any:
    """A vector of integers. The wrapped batch checks their values."""
    ids = _as_array(env_ids)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise UsageError(f"env_ids must be a vector of ints, not {trees.describe(ids)}.")
    return ids


def _as_array(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    return jnp.asarray(value) if trees.is_traced(value) else np.asarray(value)


def conform(envs: VecEnv, actions: PyTree, count: int) -> PyTree:
    """`actions` as a tree of arrays. A wrong tree, shape or kind of dtype is refused."""

    def conform_leaf(path: str, leaf: Space[Any], value: Any) -> Any:
        value = _as_array(value)
        wanted = jax.ShapeDtypeStruct((count, *shape_of(envs, leaf)), spaces.dtype_of(leaf))
        kinds = {"f": "f", "b": "b"}.get(wanted.dtype.kind, "iu")
        kinds += "b" if isinstance(leaf, MultiBinary) else ""
        kind = "f" if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype.kind
        if value.shape != wanted.shape or kind not in kinds:
            raise UsageError(
                f"{path} is {trees.describe(value)} (shape {value.shape}), but {envs!r} with the "
                f"space {leaf} needs {trees.describe(wanted)} (shape {wanted.shape}). "
                f"{'Reshape' if value.shape != wanted.shape else 'Cast'} it."
            )
        if isinstance(value, np.ndarray) and kind in "iu" and value.dtype.itemsize == 8:
            # JAX would wrap a large value round into the valid range.
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
            value = np.clip(value, limits.min, limits.max)
        return value

    return spaces.map_space(conform_leaf, space_of(envs), actions, path="actions")


def sanitize(envs: VecEnv, actions: PyTree, env_ids: Any) -> tuple[PyTree, jax.Array]:
    """The actions in their space's dtypes with each bad one replaced, and which envs had one."""

    def is_valid(_: str, leaf: Space[Any], value: jax.Array) -> jax.Array:
        cast = value.astype(spaces.dtype_of(leaf))
        if isinstance(leaf, Box):
            fine = jnp.isfinite(cast)
        else:
            low, high = bounds_of(envs, leaf, value, env_ids)
            is_exact = (cast.astype(value.dtype) == value) & ((cast < 0) == _is_negative(value))
            fine = (cast >= low) & (cast <= high) & is_exact
        return fine.all(axis=tuple(range(1, fine.ndim)))

    def replace(_: str, leaf: Space[Any], value: jax.Array) -> jax.Array:
        low, high = bounds_of(envs, leaf, value, env_ids)
        fallback = jnp.clip(jnp.zeros_like(low), low, high) if isinstance(leaf, Box) else low
        return trees.where(valid, value.astype(low.dtype), fallback)

    verdicts = spaces.map_space(is_valid, space_of(envs), actions)
    valid = functools.reduce(jnp.logical_and, jax.tree.leaves(verdicts))
    return spaces.map_space(replace, space_of(envs), actions), ~valid


def _is_negative(value: jax.Array) -> jax.Array:
    return value < jnp.zeros_like(value)


def spoil(wrapper: Any, actions: PyTree, is_bad: jax.Array) -> PyTree:
    """Make the rows `is_bad` of the wrapped batch's actions invalid for it."""
    if not _can_be_invalid(space_of(wrapper)):
        return actions
    if not _can_be_invalid(space_of(wrapper.envs)):
        raise UsageError(
            f"{wrapper!r} cannot report a bad action, since any array of integers is valid for "
            f"the Box inside it. Give the env a MultiDiscrete action space, or override step."
        )

    def spoil_leaf(_: str, leaf: Space[Any], value: jax.Array) -> jax.Array:
        if is_continuous(leaf):
            return trees.where(is_bad, jnp.full_like(value, jnp.nan), value)
        if isinstance(leaf, Box):
            return value
        value = value.astype(int)
        return trees.where(is_bad, jnp.full_like(value, jnp.iinfo(value.dtype).min), value)

    actions = conform(wrapper.envs, actions, len(is_bad))
    return spaces.map_space(spoil_leaf, space_of(wrapper.envs), actions)


def _can_be_invalid(space: Space[Any]) -> bool:
    return any(is_continuous(leaf) or not isinstance(leaf, Box) for leaf in leaves_of(space))


def refuse_invalid(envs: VecEnv, actions: PyTree, is_bad: jax.Array, env_ids: Any) -> None:
    """In a direct call, raise for the first env in `is_bad`."""
    if trees.is_traced(is_bad) or not placement.is_local(is_bad):
        return
    if (flags := np.asarray(is_bad)).any():
        position = int(flags.argmax())
        action = jax.tree.map(lambda leaf: np.asarray(leaf)[position].tolist(), actions)
        raise UsageError(
            f"The action {action} for env {position if env_ids is None else env_ids[position]} "
            f"of {envs!r} is out of range or not finite: the space is {space_of(envs)}. "
            "No env was stepped. Check the policy's output."
        )
