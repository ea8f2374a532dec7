"""`Env`: what an author writes."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import struct
from gymnasium import Space

from jaxenvs.core.errors import EnvError, UsageError, suggest
from jaxenvs.core.timestep import TimeStep


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare an `Env` field that sets a shape or a space, and so is never traced."""
    return struct.field(pytree_node=False, default=default)


def _declare_fields(cls: Any) -> None:
    """Make a class's attributes the fields that their author means.

    A bare dataclass would ignore an override with no annotation, drop `static` from one with it,
    refuse an array as a default, and let a string be traced.
    """
    inherited = getattr(cls, "__dataclass_fields__", {})
    annotations = inspect.get_annotations(cls)
    for name, value in list(vars(cls).items()):
        if name in inherited and not isinstance(value, property):
            annotations.setdefault(name, inherited[name].type)
        is_field = name in annotations and "ClassVar" not in str(annotations[name])
        if not is_field or isinstance(value, dataclasses.Field | property):
            continue
        is_static = isinstance(value, str) or (name in inherited and _is_static(inherited[name]))
        if is_static:
            setattr(cls, name, static(value))
        elif isinstance(value, jax.Array | np.ndarray):
            setattr(cls, name, struct.field(default_factory=lambda value=value: value))
    cls.__annotations__ = annotations


def _is_static(field: dataclasses.Field[Any]) -> bool:
    return not field.metadata.get("pytree_node", True)


class Env(struct.PyTreeNode):
    """One environment: a frozen pytree of parameters, with pure `reset` and `step`.

    Annotated class attributes are its fields, and may be traced unless they are `static`. Write
    no batching, autoreset, time limit or info padding: `make_vec` adds those.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        _declare_fields(cls)
        super().__init_subclass__(**options)

    @property
    def observation_space(self) -> Space[Any]:
        """A Gymnasium space, read once from concrete values."""
        raise _undefined(self, "an observation_space property")

    @property
    def action_space(self) -> Space[Any]:
        """A Gymnasium space, read once from concrete values."""
        raise _undefined(self, "an action_space property")

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        """Start an episode. A stochastic env keeps a key, split from this one, in its state."""
        raise _undefined(self, "reset(self, key)")

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        """Apply one action."""
        raise _undefined(self, "step(self, state, action)")

    def render(self, state: Any) -> np.ndarray:
        """Optional: draw a concrete state as a uint8 RGB image `[height, width, 3]`."""
        raise _undefined(self, "render(self, state)")


def _undefined(env: Env, what: str) -> EnvError:
    return EnvError(f"{type(env).__name__} does not define {what}. Add it to the class.")


def check_field_names(cls: type, names: Any) -> None:
    """Refuse a keyword that is no field of the env class."""
    known = [field.name for field in dataclasses.fields(cls)]
    for name in names:
        if name not in known:
            raise UsageError(
                f"{cls.__name__} has no field {name!r}.{suggest(name, known)} Its fields: {known}."
            )


def check_fields(cls: type, values: Mapping[str, Any]) -> None:
    """Refuse a keyword that is no field, and one that is no number for a field declared as one."""
    check_field_names(cls, values)
    for field in dataclasses.fields(cls):
        value = values.get(field.name, 0)
        is_number = field.type in (int, float, "int", "float")
        if is_number and (
            value is None
            or isinstance(value, str | list | dict)
            or getattr(value, "shape", ()) != ()
        ):
            raise UsageError(
                f"{cls.__name__}.{field.name} must be a number, not {value!r}. "
                "For a value for each env, use per_env=."
            )


def static_field_names(env: Env) -> set[str]:
    """The fields declared with `static`."""
    return {f.name for f in dataclasses.fields(env) if _is_static(f)}
