"""A batch as a `gymnasium.vector.VectorEnv`."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from jaxenvs.core.errors import UsageError, suggest
from jaxenvs.core.info import Info, Ragged, Text, columns_of, strings
from jaxenvs.core.vec_env import VecEnv

from .driver import Driver, Export, as_seed, check_render_mode, choose, refuse_options


def to_gymnasium_vector(
    envs: VecEnv,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    *,
    render_mode: str | None = None,
) -> VectorEnv[Any, Any, Any]:
    """A Gymnasium `VectorEnv` that takes and gives NumPy values. Each step is one compiled call.

    Args:
        envs: any batch whose envs share an action space, whatever its `autoreset`. Closing the
            export closes it.
        autoreset_mode: one of Gymnasium's three, or its value: "NextStep" (Gymnasium's default),
            "SameStep" or "Disabled".
        render_mode: None or "rgb_array".
    """
    check_render_mode(render_mode)
    try:
        mode = AutoresetMode(autoreset_mode)
    except ValueError:
        values = [mode.value for mode in AutoresetMode]
        raise UsageError(
            f"autoreset_mode is {autoreset_mode!r}, not a gymnasium.vector.AutoresetMode or one "
            f"of {values}.{suggest(str(autoreset_mode), values)}"
        ) from None
    return GymnasiumVectorEnv(Driver(envs, mode, "to_gymnasium_vector"), render_mode)


class GymnasiumVectorEnv(Export, VectorEnv[Any, Any, Any]):
    """What `to_gymnasium_vector` returns."""

    def __init__(self, driver: Driver, render_mode: str | None) -> None:
        self._driver, self.num_envs = driver, driver.envs.num_envs
        self.single_observation_space = copy.deepcopy(driver.envs.single_observation_space)
        self.single_action_space = copy.deepcopy(driver.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.autoreset_mode, self.render_mode = driver.mode, render_mode
        self.metadata = {
            "autoreset_mode": driver.mode,
            "render_modes": ["rgb_array"],
            "render_fps": 30,
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options, seed = dict(options or {}), as_seed(seed)
        mask = options.pop("reset_mask", None)
        refuse_options(options)
        if mask is not None and self._driver.continues(mask, seed):
            obs, started, ts = self._driver.reset_where(mask)
        else:
            super().reset(seed=seed)
            obs, started, ts = self._driver.reset(seed, self.np_random)
        return self._driver.observations(obs), _with_masks(ts.reset_info, started)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, started, ts = self._driver.step(actions)
        infos = _with_masks(choose(started, ts.reset_info, ts.info))
        if self.autoreset_mode == AutoresetMode.SAME_STEP and started.any():
            final_obs = np.full(self.num_envs, None, object)
            for index in np.flatnonzero(started).tolist():
                final_obs[index] = self._driver.observations(ts.next_obs, index)
            _add(infos, "final_obs", final_obs, started)
            _add(infos, "final_info", _with_masks(ts.info, started), started)
        flags = ts.terminated.copy(), ts.truncated.copy()
        return self._driver.observations(obs), ts.reward.astype(np.float64), *flags, infos

    def render(self) -> Any:
        if self.render_mode is None:
            gymnasium.logger.warn("To render, pass render_mode='rgb_array' to to_gymnasium_vector.")
            return None
        return tuple(map(self._driver.render, range(self.num_envs)))

    def close_extras(self, **kwargs: object) -> None:
        self._driver.envs.close()


def _with_masks(info: Info, rows: np.ndarray | bool = True) -> dict[str, Any]:
    """Gymnasium's form of the infos of `rows`: a column and a `_key` mask for each key present."""
    infos: dict[str, Any] = {}
    for key, column in columns_of(info).items():
        present = np.asarray(info.mask[key]) & rows
        if not present.any():
            continue
        values: dict[str, Any] | np.ndarray
        if isinstance(column, Info):
            values = _with_masks(column, present)
        elif isinstance(column, Text | Ragged):
            values = np.full(len(present), None, object)
            for index in np.flatnonzero(present):
                values[index] = _item(column, index)
        else:
            values = np.array(column)
            values[~present] = 0
        _add(infos, key, values, present)
    return infos


def _item(column: Text | Ragged, index: int | np.integer[Any]) -> str | np.ndarray:
    if isinstance(column, Text):
        return strings.decode(int(column.values[index]))
    return column.values[(index, *map(slice, column.shapes[index]))].copy()


def _add(infos: dict[str, Any], key: str, values: object, present: np.ndarray) -> None:
    if key in infos or f"_{key}" in infos:
        raise UsageError(
            f"An info key of the env clashes with {key!r} or its mask '_{key}' in Gymnasium's "
            "vector infos. Rename the key."
        )
    infos[key], infos[f"_{key}"] = values, present.copy()
