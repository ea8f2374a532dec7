"""Random keys: accepting both kinds, deriving each env's seed, and replacing an env's keys."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import serialization
from jaxtyping import PRNGKeyArray

from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import Tree, describe, detached, flatten
from jaxenvs.numerics.threefry import is_key

Class = TypeVar("Class", bound=type)


def as_key(key: Any) -> PRNGKeyArray:
    """One typed key, from a typed or a legacy one."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.shape in ((2,), (4,)):
        key = jax.random.wrap_key_data(detached(key))
    if not is_key(key) or key.shape != ():
        raise UsageError(
            f"Expected one random key, such as jax.random.key(0), not {describe(key)}. "
            "A batch derives its envs' keys from one; for several runs at once, use jax.vmap."
        )
    return key


def rekey(state: Tree, key: PRNGKeyArray) -> Tree:
    """Replace the keys in a state, so that a planner cannot see the real future.

    Args:
        state: a native env's state, or a native batch's. In a batch's, the starts of later
            episodes and the wrappers' draws change too.
        key: the new keys are derived from it.

    Raises:
        UsageError: if the state holds no typed key, or is a host batch's.

    Examples:
        >>> state = {"position": 3, "key": jax.random.key(0)}
        >>> imagined = rekey(state, jax.random.key(1))
        >>> imagined["position"], bool(imagined["key"] == state["key"])
        (3, False)
    """
    key = as_key(key)
    if not has_keys(state):
        raise UsageError(
            "This state holds no typed key, so rekey would change nothing. A deterministic env "
            "needs no rekey; a stochastic one must keep a jax.random.key in its state."
        )
    leaves, structure = flatten(state)

    def redraw(position: int, old: jax.Array) -> jax.Array:
        shape = jax.random.key_data(old).shape
        data = jax.random.bits(jax.random.fold_in(key, position), shape, jnp.uint32)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))

    state = structure.unflatten(
        [redraw(position, leaf) if is_key(leaf) else leaf for position, leaf in enumerate(leaves)]
    )
    positions = itertools.count(len(leaves))

    def draw_like(old: jax.Array) -> jax.Array:
        words = jax.random.bits(jax.random.fold_in(key, next(positions)), old.shape, jnp.uint32)
        return jnp.zeros_like(old) | words  # Sharded as `old` is.

    return jax.tree.map(
        lambda node: node.reseeded(draw_like) if _has_seeds(node) else node,
        state,
        is_leaf=_has_seeds,
    )


def has_keys(state: object) -> bool:
    """Whether `rekey` would find anything to replace."""
    return any(_has_seeds(node) or is_key(node) for node in jax.tree.leaves(state, _has_seeds))


class Seeded:
    """A part of a batch's state that holds seeds as plain words, where `rekey` would miss them."""

    def reseeded(self, draw_like: Callable[[jax.Array], jax.Array]) -> Self:
        """A copy with `draw_like` of each array of words."""
        raise NotImplementedError


def _has_seeds(node: object) -> bool:
    return isinstance(node, Seeded)


def serializing_keys(cls: Class, convert: Callable[[Any, Any], Any] | None = None) -> Class:
    """Let flax serialise this dataclass with the typed keys in it, which msgpack cannot hold.

    `convert(saved, node)` brings what flax has read up to date: see `old_formats`.
    """
    names = [f.name for f in dataclasses.fields(cls) if f.metadata.get("pytree_node", True)]

    def save(node: Any) -> dict[str, Any]:
        saved = serialization.to_state_dict({name: getattr(node, name) for name in names})
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, saved)

    def wrap(like: Any, leaf: Any) -> Any:
        is_bare = is_key(like) and not is_key(leaf)
        return jax.random.wrap_key_data(leaf, dtype=like.dtype) if is_bare else leaf

    def load(node: Any, saved: dict[str, Any]) -> Any:
        like = {name: getattr(node, name) for name in names}
        saved = convert(saved, node) if convert else saved
        loaded = jax.tree.map(wrap, like, serialization.from_state_dict(like, saved))
        return dataclasses.replace(node, **loaded)  # Its own `replace` may guard against edits.

    serialization.register_serialization_state(cls, save, load, override=True)
    return cls
