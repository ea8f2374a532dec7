"""Objects that hold compiled functions: when to compile again, and how to copy them."""

import abc
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax


class MarksBuilt(abc.ABCMeta):
    """Sets `_is_built` once the outermost `__init__` has returned."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        envs = super().__call__(*args, **kwargs)
        vars(envs)["_is_built"] = True
        return envs

    @property
    def __signature__(cls) -> inspect.Signature:  # Or `help` would show that of `__call__`.
        return inspect.signature(functools.partial(cls.__init__, None))  # type: ignore[misc]


class Compiles:
    """Attributes named `_jit_...` are left out of a copy, which makes its own."""

    def _make_jits(self) -> None:
        """Set those that are not made on first use."""

    def _attribute_values(self) -> object:
        """What compiled code may have read and a user may change, in a form that `==` compares."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_jit_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_jits()


def jit_for(
    envs: Compiles, fn: Callable[..., Any], *static: str, donated: str | None = None, **options: Any
) -> Any:
    """`fn(envs, ...)`, jitted once for this batch and these options of the compiler.

    The cache lives on the batch. As a static argument of a global `jit`, the batch and its
    workers would be kept alive for good. It is jitted again if a wrapper's attribute changes.
    """
    cache, key = vars(envs).setdefault("_jit_cache", {}), (fn, *options.items())
    if key not in cache or cache[key].values != envs._attribute_values():
        entry = cache[key] = types.SimpleNamespace(values=envs._attribute_values())

        @functools.wraps(functools.partial(fn, envs))
        def traced(*args: Any, **kwargs: Any) -> Any:
            result = fn(envs, *args, **kwargs)
            # What the tracing itself set is no reason to trace again.
            entry.values = envs._attribute_values()
            return result

        traced.__name__ = fn.__name__  # A profile shows it.
        entry.jitted = jax.jit(
            traced, static_argnames=static, donate_argnames=donated, compiler_options=options
        )
    return cache[key].jitted
