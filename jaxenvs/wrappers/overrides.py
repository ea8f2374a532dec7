"""What is added round a `step` or a `recv` that a subclass of `Wrapper` defines itself."""

import functools
from collections.abc import Callable
from typing import Any

from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv, layers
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
        with endings.watching() as seen:
            result = method.__get__(wrapper)(*args, **kwargs)
        if not (isinstance(result, tuple) and isinstance(result[1], VecTimeStep)):
            return result
        state, ts, *rest = result
        keeps_rows = wrapper.num_envs == layers(wrapper)[-1].num_envs and ts.valid.ndim == 1
        if keeps_rows and not endings.are_unchanged(ts, seen):
            can_reset = not (wrapper.autoreset and wrapper._skipping(["reset"], ["reset_where"]))
            if name == "step" and can_reset:
                state, ts = endings.carry_out(wrapper, state, ts)
            else:
                state, ts = endings.report(wrapper, state, ts, rest[0] if name == "recv" else None)
        return state, endings.vouch_for(ts), *rest

    return guarded
