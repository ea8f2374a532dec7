"""What a subclass of `Wrapper` may do besides hooks: override methods, and change attributes."""

import argparse
import collections
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv, inner_steps, layers, noted
from jaxenvs.wrappers import endings

CALLS = ("reset", "reset_where", "restore", "step", "recv")  # Those that give a time step.

_DEEPEST = 8  # An edit below this many containers goes unseen.
_DATA = (int, float, str, enum.Enum, np.generic, np.ndarray, jax.Array)
_WHOLE = (*_DATA, types.NoneType, type, Space, VecEnv)  # Never looked into.


def guard(cls: Any) -> None:
    """See to it that an ending set by the class's `step` or `recv` is carried out, or a fault.

    An override may change any field, so none of the wrapper's calls passes on the raw ones.
    """
    cls._from_mixins = set()
    for name in CALLS:
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_mixin = not issubclass(owner, VecEnv)
        if owner is cls or is_mixin:
            setattr(cls, name, _guarded(vars(owner)[name], name))
            cls._has_overrides = True
        if is_mixin:
            cls._from_mixins.add(name)


def _guarded(method: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(wrapper: VecEnv, *args: Any, **kwargs: Any) -> Any:
        seen: list[VecTimeStep] = []
        token = inner_steps.set(seen)
        try:
            result = method.__get__(wrapper)(*args, **kwargs)
        finally:
            inner_steps.reset(token)
        if not (isinstance(result, tuple) and isinstance(result[1], VecTimeStep)):
            return result
        state, ts, *rest = result
        ts = ts._with_only(())
        has_own_endings = name in ("step", "recv") and not any(
            ts.terminated is x.terminated and ts.truncated is x.truncated for x in seen
        )
        if has_own_endings:
            if ts.was_reset is not None:
                endings.refuse_for_one_agent(wrapper)
            keeps_rows = wrapper.num_envs == layers(wrapper)[-1].num_envs and ts.valid.ndim == 1
            if keeps_rows and name == "step" and _can_reset(wrapper, ts, seen):
                state, ts = endings.reset_added_endings(wrapper, state, ts)
            elif keeps_rows:
                state, ts = endings.report(wrapper, state, ts, rest[0] if name == "recv" else None)
        return state, noted(ts), *rest

    return guarded


def _can_reset(wrapper: VecEnv, ts: VecTimeStep, seen: list[VecTimeStep]) -> bool:
    """Whether `reset_where` gives the start that the user's own methods would."""
    changes_obs = bool(seen) and not any(trees.is_same(ts.obs, one.obs) for one in seen)
    methods = ["reset", "step"] if changes_obs else ["reset"]
    return not wrapper.autoreset or not unmatched(wrapper, methods, ["reset_where"])


def unmatched(wrapper: VecEnv, methods: Collection[str], twins: Collection[str]) -> type | None:
    """The class that overrides one of `methods`, unless it or a subclass has one of `twins`."""
    for cls in type(wrapper).__mro__:
        defined = vars(cls).keys() - vars(cls).get("_from_mixins", ())
        if not defined.isdisjoint(twins):
            return None
        if not defined.isdisjoint(methods):
            return cls
    return None


def comparable(value: Any, within: tuple[int, ...] = ()) -> object:
    """An attribute's value, in a form that equals a later one unless it is replaced or edited.

    It runs in every direct call, so it tests types with tuples, which are quicker than unions.
    """
    if isinstance(value, (int, float, str)):
        return type(value), value
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if parts := _parts(value, within):
        within = (*within, id(value))
        return type(value), [(name, comparable(part, within)) for name, part in parts]
    return id(value), value  # Holding the value keeps its id from being used again.


def plain(value: Any, within: tuple[int, ...] = ()) -> PyTree:
    """An attribute as numbers and strings, for another process to compare. A function is named."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, slice | range | bytes | np.dtype):
        return repr(value)
    if isinstance(value, functools.partial):
        return [
            plain(value.func),
            *(plain(one, within) for one in value.args),
            plain(value.keywords),
        ]
    if parts := _parts(value, within):
        return {str(name): plain(part, (*within, id(value))) for name, part in parts}
    if isinstance(value, _DATA) and not trees.is_traced(value):
        return value
    return getattr(value, "__name__", None) if callable(value) else None


def _parts(value: Any, within: tuple[int, ...]) -> list[tuple[Any, Any]]:
    """What a container or an object holds, by name. `within` has the ids of those around it."""
    if isinstance(value, _WHOLE) or id(value) in within or len(within) == _DEEPEST:
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (list, tuple, set, collections.deque)):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value):
        return [(one.name, getattr(value, one.name, None)) for one in dataclasses.fields(value)]
    # The standard library's other objects, such as loggers and files, hold no settings.
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard and not isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
        return []
    own = getattr(value, "__dict__", {})
    return [] if "__wrapped__" in own else list(own.items())  # The first is a jitted function.
