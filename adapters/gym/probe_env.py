"""The probe env, which takes random actions from a fixed seed to show its infos and its cost.

Building and playing it also show whether results could depend on where the envs run: the factory
may number its envs, or the envs may share state. Each worker has its own copy of both.
"""

import collections
import contextlib
import copy
import functools
import itertools
import operator
import pickle
import random
import sys
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ..host.info_writing import Form, Path, forms_in
from ..host.stepping import notify
from ..host.writing import ContractError, as_flag, as_reward, obs_writer, with_undeclared
from . import muting, old_api, sources
from .pettingzoo_env import PettingZooEnv, mask_in

_SEED = 0
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_ITEMS = 32
_DEPTH = 4


class ProbeEnv:
    """Makes one call of the env at a time, so that little is lost if the env fails or hangs.

    Attributes:
        muted: gives a context in which the env records nothing.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._space = env, old_api.modern_space(env.observation_space)
        self.muted = muting.muter(env)
        traits = sources.traits_of(env)
        self._actions = copy.deepcopy(traits.action_space)
        self._actions.seed(_SEED)
        self._obs = obs_writer(_one_row(traits.observation_space), traits.observation_space)
        self._seen: collections.Counter[tuple[Path, Form]] = collections.Counter()
        self._mask: Any = None

    def reset(self, is_first: bool) -> list[tuple[Path, Form]]:
        """Start an episode: the forms that are seen for the first or second time."""
        with self.muted():
            result = old_api.reset(self._env, _SEED if is_first else None, self._space)
        return self._read(*result)

    def step(self, at_limit: bool) -> tuple[list[tuple[Path, Form]], bool, float]:
        """Step: the forms as in `reset`, whether the episode ended, and the seconds taken."""
        action = self._actions.sample() if self._mask is None else self._actions.sample(self._mask)
        if at_limit:
            sources.announce_limit(self._env)
        with self.muted():
            start = time.perf_counter()
            result = self._env.step(action)
            seconds = time.perf_counter() - start
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise ContractError(
                "step must return (obs, reward, terminated, truncated, info), or the old "
                "(obs, reward, done, info). Fix the env."
            )
        obs, reward, terminated, truncated, info = (
            result if len(result) == 5 else old_api.five_values(result)
        )
        as_reward(reward)
        flags = as_flag(terminated, "terminated"), as_flag(truncated, "truncated"), at_limit
        return self._read(obs, info), any(flags), seconds

    def _read(self, obs: Any, info: Any) -> list[tuple[Path, Form]]:
        forms = forms_in(with_undeclared(info, self._obs.write(0, obs)))
        new = [form for form in forms if self._seen[form] < 2]
        self._seen.update(new)
        # An illegal action may raise, and so end the probe.
        is_game = isinstance(self._env, PettingZooEnv)
        self._mask = self._env.masks() if is_game else mask_in(obs, info, self._actions)
        return new


def _one_row(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _one_row(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_one_row, space.spaces))
    return np.zeros((1, *space.shape), space.dtype)


def shared_state(env: Any) -> dict[str, bytes]:
    """The generators and counters in an env's class or module, which its copies share."""
    cls = type(sources.core_of(env))
    found = {f"{cls.__name__}.{name}": value for name, value in vars(cls).items()}
    counters = {name: value for name, value in found.items() if type(value) is int}
    # A class that came by cloudpickle has its globals in its methods alone.
    methods = (getattr(cls, name, None) for name in ("reset", "step"))
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    for names in (module, *(getattr(method, "__globals__", {}) for method in methods)):
        found |= names
    generators = {name: value for name, value in found.items() if type(value) in _GENERATORS}
    return {name: pickle.dumps(value) for name, value in (counters | generators).items()}


def warn_of_changes(env: Any, before: dict[str, bytes]) -> None:
    """Warn if playing the env has changed its `shared_state`."""
    if moved := [
        name for name, value in shared_state(env).items() if before.get(name, value) != value
    ]:
        notify(
            f"Its copies share {' and '.join(moved)}, which playing changes. So the key does not "
            "decide the results, and they depend on workers=. Keep such state in the instance, "
            "and draw from self.np_random."
        )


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
    return (
        [value.entry_point] if isinstance(value, EnvSpec) else muting.attributes_of(value).values()
    )
