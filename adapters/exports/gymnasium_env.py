"""One env as a `gymnasium.Env`."""

import copy
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from jaxenvs.core import conform, spaces
from jaxenvs.core.env import Env
from jaxenvs.core.errors import UsageError
from jaxenvs.core.time_limit import split_limit
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.registry.ids import make
from jaxenvs.registry.make_vec import make_vec

from ..suites.support import NEVER
from .driver import Driver, Export, as_seed, check_render_mode, refuse_options


def to_gymnasium(
    env: Env[Any] | str | VecEnv, *, render_mode: str | None = None, **options: Any
) -> gymnasium.Env[Any, Any]:
    """A `gymnasium.Env` that takes and gives NumPy values. Each step is one compiled call.

    For a goal env it has `compute_reward`, and `compute_terminated` if the env does, each for one
    pair of goals or for many.

    Args:
        env: a native env, its id, or a batch of one env, which may be wrapped.
        render_mode: None or "rgb_array".
        **options: for `make_vec`: the env's fields, `max_episode_steps` and so on.

    Examples:
        >>> env = to_gymnasium("CartPole-v1")
        >>> obs, info = env.reset(seed=0)
        >>> env.step(1)[1:]
        (1.0, False, False, {})
    """
    check_render_mode(render_mode)
    if isinstance(env, VecEnv):
        if env.num_envs != 1 or options:
            raise UsageError(
                f"to_gymnasium takes a batch only if it has one env, and then no options, but got "
                f"{env!r} and {options}. For more envs, use to_gymnasium_vector."
            )
        return GymnasiumEnv(env, render_mode)
    if clashes := sorted(options.keys() & {"num_envs", "autoreset", "backend"}):
        raise UsageError(f"to_gymnasium makes one native env, so it takes no {clashes[0]}=.")
    envs = make_vec(env, 1, backend="jax", autoreset=False, **options)
    if envs.num_envs != 1:
        raise UsageError(f"to_gymnasium takes one env, not {env!r}. Use to_gymnasium_vector.")
    exported = GymnasiumEnv(envs, render_mode)
    bare, limit = split_limit(make(env, **envs.spec.env_kwargs[0]) if isinstance(env, str) else env)
    if getattr(type(bare), "render", None) is Env.render:
        exported.metadata["render_modes"] = []
    if isinstance(env, str):
        # A TimeLimit that `gymnasium.make` adds from the spec would count outer steps.
        limit = None if envs.action_repeat > 1 else options.get("max_episode_steps") or limit
        if limit is not None:  # That TimeLimit takes over, so that a caller can raise it.
            options["max_episode_steps"] = NEVER
        exported.spec = EnvSpec(
            env,
            entry_point="jaxenvs.adapters:to_gymnasium",
            max_episode_steps=limit,
            kwargs={"env": env, "render_mode": render_mode, **options},
        )
    return exported


class GymnasiumEnv(Export, gymnasium.Env[Any, Any]):
    """What `to_gymnasium` returns."""

    def __init__(self, envs: VecEnv, render_mode: str | None) -> None:
        self._driver = Driver(envs, AutoresetMode.DISABLED, "to_gymnasium")
        # Copies, since seeding a space changes it.
        self.observation_space = copy.deepcopy(envs.single_observation_space)
        self.action_space = copy.deepcopy(self._driver.action_space)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        refuse_options(options)
        seed = as_seed(seed)
        super().reset(seed=seed)
        obs, _, ts = self._driver.reset(seed, self.np_random)
        return self._driver.observations(obs, 0), ts.reset_info.to_list()[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = spaces.map_space(_as_row, self._driver.action_space, action, path="action")
        obs, _, ts = self._driver.step(actions)
        flags = bool(ts.terminated[0]), bool(ts.truncated[0])
        return self._driver.observations(obs, 0), float(ts.reward[0]), *flags, ts.info.to_list()[0]

    def render(self) -> Any:
        if self.render_mode is None:
            gymnasium.logger.warn("To render, pass render_mode='rgb_array' to to_gymnasium.")
            return None
        return self._driver.render(0)

    def close(self) -> None:
        self._driver.envs.close()


def _as_row(path: str, leaf: gymnasium.Space[Any], value: object) -> np.ndarray:
    wanted = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return np.asarray(conform.checked(value, wanted, path, kinds="biuf"))[None]
