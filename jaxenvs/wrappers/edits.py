"""What it means to set an attribute on a wrapper that may be compiled already."""

import functools
import inspect
import types
from collections.abc import Collection, Iterator
from typing import Any

from jaxenvs.core.errors import UsageError
from jaxenvs.core.vec_env import VecEnv, layers

_METHODS = frozenset({"__init__", *(name for name in vars(VecEnv) if not name.startswith("_"))})


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(("jaxenvs.", "abc", "builtins"))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


@functools.lru_cache(maxsize=256)
def _names_used(cls: type, skipped: Collection[str] = ()) -> frozenset[str]:
    """The attributes that the user's own functions in this class mention."""
    members: Iterator[Any] = (
        member.fget if isinstance(member, property) else inspect.unwrap(member)
        for base in cls.__mro__
        if not _is_built_in(base)
        for name, member in vars(base).items()
        if name not in skipped and isinstance(member, types.FunctionType | property)
    )
    return frozenset(
        name for one in members if hasattr(one, "__code__") for name in _names_in(one.__code__)
    )


def reaches_hooks(cls: type, name: str) -> bool:
    """Whether the hooks may have been traced with this attribute."""
    return name in {*VecEnv.__annotations__, "envs", "key_stream"} or name in _names_used(
        cls, _METHODS
    )


def reaches_loops(cls: type, name: str) -> bool:
    """Whether `rollout` or `evaluate` may have been."""
    return reaches_hooks(cls, name) or name in _METHODS or name in _names_used(cls, ("__init__",))


def is_unchanged(old: object, new: object) -> bool:
    """Whether nothing need be traced again."""
    return old is new or (
        type(old) is type(new) and isinstance(new, int | float | str) and old == new
    )


def check_has_effect(wrapper: VecEnv, name: str) -> None:
    """Refuse to set an argument of a built-in wrapper, or an option or a field of the batch."""
    cls = type(wrapper)
    if name.startswith("_") or name == "envs" or name in _names_used(cls):
        return
    base = next(filter(_is_built_in, cls.__mro__))
    if name in inspect.signature(base.__init__).parameters:  # type: ignore[misc]
        raise UsageError(
            f"{base.__name__} is compiled with its {name}, so setting it would change nothing. "
            f"Wrap the batch again, with {name}=."
        )
    if check := getattr(layers(wrapper)[-1], "_check_settable", None):
        check(name)
