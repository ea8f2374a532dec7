"""Checking the transitions that a caller passes, which may come from a dataset or by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxenvs.core import conform, spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, padding
from jaxenvs.core.info.columns import Column, columns, from_columns
from jaxenvs.core.timestep import Transition
from jaxenvs.core.trees import describe, is_traced, same_structure, with_axes, without_axes
from jaxenvs.core.vec_env import AS_ONE, VecEnv
from jaxenvs.vector.state import shapes_of_reset

_MASKS = ("obs_mask", "action_mask", "next_action_mask")
_REMEDY = "Pass the batch, with its wrappers, that gave the transitions."
_AUX_REMEDY = "Give one env's example for one step, in its dtypes, and has_aux=True to rollout."


def row_layout(envs: VecEnv) -> Transition:
    """The shapes and dtypes of one of the batch's transitions."""
    ts = without_axes(shapes_of_reset(envs)[1], 1)
    if envs.single_action_space is None:
        action = without_axes(spaces.layout(envs.action_space), 1)
    else:
        action = spaces.layout(envs.single_action_space)
    info = from_columns(columns(ts.info), padding.FLAG)  # Spilled values are not stored.
    return Transition.between(ts, action, ts).replace(info=info, reset_info=info)


def leading_axes(traj: object) -> tuple[int, ...]:
    """`(T, N)` or `(N,)`."""
    if not isinstance(traj, Transition):
        raise UsageError(
            f"Expected a jaxenvs.Transition, not a {type(traj).__name__}. rollout returns one, "
            "and Transition.between(ts, action, next_ts) and Transition.from_arrays build one."
        )
    if traj.acting is not None:
        raise UsageError(f"These transitions are of a batch with several agents. {AS_ONE}")
    if jnp.ndim(traj.valid) not in (1, 2):
        raise UsageError(
            f"The transitions have the leading axes {jnp.shape(traj.valid)}, but need [T, N] or "
            "[N]. For several runs at once, use jax.vmap."
        )
    return jnp.shape(traj.valid)


def fitted(traj: Transition, like: Transition) -> Transition:
    """`traj` with the fields, info keys and dtypes of the layout `like`."""
    axes = leading_axes(traj)
    fields = {}
    for field in dataclasses.fields(like):
        name = f"traj.{field.name}"
        value, wanted = getattr(traj, field.name), getattr(like, field.name)
        if isinstance(wanted, Info):
            value = _fit_info(value, wanted, axes, name)
        elif field.name in _MASKS and value is None:
            value = jax.tree.map(lambda leaf: jnp.ones(axes + leaf.shape, bool), wanted)
        elif field.name in ("aux", "relabeled", "episode_totals", *_MASKS[1:]) and wanted is None:
            value = None
        elif field.name == "aux":
            check_aux(value, wanted, axes, name, _AUX_REMEDY)
        fields[field.name] = cast(value, wanted, axes, name)
    return Transition(**fields)


def check_aux(aux: PyTree, like: PyTree, axes: tuple[int, ...], name: str, remedy: str) -> None:
    """Refuse other shapes or dtypes. A cast could change it."""
    found, wanted = jax.tree.map(describe, (aux, with_axes(like, *axes)))
    if found != wanted:
        raise UsageError(f"{name} is {found}, but aux_example asks for {wanted}. {remedy}")


def with_steps_checked(traj: Transition, obs: PyTree[jax.ShapeDtypeStruct]) -> Transition:
    """`traj` with its observations, rewards, flags and any counts checked. The rest is free."""
    axes = leading_axes(traj)
    if traj.fault is None:
        traj = traj.replace(fault=jnp.zeros(axes, jnp.int32))
    dtypes: dict[str, type] = dict.fromkeys(("valid", "first", "terminated", "truncated"), bool)
    dtypes |= {"reward": np.float32, "fault": np.int32}
    dtypes |= {} if traj.episode_length is None else {"episode_length": np.int32}
    like = {"obs": obs, "next_obs": obs}
    like |= {name: jax.ShapeDtypeStruct((), dtype) for name, dtype in dtypes.items()}
    return traj.replace(
        **{name: cast(getattr(traj, name), like[name], axes, f"traj.{name}") for name in like}
    )


def check_ranges(traj: Transition, like: Transition) -> None:
    """Refuse concrete integers that the batch's narrower dtypes would wrap round."""
    for name in ("obs", "action", "next_obs"):
        leaves = (jax.tree.leaves(getattr(rows, name)) for rows in (traj, like))
        for value, wanted in zip(*leaves, strict=False):  # `fitted` refuses another structure.
            dtype = getattr(value, "dtype", wanted.dtype)
            is_cast = dtype != wanted.dtype and {dtype.kind, wanted.dtype.kind} <= {"i", "u"}
            if is_cast and not is_traced(value):
                conform.narrowed(np.asarray(value), wanted.dtype, f"traj.{name}", _REMEDY)


def cast(
    tree: object, like: PyTree[jax.ShapeDtypeStruct], axes: tuple[int, ...], name: str
) -> PyTree[Array]:
    """`tree` in the dtypes of `like`. Another structure or shape, or a cast that rounds, fails."""
    if tree is None and like is not None:
        raise UsageError(f"{name} is None, but is needed here. Keep it in the transitions.")
    if not same_structure(tree, like):
        raise UsageError(
            f"{name} is {jax.tree.map(describe, tree)}, but one row of this batch has "
            f"{jax.tree.map(describe, like)}. Pass the batch that gave the transitions."
        )
    return conform.to_layout(tree, with_axes(like, *axes), name, owner="this batch", remedy=_REMEDY)


def check_info(info: object, axes: tuple[int, ...], name: str) -> None:
    """Refuse anything but an `Info` with these axes."""
    if not isinstance(info, Info) or info.shape != axes:
        raise UsageError(
            f"{name} must be a jaxenvs.Info with the leading axes {axes}, not {info!r}. "
            "jaxenvs.stack_infos makes one from lists of dicts."
        )


def _fit_info(info: Info, like: Info, axes: tuple[int, ...], name: str) -> Info:
    """Keep the keys that `like` has, and mark as absent those that `info` lacks."""
    check_info(info, axes, name)
    wanted = {column.path: column for column in columns(like)}
    kept = [column for column in columns(info) if column.path in wanted]
    for column in kept:
        if not _fits(column, wanted[column.path], len(axes)):
            path = name + "".join(f"[{key!r}]" for key in column.path)
            raise UsageError(
                f"{path} is {column.describe()}, but a row of this batch has "
                f"{wanted[column.path].describe()}. Convert it, or leave the key out."
            )
    return padding.pad(from_columns(kept, jnp.zeros(axes, bool)), like)


def _fits(column: Column, wanted: Column, lead: int) -> bool:
    """Whether padding and a cast that does not round give `column` the layout of `wanted`."""
    if column.kind != wanted.kind and (column.kind, wanted.kind) != ("array", "ragged"):
        return False
    if column.kind == "dict":
        return True
    shape, room = column.values.shape[lead:], wanted.values.shape
    is_inside = len(shape) == len(room) and all(map(int.__le__, shape, room))
    is_float, takes_floats = (jnp.issubdtype(c.values.dtype, jnp.inexact) for c in (column, wanted))
    return is_inside and (takes_floats or not is_float)
