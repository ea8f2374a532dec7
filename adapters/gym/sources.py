"""Building one env, from an id's spec or from a factory, and reading what it is."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ..host.stepping import RefusalError
from . import crafter_env
from .old_api import modern_space


class Traits(NamedTuple):
    """What the batch needs to know of an env."""

    name: str
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    own_limit: int | None  # Of a `TimeLimit` among its wrappers.
    limit_shows: bool  # Only Gymnasium's wrappers lie outside that one, and none hides an ending.
    uses_jax: bool


class _Cutoff(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Stands where `TimeLimit` would, so that an id's own wrappers see the batch's truncations."""

    is_due = False

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        truncated, self.is_due = truncated or self.is_due, False
        return obs, reward, terminated, truncated, info


def announce_limit(env: object) -> None:
    """Say that the next step is the last that the batch allows."""
    for layer in _layers(env):
        if isinstance(layer, _Cutoff):
            layer.is_due = True
        elif isinstance(layer, gymnasium.wrappers.TimeLimit):  # Wrappers round it see the ending.
            vars(layer)["_elapsed_steps"] = layer._max_episode_steps


def make_from_spec(spec: EnvSpec, module: str, kwargs: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """The registered env, without the time limit and the checks that the batch has itself."""
    if module:
        importlib.import_module(module)
    bare = dataclasses.replace(
        spec,
        max_episode_steps=None,
        order_enforce=False,
        disable_env_checker=True,
        additional_wrappers=(),
    )
    if "render_mode" not in spec.kwargs and _can_draw(spec):
        kwargs = {"render_mode": "rgb_array", **kwargs}
    env = gymnasium.make(bare, **kwargs)
    if spec.additional_wrappers:
        applied = len(env.spec.additional_wrappers) if env.spec else 0  # By the entry point.
        env = _Cutoff(env)
        for wrapper in spec.additional_wrappers[applied:]:
            creator: Any = load_env_creator(wrapper.entry_point)
            env = creator(env=env, **(wrapper.kwargs or {}))
    return env


def _can_draw(spec: EnvSpec) -> bool:
    creator: Any = spec.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    metadata = getattr(creator, "metadata", None)
    modes = metadata.get("render_modes", ()) if isinstance(metadata, dict) else ()
    if "rgb_array" not in modes:
        return False
    parameters = inspect.signature(creator).parameters.values()
    return any(one.name == "render_mode" or one.kind is one.VAR_KEYWORD for one in parameters)


def build(factory: Callable[[], Any]) -> Any:
    """Call a factory, and refuse what is not one host env."""
    env = factory()
    if any(base.__module__ == "jaxenvs.core.env" for base in type(env).__mro__):
        raise RefusalError(
            f"The factory returned a {type(env).__name__}, which is a jaxenvs.Env and not a "
            'Gymnasium env. Pass the Env itself, or backend="jax".'
        )
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise RefusalError("The factory returned a VectorEnv. Return one env: make_vec batches it.")
    needed = ("reset", "step", "observation_space", "action_space")
    if missing := [name for name in needed if not hasattr(env, name)]:
        raise RefusalError(
            f"The factory returned a {type(env).__name__}, which has no {missing[0]}. "
            "Return a Gymnasium env."
        )
    return crafter_env.adapt(env)


def traits_of(env: Any) -> Traits:
    """Read an env."""
    limit, shows = None, True
    for layer in _layers(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            limit = int(layer._max_episode_steps)  # It has no public name.
            shows &= type(layer) is gymnasium.wrappers.TimeLimit  # A subclass may move its limit.
            break
        shows &= type(layer).__module__.startswith("gymnasium.")
    core = core_of(env)
    metadata = getattr(core, "metadata", None)
    return Traits(
        name=getattr(getattr(core, "spec", None), "id", type(core).__name__),
        observation_space=modern_space(env.observation_space),
        action_space=modern_space(env.action_space),
        own_limit=limit,
        limit_shows=shows,
        uses_jax=isinstance(metadata, dict) and bool(metadata.get("jax")),
    )


def core_of(env: object) -> Any:
    """The env inside any wrappers."""
    return getattr(env, "unwrapped", env)


def _layers(env: object) -> Iterator[gymnasium.Wrapper[Any, Any, Any, Any]]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def draw(env: Any) -> Any:
    """An env's picture. One that was given no render mode is lent "rgb_array"."""
    core = core_of(env)
    if not callable(getattr(env, "render", None)):
        return None
    if "mode" in inspect.signature(env.render).parameters:  # The old API.
        return env.render(mode="rgb_array")
    if getattr(core, "render_mode", "") is not None:
        return env.render()
    core.render_mode = "rgb_array"
    try:
        return env.render()
    finally:
        core.render_mode = None
