"""What `reset_options=` and `action_masks=` add to a host env.

The env's own `reset` and `step` are replaced. A wrapper would not fit Gym's old API, and would hide
the env's outermost `TimeLimit`.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..host.stepping import MissingAttributeError, RefusalError
from . import attributes, old_api, sources

_KEY = "action_mask"


class WithAdditions:
    """A factory of envs that get `options` in every reset, and put any mask in their infos."""

    def __init__(self, factory: Callable[[], Any], options: Any, wants_masks: bool) -> None:
        self.factory, self._options, self._wants_masks = factory, options, wants_masks

    def __call__(self) -> Any:
        env = sources.build(self.factory)
        if self._options is not None:
            if not sources.takes_options(env):
                getattr(env, "close", lambda: None)()
                raise RefusalError(
                    "reset_options= was given, but the env's reset, or a wrapper's, takes no "
                    "options. Define it as reset(self, *, seed=None, options=None)."
                )
            _replace(env, "reset", _reset_with_options, self._options)
        if self._wants_masks and (masks := _find_masks(env)):
            _replace(env, "reset", _reset_with_mask, masks, env.observation_space)
            _replace(env, "step", _step_with_mask, masks)
        return env


def _replace(env: Any, name: str, method: Callable[..., Any], *arguments: object) -> None:
    own = getattr(env, name)
    replacement: Any = functools.partial(method, own, *arguments)
    replacement.__wrapped__ = own  # Its signature tells which API it has.
    vars(env)[name] = replacement


def _reset_with_options(reset: Any, defaults: Any, *, seed: Any = None, options: Any = None) -> Any:
    # A copy, since envs pop from their options.
    return reset(seed=seed, options={**copy.deepcopy(defaults), **(options or {})})


def _find_masks(env: Any) -> Callable[[], Any] | None:
    with contextlib.suppress(MissingAttributeError):
        method = attributes.access(env, "get", "action_masks", (), {})
        return method if callable(method) else None
    return None


def _reset_with_mask(reset: Any, masks: Any, space: Any, /, *args: Any, **kwargs: Any) -> Any:
    obs, info = old_api.obs_and_info(reset(*args, **kwargs), old_api.modern_space(space))
    return obs, _with_mask(obs, info, masks)


def _step_with_mask(step: Any, masks: Any, action: Any) -> Any:
    obs, reward, *flags, info = step(action)
    try:
        info = _with_mask(obs, info, masks)
    except Exception:
        if not any(flags):  # Once a game is over, many cannot say which moves are legal.
            raise
    return obs, reward, *flags, info


def _with_mask(obs: Any, info: Any, masks: Callable[[], Any]) -> Any:
    if any(isinstance(one, Mapping) and _KEY in one for one in (obs, info)):
        return info
    return {**(info or {}), _KEY: np.asarray(masks()) > 0}
