"""What is added round a `step` or a `recv` that a subclass of `Wrapper` defines itself."""

import functools
from collections.abc import Callable
from typing import Any

from jaxenvs.core.vec_env import VecEnv
from jaxenvs.vector import endings


def guard(cls: Any) -> None:
    """See to it that an ending set by these methods is carried out, or is a fault."""
    cls._from_mixins = set()
    for name in ("step", "recv"):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_mixin = not issubclass(owner, VecEnv)
        if owner is cls or is_mixin:
            setattr(cls, name, _guarded(vars(owner)[name], name))
        if is_mixin:
            cls._from_mixins.add(name)


def defined_by(cls: type) -> set[str]:
    """The names in a class's own body."""
    return vars(cls).keys() - vars(cls).get("_from_mixins", ())


def _guarded(method: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        return endings.call_guarded(wrapper, name, method.__get__(wrapper), *args, **kwargs)

    return guarded
