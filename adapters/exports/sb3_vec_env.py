"""The class behind `to_sb3`. Importing this needs Stable-Baselines3."""

import copy
import functools
import time
from typing import Any

import numpy as np
from jaxtyping import PyTree
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from jaxenvs.core.errors import UsageError

from .driver import Driver, as_seed, refuse_options


class SB3VecEnv(VecEnv):
    """What `to_sb3` returns."""

    def __init__(self, driver: Driver, render_mode: str | None) -> None:
        self._driver, self.render_mode = driver, render_mode
        self._generator, self._began = np.random.default_rng(), time.time()
        self._actions: np.ndarray | None = None
        both = copy.deepcopy((driver.envs.single_observation_space, driver.action_space))
        super().__init__(driver.envs.num_envs, *both)
        self.metadata: dict[str, Any] = {**self.metadata, "render_fps": 30}

    @property
    def batch_state(self) -> PyTree:
        """The batch's current state, as for `wrappers.statistics`."""
        return self._driver.state

    def set_options(self, options: object = None) -> None:
        for one in options if isinstance(options, list) else [options]:
            refuse_options(one)

    def reset(self) -> VecEnvObs:
        seed = as_seed(self._seeds[0])
        if seed is not None:
            self._generator = np.random.default_rng(seed)
        self._reset_seeds()
        obs, _, ts = self._driver.reset(seed, self._generator)
        self.reset_infos = ts.reset_info.to_list()
        return self._driver.observations(obs)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        if self._actions is None:
            raise UsageError("step_wait has no actions. Call step_async first.")
        actions, self._actions = self._actions, None
        obs, done, ts = self._driver.step(actions)
        infos = ts.info.to_list()
        for info, timed_out in zip(infos, (ts.truncated & ~ts.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = timed_out
        if done.any():
            reset_infos, seconds = ts.reset_info.to_list(), round(time.time() - self._began, 6)
            for index in np.flatnonzero(done).tolist():
                self.reset_infos[index] = reset_infos[index]
                infos[index]["terminal_observation"] = self._driver.observations(ts.next_obs, index)
                if ts.episode_done[index]:
                    total, length = ts.episode_return[index].item(), ts.episode_length[index].item()
                    infos[index].setdefault("episode", {"r": total, "l": length, "t": seconds})
        for summary in (info["episode"] for info in infos if "episode" in info):
            if not isinstance(summary, dict) or not summary.keys() >= {"r", "l"}:
                raise UsageError(
                    f"The env's info['episode'] is {summary!r}, but Stable-Baselines3 reads an "
                    "episode's totals from that key. Rename it in the env."
                )
        return self._driver.observations(obs), np.array(ts.reward), done, infos

    def close(self) -> None:
        self._driver.envs.close()

    def get_images(self) -> list[np.ndarray]:
        return [self._driver.render(index) for index in range(self.num_envs)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._driver.has_goal_function(attr_name):
            value = functools.partial(self._driver.call_goal_function, attr_name)
        elif attr_name in ("render_mode", "observation_space", "action_space", "metadata"):
            value = getattr(self, attr_name)
        elif attr_name == "spec":
            value = None
        else:
            raise AttributeError(
                f"The envs of {self._driver.envs!r} are no Python objects, and have no "
                f"{attr_name!r}. Report the value in the step's info."
            )
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise UsageError(
            f"The envs of a batch are frozen, so {attr_name!r} cannot be set. Pass it to make_vec."
        )

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if method_name == "render":
            return [self._driver.render(index) for index in self._get_indices(indices)]
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # It does a Monitor's job, and SB3 reads `info["episode"]` only if it is told so.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
