"""Guards: no bad action reaches an env, and no non-finite value passes unflagged."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from jaxenvs.core import spaces, trees
from jaxenvs.core.backend import Task
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.trees import PyTree
from jaxenvs.vector import columns


@dataclasses.dataclass(frozen=True)
class _Rule:
    """What one leaf of an action may be. Where tasks differ, the bounds have a row for each env."""

    dtype: np.dtype[Any]
    is_box: bool
    low: np.ndarray
    high: np.ndarray
    by_env: bool

    def for_rows(self, rows: Any) -> tuple[Any, Any]:
        if rows is None or not self.by_env:
            return self.low, self.high
        return jnp.asarray(self.low)[rows], jnp.asarray(self.high)[rows]


class ActionGuard:
    """Checks a batch's actions against each env's own action space."""

    def __init__(self, tasks: Sequence[Task], task_ids: np.ndarray) -> None:
        self._tasks, self._task_ids = tasks, task_ids
        leaves = [spaces.map_space(lambda _, leaf: leaf, task.action_space) for task in tasks]
        self._rules = jax.tree.map(self._rule, *leaves)

    def _rule(self, *leaves: Any) -> _Rule:
        low, high = spaces.bounds(leaves[0])
        by_env = any(leaf != leaves[0] for leaf in leaves)
        if by_env:
            table = [[np.broadcast_to(b, x.shape) for b in spaces.bounds(x)] for x in leaves]
            low, high = np.swapaxes(np.asarray(table, low.dtype)[self._task_ids], 0, 1)
        return _Rule(spaces.dtype_of(leaves[0]), isinstance(leaves[0], Box), low, high, by_env)

    def conform(self, actions: PyTree, count: int) -> PyTree:
        """`actions` as a tree of arrays. A wrong tree, shape or kind of dtype is refused."""

        def conform_leaf(path: str, space: Any, value: Any) -> Any:
            if not isinstance(value, jax.Array):
                value = jnp.asarray(value) if trees.is_traced(value) else np.asarray(value)
            wanted = jax.ShapeDtypeStruct((count, *space.shape), spaces.dtype_of(space))
            kinds = {"f": "f", "b": "b"}.get(wanted.dtype.kind, "iu")
            kinds += "b" if isinstance(space, MultiBinary) else ""
            kind = "f" if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype.kind
            if value.shape != wanted.shape or kind not in kinds:
                remedy = "Reshape" if value.shape != wanted.shape else "Cast"
                raise UsageError(
                    f"{path} is {trees.describe(value)} (shape {value.shape}), but {count} envs "
                    f"of {self._tasks[0].name} with the space {space} need "
                    f"{trees.describe(wanted)} (shape {wanted.shape}). {remedy} it."
                )
            if isinstance(value, np.ndarray) and kind in "iu" and value.dtype.itemsize == 8:
                # JAX would wrap a large value round into the valid range.
                limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
                value = np.clip(value, limits.min, limits.max)
            return value

        return spaces.map_space(conform_leaf, self._tasks[0].action_space, actions, path="actions")

    def refuse_invalid(self, actions: PyTree, active: Any, rows: Any = None) -> None:
        """Raise for the first active env whose concrete action is invalid."""
        leaves = zip(jax.tree.leaves(self._rules), jax.tree.leaves(actions), strict=True)
        for rule, leaf in leaves:
            value = np.asarray(leaf)
            if rule.is_box:
                with np.errstate(over="ignore"):
                    fine = np.isfinite(value.astype(rule.dtype))
            else:
                low, high = map(np.asarray, rule.for_rows(rows))
                fine = (value >= low) & (value <= high)
            bad = ~fine.all(axis=tuple(range(1, fine.ndim))) & np.asarray(active)
            # Concrete arguments can also be constants of a function that is being jitted.
            if bad.any() and not trees.is_traced(jnp.zeros(()) + 0):
                position = int(bad.argmax())
                env = position if rows is None else int(rows[position])
                task = self._tasks[self._task_ids[env]]
                raise UsageError(
                    f"The action {value[position]} for env {env} of {task.name} is "
                    f"{'not finite' if rule.is_box else 'out of range'}: its space is "
                    f"{task.action_space}. No env was stepped. Check the policy's output."
                )

    def sanitize(self, actions: PyTree) -> tuple[PyTree, jax.Array]:
        """The actions with each invalid one replaced, and which envs had one."""

        def is_valid(rule: _Rule, value: jax.Array) -> jax.Array:
            if rule.is_box:
                return all_finite(value.astype(rule.dtype))
            return _all_in_row(spaces.within(value, rule.low, rule.high))

        def replace(rule: _Rule, value: jax.Array) -> jax.Array:
            fallback = np.clip(0, rule.low, rule.high) if rule.is_box else rule.low
            fallback = jnp.broadcast_to(np.asarray(fallback, rule.dtype), value.shape)
            return trees.where(valid, value.astype(rule.dtype), fallback)

        verdicts = jax.tree.leaves(jax.tree.map(is_valid, self._rules, actions))
        valid = functools.reduce(jnp.logical_and, verdicts)
        return jax.tree.map(replace, self._rules, actions), ~valid


def _all_in_row(flags: jax.Array) -> jax.Array:
    return flags.all(axis=tuple(range(1, flags.ndim)))


def all_finite(tree: PyTree) -> jax.Array:
    """For each row, whether all its floats are finite."""
    leaves = jax.tree.leaves(columns.split(tree, batch_axes=1))
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    verdicts = (_all_in_row(jnp.isfinite(leaf)) for leaf in floats)
    return functools.reduce(jnp.logical_and, verdicts, jnp.ones(len(leaves[0]), bool))


def flag(fault: Fault, condition: jax.Array) -> jax.Array:
    """`fault` where the condition holds, and 0 elsewhere."""
    return jnp.where(condition, np.int32(fault), np.int32(0))


def as_mask(name: str, mask: Any, count: int) -> Any:
    """One bool for each env, or an error. Integers are refused, since they may be indices."""
    if not isinstance(mask, jax.Array):
        mask = jnp.asarray(mask) if trees.is_traced(mask) else np.asarray(mask)
    if mask.shape != (count,) or mask.dtype != bool:
        raise UsageError(
            f"{name} must be bool[{count}], one flag for each env, not {trees.describe(mask)}."
        )
    return mask
