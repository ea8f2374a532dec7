"""One env as a `gymnasium.Env`."""

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from jaxtyping import PyTree

from jaxenvs.core.env import Env
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info
from jaxenvs.core.spec import Spec
from jaxenvs.core.vec_env import VecEnv, layers
from jaxenvs.registry.make_vec import make_vec

from .conversions import action_as_row, info_dicts
from .driver import Driver
from .seeds import as_seed
from .sub_envs import GOAL_FUNCTIONS, SubEnvs, attribute_or_none

_DESCRIBED = ("observation_space", "action_space", "metadata", "render_mode")


def to_gymnasium(
    env: Env[Any] | str | EnvSpec | Callable[..., object] | Spec | VecEnv,
    *,
    render_mode: str | None = None,
    **options: Any,
) -> gymnasium.Env[Any, Any]:
    """A `gymnasium.Env` that takes and gives NumPy values. Each step is one compiled call.

    For a goal env it has `compute_reward`, and `compute_terminated` if the env does, each for one
    pair of goals or for many.

    Args:
        env: whatever `make_vec` takes for one env, or a batch of one env, which may be wrapped.
        render_mode: None or "rgb_array"; for a Gymnasium env, any of its own. By default, the
            mode that the env was made with.
        **options: for `make_vec`: the env's fields, `max_episode_steps` and so on.

    Examples:
        >>> env = to_gymnasium("CartPole-v1")
        >>> obs, info = env.reset(seed=0)
        >>> env.step(1)[1:]
        (1.0, False, False, {})
    """
    if isinstance(env, VecEnv):
        if env.num_envs != 1 or options:
            raise UsageError(
                f"to_gymnasium takes a batch only if it has one env, and then no options, but got "
                f"{env!r} and {options}. For more envs, use to_gymnasium_vector."
            )
        return GymnasiumEnv(env, render_mode)
    if render_mode is not None and isinstance(env, str | EnvSpec):
        options["render_mode"] = render_mode
    with contextlib.ExitStack() as on_failure:
        envs = on_failure.enter_context(make_one(env, options, "to_gymnasium"))
        if envs.num_envs != 1:
            raise UsageError(f"to_gymnasium takes one env, not {env!r}. Use to_gymnasium_vector.")
        exported = GymnasiumEnv(envs, render_mode)
        on_failure.pop_all()
    return exported


def make_one(env: Any, options: dict[str, Any], caller: str) -> VecEnv:
    """A batch of one env that does not reset by itself, unless it has lives."""
    if clashes := sorted(options.keys() & {"num_envs", "autoreset"}):
        raise UsageError(f"{caller} makes one env, so it takes no {clashes[0]}=.")
    try:
        envs = make_vec(env, 1, autoreset=False, **options)
    except UsageError as error:
        # `make_vec` takes a function for a factory of host envs, and says if it is not one.
        if not callable(env) or "backend" in options or not re.search("backend=.jax", str(error)):
            raise
        return make_vec(env, 1, autoreset=False, backend="jax", **options)
    if not envs.has_lives:
        return envs
    envs.close()
    return make_vec(env, 1, autoreset=True, **options)  # Only that goes on from a lost life.


class GymnasiumEnv(gymnasium.Env[Any, Any]):
    """What `to_gymnasium` returns. An attribute that it lacks is the env's."""

    def __init__(self, envs: VecEnv, render_mode: str | None) -> None:
        self._driver = Driver(envs, AutoresetMode.DISABLED, "to_gymnasium")
        self._env = SubEnvs(self._driver, render_mode)
        vars(self).update({name: self._env.get(name, [0])[0] for name in _DESCRIBED})
        self.spec = self._env.get("spec", [0])[0] if len(layers(envs)) == 1 else None

    @property
    def batch_state(self) -> PyTree:
        """The batch's current state, as for `wrappers.statistics`."""
        return self._driver.state

    @property
    def np_random(self) -> np.random.Generator:
        """A Gymnasium env's own generator, or that from which an unseeded reset draws its key."""
        return self._host_attribute("np_random") or super().np_random

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        if self._env.is_gymnasium[0]:
            self._env.set("np_random", {0: value})
        else:
            self._np_random, self._np_random_seed = value, -1

    @property
    def np_random_seed(self) -> int:
        """The seed of `np_random`."""
        seed = self._host_attribute("np_random_seed")
        return super().np_random_seed if seed is None else seed

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        seed = as_seed(seed)
        super().reset(seed=seed)
        obs, _, ts = self._driver.reset(seed, {0: options} if options else {}, super().np_random)
        return self._driver.observations(obs, 0), self._info(ts.reset_info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, ts = self._driver.step(action_as_row(self._driver.action_space, action))
        flags = bool(ts.terminated[0]), bool(ts.truncated[0])
        return self._driver.observations(obs, 0), float(ts.reward[0]), *flags, self._info(ts.info)

    def render(self) -> Any:
        return self._env.render([0])[0]

    def close(self) -> None:
        self._driver.envs.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        try:
            (value,) = self._env.get(name, [0])
        except UsageError as error:  # `hasattr` must answer, even once the env is closed.
            raise AttributeError(str(error)) from error
        if self._env.is_gymnasium[0] and inspect.ismethod(value):  # It is bound to a copy.
            return lambda *args, **kwargs: self._env.call(name, [0], args, kwargs)[0]
        return value

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_own or name in GOAL_FUNCTIONS or not hasattr(self, name):
            super().__setattr__(name, value)
        else:
            self._env.set(name, {0: value})

    def _info(self, info: Info) -> dict[str, Any]:
        return info_dicts(self._driver.envs, info)[0]

    def _host_attribute(self, name: str) -> Any:
        return attribute_or_none(self._driver.envs, 0, name) if self._env.is_gymnasium[0] else None
