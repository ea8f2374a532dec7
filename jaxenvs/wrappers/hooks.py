"""The wrapper protocol: three pure functions over a batch's rows, with explicit state.

Every wrapper is a `Transformation`. A subclass's hooks, each written for one env, are vmapped into
one here, and `runner` applies it, keeping the rules that hold for all wrappers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.numerics import gradients, jaxprs
from jaxenvs.numerics.threefry import is_key
from jaxenvs.wrappers import changes


class Memory(NamedTuple):
    """A transformation's state.

    Attributes:
        per_env: arrays with a row for each env. A row changes only when its env moves.
        shared: arrays with no such axis. Over a mesh, update them with `placement.total`.
        shown: to read only: the `obs` and `obs_mask` that it last gave, if those are kept.
        finished: to read only: with several agents, those whose part was over before this call.
    """

    per_env: PyTree = None
    shared: PyTree = None
    shown: tuple[PyTree, PyTree] | None = None
    finished: jax.Array | None = None


# From a key for each env, and the wrapped batch's first time step.
Init = Callable[[jax.Array, VecTimeStep], Memory]
# Given valid actions, and for `send` the env of each row. It may change only `per_env`.
OnActions = Callable[[Memory, PyTree, jax.Array | None], tuple[Memory, PyTree]]
# Given the wrapped batch's time step, and the rows that stepped or were reset in this call.
OnTimeSteps = Callable[[Memory, VecTimeStep, jax.Array], tuple[Memory, VecTimeStep]]


class Transformation(NamedTuple):
    """What a wrapper does. A function that is None is left out, and costs nothing.

    Attributes:
        init: gives the first memory.
        on_actions: runs before each step.
        on_timesteps: runs after each step and each reset.
        key_stream: if `init` uses its keys, a label that parts them from all others.
        keeps_shown: whether to store the observations that it gives, for paused envs. By default
            they are stored if there is a memory for each env, which they could depend on.
        stays_finite: finite values cannot come out non-finite, so the check is skipped.
        is_exact: it only moves an observation's values about, so nothing can round.
        keeps_raw: the fields whose inner values it passes on too, as `raw_obs` and the like.
    """

    init: Init | None = None
    on_actions: OnActions | None = None
    on_timesteps: OnTimeSteps | None = None
    key_stream: str | None = None
    keeps_shown: bool = False
    stays_finite: bool = False
    is_exact: bool = False
    keeps_raw: tuple[str, ...] = ()

    @property
    def is_identity(self) -> bool:
        """Whether it does nothing, and so needs no state."""
        return not (self.init or self.on_actions or self.on_timesteps)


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
    wrapper: VecEnv, hook: Hook, memory: Memory, ts: VecTimeStep, updated: jax.Array
) -> tuple[Memory, VecTimeStep]:
    """Apply the hook to every row. Fields that it leaves alone stay the same objects."""
    where = f"{type(wrapper).__name__}.on_timestep"

    def observe(*row: Any) -> tuple[PyTree, dict[str, PyTree]]:
        memory_after, new = _call(hook, row, where, "ts")
        return memory_after, changes.between(row[1], new, wrapper.single_observation_space, where)

    rows = gradients.gate(updated, memory.per_env), ts
    program, shared = jaxprs.hoist(jax.vmap(observe), *rows)
    per_env, changed = program(shared, *rows)
    if "reward" in changed and trees.is_traced(shared):
        # A row that is no transition pays 0, where a logarithm, say, has no derivative.
        changed["reward"] = gradients.call_where(ts.valid, program, shared, *rows)[1]["reward"]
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
