"""gymnax's envs, and those with its interface such as Craftax's, as a `jaxenvs.Env`."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium import spaces
from jaxtyping import Array, Int32, PRNGKeyArray, PyTree, UInt8

from jaxenvs.core import trees
from jaxenvs.core.env import Env, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep

from .drawing import no_renderer, pixels_of
from .keywords import check_keywords, construct, field_names, keywords_of, needs_download
from .support import NEVER, box, limited, owners, package_of, warn_unused

_LIMIT_NAMES = ("max_steps_in_episode", "max_timesteps")  # gymnax's, and Craftax's.


def from_gymnax(env: Any, params: Any = None) -> Env[Any]:
    """A gymnax or Craftax env, with no autoreset and with truncation told from termination.

    Args:
        env: the env, with no wrappers.
        params: its parameters, by default `env.default_params`. They become the field `params`,
            and may be traced. Their time limit becomes one that `max_episode_steps` replaces.
    """
    if not hasattr(type(env), "step_env"):
        # A wrapper forwards `step_env` to the env inside, and so would silently do nothing.
        remedy = (
            "Pass the env inside, and use jaxenvs.wrappers on the batch."
            if hasattr(env, "step_env")
            else "Call from_gymnax(*gymnax.make(id))."
        )
        raise UsageError(f"from_gymnax takes a bare env, not a {type(env).__name__}. {remedy}")
    _check_overrides(type(env))
    params = env.default_params if params is None else params
    with jax.ensure_compile_time_eval():
        defaults = env.default_params
    if isinstance(params, Mapping):
        raise UsageError(f"params is a dict. Pass env.default_params.replace(**{params}).")
    limit_name = next((name for name in _LIMIT_NAMES if hasattr(params, name)), None)
    limit = None if limit_name is None else getattr(params, limit_name)
    limit = None if limit is None or trees.is_traced(limit) else int(min(limit, NEVER))
    source = _Source(env, _concrete(params, defaults), limit_name, limit)
    return limited(GymnaxEnv(params, source), limit)


def ids() -> list[str]:
    """What may follow "gymnax/"."""
    import gymnax

    return list(gymnax.registered_envs)


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "gymnax/" id. Keywords go to the env's class, or else to its parameters."""
    import gymnax

    if name == "MNISTBandit-bsuite":
        raise needs_download(f"gymnax/{name}", f"Call from_gymnax(*gymnax.make({name!r})).")
    return with_keywords(f"gymnax/{name}", lambda **own: gymnax.make(name, **own)[0], keywords)


def with_keywords(env_id: str, make_env: Callable[..., Any], keywords: dict[str, Any]) -> Env[Any]:
    """`make_env` gets the keywords of its class. `params=` and the others set parameters."""
    env = make_env()
    of_class, of_params = keywords_of(type(env)), field_names(env.default_params)
    check_keywords(env_id, keywords, of_class | of_params | {"params"})
    if own := {name: keywords[name] for name in keywords.keys() & of_class}:
        env = construct(env_id, make_env, own)
    params = keywords.get("params", env.default_params)
    changes = {name: keywords[name] for name in keywords.keys() - of_class - {"params"}}
    can_change = changes and not isinstance(params, Mapping)  # `from_gymnax` refuses a dict.
    return from_gymnax(env, params.replace(**changes) if can_change else params)


def _check_overrides(kind: type) -> None:
    """Only `reset_env` and `step_env` are called, so a subclass's `reset` or `step` is lost."""
    for method in ("reset", "step"):
        found = owners(kind, method)
        if len(found) > 1 and package_of(found[0]) != package_of(found[-1]):
            warn_unused(kind, method, f"Override {method}_env instead.")


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    env: Any
    concrete_params: Any  # They stand in for traced ones when a space is read.
    limit_name: str | None
    outer_limit: int | None  # What `params` had when the limit was moved outside.


class GymnaxState(struct.PyTreeNode):
    """The suite's own state, the key for its next steps, and a count of the steps so far."""

    suite: Any
    key: PRNGKeyArray
    steps: Int32[Array, ""]


