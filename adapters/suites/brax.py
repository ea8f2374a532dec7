"""Brax's and MuJoCo Playground's envs as a `jaxenvs.Env`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep
from jaxenvs.core.trees import fresh_containers, where
from jaxenvs.numerics.threefry import is_key

from .drawing import no_renderer
from .keywords import check_keywords, construct, keywords_of
from .support import box, is_instance, layers, limited, relink, unbounded, without_wrappers

_PACKAGES = ("brax", "mujoco_playground")
# What these do, a batch does.
_BYPASSED = (
    "AutoResetWrapper",
    "BraxAutoResetWrapper",
    "EpisodeWrapper",
    "EvalWrapper",
    "VmapWrapper",
)
_RANDOMIZERS = ("DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper")
_MODEL_NAMES = ("sys", "_mjx_model")  # Where each suite's own randomisation puts a model.


def from_brax(env: object) -> Env[Any]:
    """A Brax or MuJoCo Playground env, with no autoreset and with truncation told apart.

    The suite's training wrappers are taken off, and any others kept. The time limit and the
    action repeat are those of the `EpisodeWrapper`, or else of a Playground env's config. The
    physics model becomes the field `params`, and may be traced.
    Actions lie in [-1, 1], as both suites' agents assume.

    Args:
        env: what `brax.envs.create` or `mujoco_playground.registry.load` gave.
    """
    if not (is_instance(env, "brax", "Env") or is_instance(env, "mujoco_playground", "MjxEnv")):
        raise UsageError(
            f"from_brax takes an env, not a {type(env).__name__}. Make one with "
            "brax.envs.create(name) or mujoco_playground.registry.load(name)."
        )
    chain = layers(env, "env")
    bare = chain[-1]
    for layer in chain:
        if _is_one_of(layer, _RANDOMIZERS):
            raise UsageError(
                f"from_brax cannot keep a {type(layer).__name__}. Pass the env inside, and vary "
                "the model with make_vec(..., per_env={'params': models}) or randomize=."
            )
    limit, repeat = _episode_settings(chain)
    model_name = next((name for name in _MODEL_NAMES if name in vars(bare)), None)
    model = None if model_name is None else getattr(bare, model_name)
    if getattr(getattr(model, "impl", None), "value", None) == "warp":
        raise UsageError(
            "MuJoCo Warp keeps all envs' contacts in one buffer, so they cannot be reset or paused "
            "one by one. Load the env with config_overrides={'impl': 'jax'}."
        )
    kept = without_wrappers(chain, _PACKAGES, *_BYPASSED)
    # Brax's `observation_size` runs a reset, and overlooks wrappers.
    obs = jax.eval_shape(lambda: relink(kept, "env").reset(jax.random.key(0)).obs)
    return limited(BraxEnv(model, _Source(kept, model_name, repeat, unbounded(obs))), limit)


def ids() -> list[str]:
    """What may follow "brax/"."""
    from brax import envs

    return list(envs._envs)


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "brax/" id. Keywords go to `brax.envs.create`."""
    from brax import envs

    # Checked first, since some envs swallow what they do not know.
    known = keywords_of(envs._envs[name]) - {"sys"} | {"episode_length", "action_repeat"}
    check_keywords(f"brax/{name}", keywords, known)
    return from_brax(construct(f"brax/{name}", functools.partial(envs.create, name), keywords))


def _episode_settings(chain: list[Any]) -> tuple[int | None, int]:
    """The most actions in an episode, and the suite's steps for each."""
    wrappers = [layer for layer in chain if _is_one_of(layer, ("EpisodeWrapper",))]
    for wrapper in wrappers:
        if wrapper.action_repeat != 1:
            raise UsageError(
                "Brax's action_repeat steps on past the end of an episode. Leave it at 1, "
                f"and use make_vec(..., action_repeat={wrapper.action_repeat})."
            )
    if wrappers:
        return min(wrapper.episode_length for wrapper in wrappers), 1
    # Playground leaves these two to its trainer, which counts the length in the suite's steps.
    config = getattr(chain[-1], "_config", None)
    repeat = whole_number("The config's action_repeat", getattr(config, "action_repeat", 1))
    length = getattr(config, "episode_length", None)
    return None if length is None else -(-length // repeat), repeat


def _is_one_of(layer: object, names: tuple[str, ...]) -> bool:
    return any(is_instance(layer, package, *names) for package in _PACKAGES)


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    chain: list[Any]
    model_name: str | None
    action_repeat: int
    observation_space: spaces.Space[Any]

    def with_model(self, model: object) -> Any:
        """A copy of the env that simulates `model`."""
        if (name := self.model_name) is None:
            return relink(self.chain, "env")
        return relink(self.chain, "env", lambda bare: setattr(bare, name, model))


class BraxEnv(Env[Any]):
    """What `from_brax` gives. Its state is the suite's own `State`."""

    params: Any
    source: _Source = static()

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self.source.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return box(-1, 1, (int(relink(self.source.chain, "env").action_size),), np.float32)

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        state = self.source.with_model(self.params).reset(as_key(key))
        return state, TimeStep(state.obs, info=_info(state))

    def step(self, state: Any, action: Float[Array, " actions"]) -> tuple[Any, TimeStep]:
        env, repeat = self.source.with_model(self.params), self.source.action_repeat

        def step(state: Any) -> Any:
            # These envs write into the dicts of the state that they are given, so give them copies.
            return env.step(fresh_containers(state), action)

        state = step(state) if repeat == 1 else _repeated(step, state, repeat)
        # Not "time_out", which InvertedPendulum sets when it falls, as a hint to Brax's PPO.
        timed_out = jnp.asarray(state.info.get("truncation", False), bool)
        done = jnp.asarray(state.done, bool)
        flags = done & ~timed_out, done & timed_out
        return state, TimeStep(state.obs, state.reward, *flags, _info(state))

    def render(self, state: Any) -> UInt8[np.ndarray, "height width 3"]:
        env = self.source.chain[-1]
        if is_instance(env, "mujoco_playground", "MjxEnv"):
            return env.render(state)
        if not hasattr(env, "render"):
            raise no_renderer(env)
        return env.render([state.pipeline_state])[0]


def _repeated(step: Callable[[Any], Any], state: Any, times: int) -> Any:
    """The state after that many steps, or at an ending before, with the sum of their rewards."""

    def once_more(_: object, state: Any) -> Any:
        after = step(state)
        after = after.replace(reward=state.reward + after.reward)
        return where(state.done != 0, state, after)

    start = state.replace(reward=jnp.zeros_like(state.reward), done=jnp.zeros_like(state.done))
    return jax.lax.fori_loop(0, times, once_more, start)


def _info(state: Any) -> dict[str, Any]:
    return _numbers({**state.info, **state.metrics})


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Less the keys and other structures, which are part of the state."""
    return {
        name: _numbers(value) if isinstance(value, Mapping) else value
        for name, value in values.items()
        if isinstance(value, Mapping | jax.Array | np.ndarray | np.generic | int | float)
        and not is_key(value)
    }
