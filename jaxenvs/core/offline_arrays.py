"""The fields of a `Transition`, from the six arrays that offline datasets have."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import conform, trees
from jaxenvs.core.errors import EnvWarning, UsageError
from jaxenvs.core.info.columns import from_columns

# A user's function, compiled once for each of two equal inputs, may differ by this much.
ROUNDING = 1e-5


def as_fields(
    obs: PyTree, action: PyTree, reward: Any, next_obs: PyTree, terminated: Any, truncated: Any
) -> dict[str, Any]:
    """See `Transition.from_arrays`."""
    trees.check_concrete((obs, action, reward, next_obs), "Transition.from_arrays")
    has_env_axis = np.ndim(reward := _array("reward", reward)) == 2
    reward = _column("reward", reward, np.dtype(np.float32), None)
    count = len(reward)
    terminated = _column("terminated", terminated, np.dtype(bool), count)
    truncated = _column("truncated", truncated, np.dtype(bool), count)
    obs, action, next_obs = (
        _tree(name, tree, count)
        for name, tree in (("obs", obs), ("action", action), ("next_obs", next_obs))
    )
    values = obs, action, next_obs
    # Stable-Baselines3 keeps an axis over its envs, also if there is one.
    if has_env_axis and all(x.ndim > 2 and x.shape[1] == 1 for x in jax.tree.leaves(values)):
        obs, action, next_obs = trees.rows(values, np.s_[:, 0])
    action = jax.tree.map(lambda x: _squeezed(x) if x.dtype.kind in "iu" else x, action)
    forms = jax.tree.map(trees.describe, (obs, next_obs))
    if forms[0] != forms[1]:
        raise UsageError(f"obs is {forms[0]}, but next_obs is {forms[1]}. Make the two alike.")

    goes_on = ~(terminated | truncated)
    goes_on[-1] = False
    for after, before in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True):
        after, before = after[1:], before[:-1]
        is_near = after == before
        if after.dtype.kind == "f":
            is_near = abs(after - before) <= ROUNDING * (1 + abs(after))
        goes_on[:-1] &= is_near.all(tuple(range(1, after.ndim)))
    is_cut = ~(goes_on | terminated | truncated)
    if is_cut[:-1].sum() > count / 2:
        warnings.warn(
            "In most rows, next_obs is not the next row's obs, so each counts as an episode of one "
            "step. Put each episode's steps in order. If they are shuffled, pass truncated=True.",
            EnvWarning,
            stacklevel=3,
        )
    first = np.roll(~goes_on, 1)
    start = np.flatnonzero(first)[np.cumsum(first) - 1]
    total = np.cumsum(reward, dtype=np.float64)
    nothing = from_columns([], np.zeros(count, bool))
    fields = {
        "obs": obs,
        "first": first,
        "reset_info": nothing,
        "action": action,
        "next_obs": next_obs,
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated | is_cut,
        "info": nothing,
        "valid": np.ones(count, bool),
        "episode_return": (total - total[start] + reward[start]).astype(np.float32),
        "episode_length": (np.arange(count) - start + 1).astype(np.int32),
        "episode_done": ~goes_on,
        "fault": np.zeros(count, np.int32),
    }
    return jax.tree.map(lambda leaf: jnp.asarray(leaf[:, None]), fields)


def exactly(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """`values` as `dtype`. A float may round, but nothing else may change."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "b" and not (is_flag := (values == 0) | (values == 1)).all():
        raise UsageError(f"{name} holds {values[~is_flag][0]}. A flag must be 0, 1 or a bool.")
    if dtype.kind in "iu" and values.dtype.kind == "f" and not (whole := values % 1 == 0).all():
        raise UsageError(
            f"{name} holds {values[~whole][0]}, but must be {dtype}. Use data of the same env."
        )
    with np.errstate(invalid="ignore"):
        return conform.narrowed(values, dtype, name, "Scale it down, or leave its episode out.")


def _array(name: str, values: object) -> np.ndarray:
    if values is None:
        raise UsageError(
            f"{name} is None, but is needed. If no episode was cut short, pass truncated=False. "
            "Within an episode, next_obs is obs[1:]."
        )
    try:
        array = np.asarray(values)
    except ValueError:  # Rows of several lengths.
        array = np.empty((), object)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise UsageError(
            f"{name} must be an array of numbers, with a row for each step. If you have a list of "
            "episodes, join them with np.concatenate. For steps that are dicts, make a dict of "
            "arrays."
        )
    if array.dtype.kind not in "biu" and not (is_finite := np.isfinite(array)).all():
        row = np.argwhere(~np.atleast_1d(is_finite))[0, 0]
        raise UsageError(f"{name} is not finite in row {row:,}. Mend that row, or leave it out.")
    return array


def _squeezed(array: np.ndarray) -> np.ndarray:
    return array[:, 0] if array.shape[1:] == (1,) else array


def _column(name: str, values: object, dtype: np.dtype[Any], count: int | None) -> np.ndarray:
    """One number for each step. A flag may be one for all."""
    array = _squeezed(_array(name, values))
    if count and not array.ndim:
        array = np.full(count, array)
    if array.ndim != 1 or not array.size:
        raise UsageError(
            f"{name} has the shape {array.shape}, but needs one number for each step, and a step "
            "at least. For arrays of [T, num_envs, ...], put the envs end to end: "
            "np.concatenate(x.swapaxes(0, 1))."
        )
    _check_rows(name, array, count or len(array))
    return exactly(name, array, dtype)


def _tree(name: str, tree: PyTree, count: int) -> PyTree[np.ndarray]:
    def convert(keys: Any, values: object) -> np.ndarray:
        path = name + jax.tree_util.keystr(keys)
        array = _array(path, values)
        _check_rows(path, array, count)
        return exactly(path, array, jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda x: x is None or isinstance(x, list))


def _check_rows(name: str, array: np.ndarray, count: int) -> None:
    if array.shape[:1] != (count,):
        raise UsageError(
            f"{name} has the shape {array.shape}, but reward has {count:,} rows. Give each array "
            "a row for each step. Of one episode's T+1 observations, obs is [:-1] and next_obs "
            "is [1:]."
        )
