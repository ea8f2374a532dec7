"""A spare env that takes random actions from a fixed seed, to show its infos and its cost."""

import copy
import time
from typing import Any

import numpy as np
from gymnasium import spaces

from ..host.info_writing import Form, Path, forms_in
from ..host.writing import ContractError, as_reward, obs_writer, with_undeclared
from . import old_api, sources

_SEED = 0


class SpareEnv:
    """Makes one call of the env at a time, so that little is lost if the env fails or hangs."""

    def __init__(self, env: Any, traits: sources.Traits) -> None:
        self._env, self._space = env, traits.observation_space
        self._actions = copy.deepcopy(traits.action_space)
        self._actions.seed(_SEED)
        self._obs = obs_writer(_one_row(self._space))
        self._seen: set[tuple[Path, Form]] = set()

    def reset(self, is_first: bool) -> list[tuple[Path, Form]]:
        """Start an episode: the forms that are new."""
        return self._read(*old_api.reset(self._env, _SEED if is_first else None, self._space))

    def step(self, at_limit: bool) -> tuple[list[tuple[Path, Form]], bool, float]:
        """Step: the forms that are new, whether the episode ended, and the seconds taken."""
        action = self._actions.sample()
        if at_limit:
            sources.announce_limit(self._env)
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
        return self._read(obs, info), bool(terminated or truncated or at_limit), seconds

    def _read(self, obs: Any, info: Any) -> list[tuple[Path, Form]]:
        forms = forms_in(with_undeclared(info, self._obs.write(0, obs)))
        new = [form for form in forms if form not in self._seen]
        self._seen.update(new)
        return new


def _one_row(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _one_row(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_one_row, space.spaces))
    return np.zeros((1, *space.shape), space.dtype)
