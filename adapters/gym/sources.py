"""Building one env, from an id's spec or from a factory, and reading what it is."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from ..host.stepping import RefusalError
from . import crafter_env, diagnosis, odd_parts, old_api, pettingzoo_env, side_effects
from .old_api import modern_space


class Traits(NamedTuple):
    """What the batch needs to know of an env."""

    name: str
    observation_space: gymnasium.Space[Any]  # Less its odd parts, if that leaves any.
    action_space: gymnasium.Space[Any]
    own_limit: int | None  # Of a `TimeLimit` among its wrappers.
    limit_shows: bool  # Only Gymnasium's wrappers lie outside that one, and none hides an ending.
    uses_jax: bool
    odd_parts: dict[tuple[str, ...], tuple[str, bool]]  # As `odd_parts.Split` has them.
    takes_options: bool
    agents: tuple[tuple[str, ...], bool, bool] | None  # Names, turn-based, and ends by itself.
    logs: tuple[str, ...] = ()  # The files that it holds open to write to.
    is_numbered: bool = False  # Its factory counts its calls.


def announce_limit(env: object) -> None:
    """Say that the next step is the last that the batch allows."""
    for layer in _layers(env):
        if isinstance(layer, TimeLimit):  # Wrappers round the outermost see the ending.
            vars(layer)["_elapsed_steps"] = layer._max_episode_steps
            return


def make_from_spec(spec: EnvSpec, module: str, kwargs: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """What `gymnasium.make` builds, without the checks that the batch has itself."""
    if module:
        importlib.import_module(module)
    unchecked = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)
    env = gymnasium.make(unchecked, **kwargs)
    if spec.max_episode_steps and not spec.additional_wrappers and isinstance(env, TimeLimit):
        # Speed trick: the batch counts the same steps, so they skip an outermost `TimeLimit`.
        vars(env)["step"] = env.env.step
    return env


def build(factory: Callable[[], Any]) -> Any:
    """Call a factory, and refuse what is not one host env."""
    env = pettingzoo_env.adapt(factory())
    if reason := diagnosis.why_not_an_env(env):
        raise RefusalError(f"The factory returned {reason}")
    return crafter_env.adapt(env)


def build_spare(factory: Callable[[], Any], logs: Iterable[str]) -> Any:
    """One more env, which records nothing and leaves the real envs' logs as they are."""
    with side_effects.preserved(logs):
        return side_effects.silence(build(factory))


def traits_of(env: Any) -> Traits:
    """Read an env."""
    limit, shows = None, True
    for layer in _layers(env):
        if isinstance(layer, TimeLimit):
            limit = int(layer._max_episode_steps)  # It has no public name.
            shows &= type(layer) is TimeLimit  # A subclass may move its limit.
            break
        shows &= type(layer).__module__.startswith("gymnasium.")
    core = core_of(env)
    metadata = getattr(core, "metadata", None)
    whole = modern_space(env.observation_space)
    arrays, odd = odd_parts.split(whole)
    is_game = isinstance(env, pettingzoo_env.PettingZooEnv)
    return Traits(
        name=env.name
        if is_game
        else getattr(getattr(core, "spec", None), "id", type(core).__name__),
        observation_space=whole if arrays is None else arrays,
        action_space=modern_space(env.action_space),
        own_limit=limit,
        limit_shows=shows,
        uses_jax=isinstance(metadata, dict) and bool(metadata.get("jax")),
        odd_parts=odd,
        takes_options=takes_options(env),
        agents=(env.names, env.turn_based, env.ends_by_itself) if is_game else None,
    )


def takes_options(env: Any) -> bool:
    """Whether `reset` can be given options. Crafter would drop them."""
    return old_api.takes_options(env) and not isinstance(core_of(env), crafter_env.Crafter)


def core_of(env: object) -> Any:
    """The env inside any wrappers."""
    return getattr(env, "unwrapped", env)


def _layers(env: object) -> Iterator[gymnasium.Wrapper[Any, Any, Any, Any]]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
