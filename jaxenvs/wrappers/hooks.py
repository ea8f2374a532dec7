"""From a `Wrapper`'s hooks, each written for one env, to the functions of the protocol."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.numerics.threefry import is_key
from jaxenvs.wrappers import changes
from jaxenvs.wrappers.protocol import Init, Memory

Hook = Callable[[PyTree, Any], Any]


def init_memory(
    wrapper: VecEnv, hook: Hook, base: Init | None, keys: jax.Array, ts: VecTimeStep
) -> Memory:
    """Every env's first memory, as arrays with no weak types, beside that of a built-in base."""
    memory = base(keys, ts) if base else Memory()
    if memory.per_env is not None:
        raise UsageError(
            f"{type(wrapper).__name__} defines init_memory, but its base class has a memory for "
            "each env already. Subclass Wrapper itself, and stack the two."
        )

    def start(key: jax.Array, ts: VecTimeStep) -> PyTree:
        memory = jax.tree.map(jnp.asarray, hook(key, ts))
        return _as_memory(memory, memory, "")

    return memory._replace(per_env=jax.vmap(start)(keys, ts))


def on_action(
    wrapper: VecEnv, hook: Hook, memory: Memory, actions: PyTree, env_ids: jax.Array | None
) -> tuple[Memory, PyTree]:
    """Apply the hook to every row."""
    where = f"{type(wrapper).__name__}.on_action"
    per_env, actions = jax.vmap(lambda *row: _call(hook, row, where, "action"))(
        memory.per_env, actions
    )
    return memory._replace(per_env=per_env), actions


def on_timestep(
    wrapper: VecEnv, hook: Hook, memory: Memory, ts: VecTimeStep, moved: jax.Array
) -> tuple[Memory, VecTimeStep]:
    """Apply the hook to every row. Fields that it leaves alone stay the same objects."""
    where = f"{type(wrapper).__name__}.on_timestep"

    def observe(*row: Any) -> tuple[PyTree, dict[str, PyTree]]:
        updated, new = _call(hook, row, where, "ts")
        return updated, changes.between(row[1], new, wrapper.single_observation_space, where)

    per_env, changed = jax.vmap(observe)(memory.per_env, ts)
    return memory._replace(per_env=per_env), ts.replace(**changed)


def _call(hook: Hook, row: tuple[PyTree, ...], where: str, second: str) -> tuple[PyTree, PyTree]:
    result = hook(*trees.fresh_containers(row))
    if not (isinstance(result, tuple) and len(result) == 2):
        raise UsageError(f"{where} must return the pair (memory, {second}).")
    return _as_memory(result[0], row[0], where), result[1]


def _as_memory(new: PyTree, old: PyTree, where: str) -> PyTree:
    def kinds(tree: PyTree) -> list[tuple[bool, ...]]:
        leaves = map(jnp.asarray, jax.tree.leaves(tree))
        return [(is_key(x), jnp.issubdtype(x.dtype, jnp.inexact), x.dtype == bool) for x in leaves]

    def cast(leaf: jax.Array, like: jax.Array) -> jax.Array:
        return leaf if is_key(leaf) else jnp.asarray(leaf).astype(like.dtype)

    if not trees.same_shapes(new, old) or kinds(new) != kinds(old):
        raise UsageError(
            f"{where} returns a memory like {jax.tree.map(trees.describe, new)}, but init_memory "
            f"gives one like {jax.tree.map(trees.describe, old)}. Make the two agree."
        )
    return jax.tree.map(cast, new, old)
