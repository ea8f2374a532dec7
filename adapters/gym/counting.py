"""Seeing whether a factory numbers its envs: then it matters how often it is called, and where."""

import collections
import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from gymnasium.envs.registration import EnvSpec

from .side_effects import attributes_of

_MOST_ITEMS = 32
_DEPTH = 4


def counts_in(value: Any, depth: int = _DEPTH) -> list[Any]:
    """The counters that a factory can reach. They change in a call if it numbers its envs."""
    if type(value) is int:
        return [value]
    if isinstance(value, itertools.count):
        return [repr(value)]
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return [frame.f_lasti, *counts_in(dict(frame.f_locals), 1)] if frame else []
    if isinstance(value, list | collections.deque):
        return [len(value), *(item for item in itertools.islice(value, 1) if type(item) is int)]
    if isinstance(value, Iterator):
        return [operator.length_hint(value)]
    inner = itertools.islice(_reached_from(value), _MOST_ITEMS) if depth else ()
    return [count for one in inner for count in counts_in(one, depth - 1)]


def _reached_from(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.FunctionType):
        found = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                found.append(cell.cell_contents)
        return vars(value), *(value.__defaults__ or ()), *found
    if isinstance(value, type):
        own = (one for one in vars(value).values() if not callable(one))
        return vars(value).get("__init__"), *own
    if isinstance(value, dict):  # A new entry that is no number is a cache's.
        return (one for one in value.values() if type(one) is int)
    return [value.entry_point] if isinstance(value, EnvSpec) else attributes_of(value).values()
