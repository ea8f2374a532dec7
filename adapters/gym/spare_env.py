"""A spare env that takes random actions from a fixed seed, to show its infos and its cost."""

import collections
import copy
import time
from typing import Any

import numpy as np
from gymnasium import spaces

from ..host.info_writing import Form, Path, forms_in
from ..host.writing import ContractError, as_flag, as_reward, obs_writer, with_undeclared
from . import old_api, side_effects, sources
from .pettingzoo_env import PettingZooEnv, mask_in

_SEED = 0


class SpareEnv:
    """Makes one call of the env at a time, so that little is lost if the env fails or hangs.

    Attributes:
        muted: gives a context in which the env records nothing.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._space = env, old_api.modern_space(env.observation_space)
        self.muted = side_effects.muter(env)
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