class GymnaxEnv(Env[GymnaxState]):
    """What `from_gymnax` gives."""

    params: Any
    source: _Source = static()

    @property
    def observation_space(self) -> spaces.Space[Any]:
        space = self._space(self.source.env.observation_space)
        if isinstance(space, spaces.Box) and space.dtype.kind != "f":
            # Catch declares integers and gives floats.
            obs = jax.eval_shape(lambda: self.reset(jax.random.key(0))[1].obs)
            if jnp.issubdtype(obs.dtype, jnp.floating):
                return box(space.low, space.high, space.shape, obs.dtype)
        return space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self._space(self.source.env.action_space)

    def _space(self, read: Callable[[Any], object]) -> spaces.Space[Any]:
        with jax.ensure_compile_time_eval():
            return _to_gymnasium(read(_concrete(self.params, self.source.concrete_params)))

    def reset(self, key: PRNGKeyArray) -> tuple[GymnaxState, TimeStep]:
        key = as_key(key)
        obs, state = self.source.env.reset_env(key, self.params)
        # The suite gets the key itself, so starts are equal to its own. No split reaches NEVER.
        return GymnaxState(state, jax.random.fold_in(key, NEVER), jnp.int32(0)), TimeStep(obs)

    def step(self, state: GymnaxState, action: PyTree[Array]) -> tuple[GymnaxState, TimeStep]:
        env, name, steps = self.source.env, self.source.limit_name, state.steps + 1
        key, step_key = jax.random.split(state.key)
        obs, inner, reward, done, info = env.step_env(step_key, state.suite, action, self.params)

        endless = self.params if name is None else self.params.replace(**{name: NEVER})
        terminated, truncated = jnp.asarray(done, bool), jnp.asarray(False)
        if hasattr(env, "is_truncated"):
            if name is not None:
                truncated = jnp.asarray(env.is_truncated(inner, endless), bool)
        elif name is not None:  # In the older interface, `done` includes the time limit.
            terminated &= jnp.asarray(env.is_terminal(inner, endless), bool)
        if name is not None:
            # A limit that is traced, or was set since, is not the one that is enforced outside.
            limit = jnp.asarray(getattr(self.params, name)).astype(jnp.int32)
            truncated |= (limit != (self.source.outer_limit or NEVER)) & (steps >= limit)
        return GymnaxState(inner, key, steps), TimeStep(obs, reward, terminated, truncated, info)

    def render(self, state: GymnaxState) -> UInt8[np.ndarray, "height width 3"]:
        env = self.source.env
        for kind in type(env).__mro__:
            if package_of(kind) == "craftax":
                game = ".".join(kind.__module__.split(".")[:2])
                return np.asarray(_craftax_renderer(game)(state.suite)).astype(np.uint8)
        return _draw(env, state.suite, self.params)


@functools.cache
def _craftax_renderer(game: str) -> Callable[[Any], jax.Array]:
    renderer = importlib.import_module(f"{game}.renderer")
    return jax.jit(renderer.make_craftax_pixel_renderer(renderer.BLOCK_PIXEL_SIZE_IMG))


def _draw(env: Any, state: object, params: object) -> np.ndarray:
    """A few envs plot themselves, and gymnax's visualizer knows others by name."""
    if hasattr(env, "render"):
        return pixels_of(env.render(state, params)[0])
    from gymnax.visualize import Visualizer

    visualizer = Visualizer(env, params, [state])
    try:
        visualizer.init()
    finally:
        frame = pixels_of(visualizer.fig)
    if not hasattr(visualizer, "im"):
        raise no_renderer(env)
    return frame


def _concrete(params: Any, fallback: object) -> Any:
    """`params`, with the values of `fallback` in place of its traced fields."""
    if not trees.is_traced(params):
        return params
    names = [field.name for field in dataclasses.fields(params)]
    traced = [name for name in names if trees.is_traced(getattr(params, name))]
    return params.replace(**{name: getattr(fallback, name) for name in traced})


def _to_gymnasium(space: Any) -> spaces.Space[Any]:
    """By attributes, since Craftax has its own copies of gymnax's classes."""
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        return box(space.low, space.high, space.shape, np.dtype(space.dtype))
    if not hasattr(space, "spaces"):
        raise UsageError(f"The space {space!r} is not a Box, Discrete, Dict or Tuple.")
    if isinstance(space.spaces, Mapping):
        return spaces.Dict([(key, _to_gymnasium(part)) for key, part in space.spaces.items()])
    return spaces.Tuple(map(_to_gymnasium, space.spaces))
