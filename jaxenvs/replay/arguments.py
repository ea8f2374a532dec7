"""Checking a buffer's settings, and its methods' small arguments."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import conform, trees
from jaxenvs.core.errors import UsageError, suggest, whole_number
from jaxenvs.core.info import padding
from jaxenvs.core.info.columns import columns, from_columns
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.numerics.threefry import is_key
from jaxenvs.replay import transitions


def kept_part(like: Transition, info_keys: Collection[str], aux_example: PyTree) -> Transition:
    """The layout of a row, with these infos alone, and with an aux."""
    if isinstance(info_keys, str) or not isinstance(info_keys, Collection):
        raise UsageError(f"info_keys must be a list of keys, as in [{info_keys!r}].")
    for key in info_keys:
        if not isinstance(key, str) or key not in like.info:
            raise UsageError(
                f"This batch has no info {key!r}.{suggest(str(key), like.info)} It has "
                f"{list(like.info)}."
            )
    keys = {*info_keys, *(like.episode_totals or ())}
    kept = [column for column in columns(like.info) if column.path[0] in keys]
    info = from_columns(kept, padding.FLAG)
    return like.replace(info=info, reset_info=info, aux=jax.tree.map(_aux_layout, aux_example))


def _aux_layout(leaf: Any) -> jax.ShapeDtypeStruct:
    is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct | np.generic)
    if not (is_array or isinstance(leaf, numbers.Real)) or is_key(leaf):
        raise UsageError(
            f"aux_example holds {leaf!r}, but can hold only numbers and arrays of them. For a "
            "random key, keep jax.random.key_data(key)."
        )
    return jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), jnp.result_type(leaf))


def depth_of(envs: VecEnv | None, obs: PyTree[jax.ShapeDtypeStruct], given: object) -> int:
    """The frames in an observation."""
    declared = 1 if envs is None else envs.capabilities.stacked_frames
    depth = declared if given is None else whole_number("stacked_frames", given)
    if depth == 1 or all(leaf.shape[:1] == (depth,) for leaf in jax.tree.leaves(obs)):
        return depth
    if given is None:
        return 1
    raise UsageError(
        f"stacked_frames={depth} needs a first axis of that size in every part of an observation, "
        f"which is {jax.tree.map(trees.describe, obs)}. Leave it out."
    )


def priorities(index: Any, priority: Any) -> tuple[Any, Any]:
    """Two vectors of one length."""
    index, priority = (x if isinstance(x, jax.Array) else np.array(x) for x in (index, priority))
    is_real = any(jnp.issubdtype(priority.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if not jnp.issubdtype(index.dtype, jnp.integer) or not is_real or index.shape != priority.shape:
        raise UsageError(
            f"update_priorities takes a sample's index, and a real number for each of its rows, "
            f"not {trees.describe(index)} and {trees.describe(priority)}."
        )
    with np.errstate(over="ignore"):
        return index.astype(np.int32).ravel(), priority.astype(np.float32).ravel()


def new_aux(index: Any, aux: PyTree, like: PyTree) -> tuple[Any, PyTree]:
    """`index` and `aux`, if there is one aux for each index."""
    index = conform.as_array(index)
    if like is None or not jnp.issubdtype(index.dtype, jnp.integer):
        raise UsageError(
            "update_aux takes a draw's index and an aux for each of its rows, for a buffer that "
            f"was made with aux_example=. This index is {trees.describe(index)}, and this "
            f"buffer's aux is {jax.tree.map(trees.describe, like)}."
        )
    transitions.check_aux(aux, like, index.shape, "aux", "Give one for each index, in its dtypes.")
    return index.astype(np.int32), trees.detached(aux)
