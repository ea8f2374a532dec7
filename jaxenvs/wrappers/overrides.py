"""What a subclass of `Wrapper` may do besides hooks: override methods, and change attributes."""

import argparse
import dataclasses
import functools
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxenvs.core import trees
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv, inner_steps, layers, noted
from jaxenvs.wrappers import endings

_DEEPEST = 8  # An edit below this many containers goes unseen. The limit also ends a cycle.


def guard(cls: Any) -> None:
    """See to it that an ending set by the class's `step` or `recv` is carried out, or a fault."""
    cls._from_mixins = set()
    for name in ("step", "recv"):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_mixin = not issubclass(owner, VecEnv)
        if owner is cls or is_mixin:
            setattr(cls, name, _guarded(vars(owner)[name], name))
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
        if not any(ts.terminated is x.terminated and ts.truncated is x.truncated for x in seen):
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


def comparable(value: Any, depth: int = _DEEPEST) -> object:
    """An attribute's value, in a form that equals a later one unless it is replaced or edited.

    It runs in every direct call, so it tests types with tuples, which are quicker than unions.
    """
    if isinstance(value, (int, float, str)):
        return type(value), value
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    parts: Any = ()
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, (list, tuple, set)):
        parts = value
    elif isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
        parts = vars(value).values()
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if parts and depth:
        return type(value), [comparable(part, depth - 1) for part in parts]
    return id(value), value  # Holding the value keeps its id from being used again.
