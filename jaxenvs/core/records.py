"""The base of the public records that users store: time steps, trajectories and evaluations.

Their newer fields are no part of the tree until they are used. Orbax and flax compare trees, so
even a field that holds None would keep an older file from restoring.
"""

import dataclasses
from collections.abc import Container, Iterable
from typing import Any, Self

import jax
from flax import serialization, struct

_KEPT = "_kept"


def optional() -> Any:
    """Declare such a field. It is given by keyword, and its default is None."""
    return dataclasses.field(default=None, kw_only=True, metadata={"optional": True})


class Record(struct.PyTreeNode):
    """A frozen dataclass and a pytree, which leaves out its `optional` fields that are None."""

    def __init_subclass__(cls, **options: Any) -> None:
        dataclasses.dataclass(cls, frozen=True, **options)
        cls._flax_dataclass = True  # type: ignore[attr-defined]
        _register(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def _with_only(self, names: Container[str]) -> Self:
        """This as a template for a file with these fields, perhaps of an earlier release."""
        return self


def _register(cls: type) -> None:
    fields = dataclasses.fields(cls)
    static = [one.name for one in fields if not one.metadata.get("pytree_node", True)]
    optionals = [one.name for one in fields if one.metadata.get("optional")]
    always = [one.name for one in fields if one.name not in static + optionals]

    def used(node: Any) -> tuple[str, ...]:
        # A field stays if a function such as `equinox.partition` has put None in its leaf's place.
        own, kept = vars(node), vars(node).get(_KEPT, ())
        return tuple([name for name in optionals if own.get(name) is not None or name in kept])

    def flatten(node: Any) -> tuple[list[Any], Any]:
        own = vars(node)
        if not static and len(own) == len(always):  # As most compiled calls give it, so be quick.
            return [own[name] for name in always], ((),)
        # A pickle from an earlier release lacks the newer fields, which then have their defaults.
        names, statics = used(node), [getattr(node, name) for name in static]
        return [own[name] for name in (*always, *names)], (names, *statics)

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, key = flatten(node)
        keys = map(jax.tree_util.GetAttrKey, (*always, *key[0]))
        return list(zip(keys, children, strict=True)), key

    def unflatten(key: Any, children: Iterable[Any]) -> Any:
        node: Any = object.__new__(cls)
        own = vars(node)
        if key == ((),):
            own.update(zip(always, children, strict=True))
            return node
        own.update(zip((*always, *key[0], *static), (*children, *key[1:]), strict=True))
        if lost := [name for name in key[0] if own[name] is None]:
            own[_KEPT] = lost
        return node

    def to_dict(node: Any) -> dict[str, Any]:
        return {name: getattr(node, name) for name in (*always, *used(node))}

    def from_dict(node: Any, saved: dict[str, Any]) -> Any:
        node = node._with_only(saved)
        return node.replace(**serialization.from_state_dict(to_dict(node), saved))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    serialization.register_serialization_state(
        cls, lambda node: serialization.to_state_dict(to_dict(node)), from_dict
    )
