"""Running a subclass's hooks, which are written for one env, and checking what they return."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxenvs.core import spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import is_key
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree

if TYPE_CHECKING:
    from jaxenvs.wrappers.wrapper import Wrapper

_CHANGEABLE = ("obs", "next_obs", "obs_mask", "reward")


def init_memory(wrapper: "Wrapper", keys: jax.Array, ts: VecTimeStep) -> PyTree:
    """Every env's first memory, as arrays with no weak types."""

    def start(key: jax.Array, ts: VecTimeStep) -> PyTree:
        memory = jax.tree.map(jnp.asarray, wrapper.init_memory(key, ts))
        return _as_memory(memory, memory, "")

    return jax.vmap(start)(keys, ts)


def on_action(wrapper: "Wrapper", memory: PyTree, actions: PyTree) -> tuple[PyTree, PyTree]:
    """Apply `on_action` to every row."""
    where = f"{type(wrapper).__name__}.on_action"

    def act(memory: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
        updated, action = _as_pair(
            wrapper.on_action(*trees.fresh_containers((memory, action))), where, "action"
        )
        return _as_memory(updated, memory, where), action

    return jax.vmap(act)(memory, actions)


def on_timestep(wrapper: "Wrapper", memory: PyTree, ts: VecTimeStep) -> tuple[PyTree, VecTimeStep]:
    """Apply `on_timestep` to every row. Fields that it leaves alone stay the same objects."""
    where = f"{type(wrapper).__name__}.on_timestep"
    space = wrapper.single_observation_space

    def observe(memory: PyTree, old: VecTimeStep) -> tuple[PyTree, dict[str, PyTree]]:
        updated, new = _as_pair(
            wrapper.on_timestep(*trees.fresh_containers((memory, old))), where, "ts"
        )
        if not isinstance(new, VecTimeStep):
            raise UsageError(f"{where} must return (memory, ts), with ts from ts.replace(...).")
        changes = {
            field.name: getattr(new, field.name)
            for field in dataclasses.fields(new)
            if not is_same(getattr(new, field.name), getattr(old, field.name))
        }
        if others := sorted(changes.keys() - _CHANGEABLE):
            raise UsageError(
                f"{where} changes {others}, but may change only {list(_CHANGEABLE)}. Endings, "
                "totals and infos come from the env: change them there, or override step."
            )
        if ("obs" in changes) != ("next_obs" in changes):
            raise UsageError(f"{where} changes one of obs and next_obs. Change both alike.")
        if "obs" in changes:
            for name in ("obs", "next_obs"):
                changes[name] = as_obs(changes[name], space, f"{where} gives {name}")
            _check_mask(new.obs_mask, changes["obs"], where)
        elif space is not wrapper.envs.single_observation_space:
            as_obs(new.obs, space, f"{where} leaves obs")
        if "reward" in changes:
            changes["reward"] = as_reward(new.reward, where)
        return _as_memory(updated, memory, where), changes

    memory, changes = jax.vmap(observe)(memory, ts)
    return memory, ts.replace(**changes)


def is_same(a: PyTree, b: PyTree) -> bool:
    """Whether two trees hold the very same arrays, so that nothing was computed between them."""
    (ours, our_form), (theirs, their_form) = trees.flatten(a), trees.flatten(b)
    return our_form == their_form and all(x is y for x, y in zip(ours, theirs, strict=True))


def as_obs(obs: PyTree, space: Space[Any], path: str) -> PyTree:
    """One env's `obs` in its space's dtypes. Another shape, or a cast that rounds, is refused."""

    def cast(path: str, leaf: Space[Any], value: Any) -> jax.Array:
        value, dtype = jnp.asarray(value), spaces.dtype_of(leaf)
        rounds = jnp.issubdtype(value.dtype, jnp.inexact) and dtype.kind != "f"
        if value.shape != leaf.shape or rounds:
            raise UsageError(
                f"{path} as {trees.describe(value)}, but the wrapper's observation space there "
                f"is {leaf}. Give the wrapper a space that fits."
            )
        return value.astype(dtype)

    return spaces.map_space(cast, space, obs, path=path)


def as_reward(reward: Any, where: str) -> jax.Array:
    """One env's reward as a float32 scalar."""
    if not isinstance(reward, int | float) and getattr(reward, "shape", None) != ():
        raise UsageError(
            f"{where} gives the reward {trees.describe(reward)}, but it must be a scalar. "
            "Write the function for one env."
        )
    return jnp.asarray(reward).astype(jnp.float32)


def _check_mask(mask: PyTree, obs: PyTree, where: str) -> None:
    if mask is not None and jax.tree.map(jnp.shape, mask) != jax.tree.map(jnp.shape, obs):
        raise UsageError(
            f"{where} reshapes padded observations, but not their obs_mask. Change the mask alike."
        )


def _as_pair(result: Any, where: str, second: str) -> tuple[PyTree, Any]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise UsageError(f"{where} must return the pair (memory, {second}).")
    return result


def _as_memory(new: PyTree, old: PyTree, where: str) -> PyTree:
    def form(leaf: Any) -> tuple[Any, ...]:
        leaf = jnp.asarray(leaf)
        return leaf.shape, is_key(leaf), jnp.issubdtype(leaf.dtype, jnp.inexact), leaf.dtype == bool

    def cast(leaf: Any, like: jax.Array) -> jax.Array:
        return leaf if is_key(leaf) else jnp.asarray(leaf).astype(like.dtype)

    forms = [(jax.tree.structure(x), list(map(form, jax.tree.leaves(x)))) for x in (new, old)]
    if forms[0] != forms[1]:
        raise UsageError(
            f"{where} returns a memory like {jax.tree.map(trees.describe, new)}, but init_memory "
            f"gives one like {jax.tree.map(trees.describe, old)}. Make the two agree."
        )
    return jax.tree.map(cast, new, old)
