"""Jumanji's envs as a `jaxenvs.Env`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxenvs.core.env import Env, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep
from jaxenvs.core.trees import fresh_containers
from jaxenvs.numerics.threefry import is_key

from .support import NEVER, box, is_instance, layers, limited, relink, without_wrappers

# What these do, a batch does.
_BYPASSED = ("AutoResetWrapper", "VmapAutoResetWrapper", "VmapWrapper")


def from_jumanji(env: Any) -> Env[Any]:
    """A Jumanji env, with no autoreset and with truncation told from termination.

    Its autoreset and vmap wrappers are taken off, and any others kept. Observations become dicts,
    `extras` the info, and `time_limit` a limit that `max_episode_steps` replaces.

    Args:
        env: what `jumanji.make` gave. Its reward must be one scalar.
    """
    if not is_instance(env, "jumanji", "Environment"):
        raise UsageError(
            f"from_jumanji takes an env, not a {type(env).__name__}. Use jumanji.make(id)."
        )
    chain = without_wrappers(layers(env, "_env"), ["jumanji"], *_BYPASSED)
    env, limit = relink(chain, "_env"), vars(chain[-1]).get("time_limit")
    reward = jax.eval_shape(lambda: env.reset(jax.random.key(0))[1].reward)
    if reward.shape != ():
        raise UsageError(
            f"{type(chain[-1]).__name__} pays each agent, with rewards of shape {reward.shape}. "
            "Join them first, with jumanji.wrappers.MultiToSingleWrapper(env)."
        )
    endless = None
    if limit is not None:
        endless = relink(chain, "_env", lambda bare: setattr(bare, "time_limit", NEVER))
    with jax.ensure_compile_time_eval():
        source = _Source(env, endless, _space(env.observation_spec), _space(env.action_spec))
    return limited(JumanjiEnv(source), limit)


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    env: Any
    endless: Any  # The env with no time limit, if it has one.
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]


class JumanjiEnv(Env[Any]):
    """What `from_jumanji` gives. Its state is the suite's own, with a typed key."""

    source: _Source = static()

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self.source.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self.source.action_space

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        state, ts = self.source.env.reset(as_key(key))
        obs = _to_dicts(ts.observation, self.observation_space)
        return _with_typed_key(state), TimeStep(obs, info=ts.extras or {})

    def step(self, state: Any, action: PyTree[Array]) -> tuple[Any, TimeStep]:
        source = self.source
        after, ts = source.env.step(fresh_containers(state), action)
        # Most envs report a timeout as a termination, so ask one that never times out. The limit
        # may shape observations and rewards, so only the ending is read, and XLA drops the rest.
        ending = ts if source.endless is None else source.endless.step(state, action)[1]
        has_future = jnp.any(ending.discount != 0)
        flags = ending.last() & ~has_future, ending.last() & has_future
        obs = _to_dicts(ts.observation, self.observation_space)
        return _with_typed_key(after), TimeStep(obs, ts.reward, *flags, ts.extras or {})


def _with_typed_key(state: Any) -> Any:
    """A few generators put a legacy key of their own in the state."""
    if not hasattr(state, "key") or is_key(state.key):
        return state
    return dataclasses.replace(state, key=as_key(state.key))


def _space(spec: Any, name: str = "") -> spaces.Space[Any]:
    if not is_instance(spec, "jumanji", "Array"):
        parts = {k: v for k, v in vars(spec).items() if is_instance(v, "jumanji", "Spec")}
        return spaces.Dict([(key, _space(part, key)) for key, part in parts.items()])
    if name == "step_count":  # Its bound is the time limit, which can be replaced.
        return box(0, np.inf, spec.shape, spec.dtype)
    if is_instance(spec, "jumanji", "DiscreteArray"):
        return spaces.Discrete(int(spec.num_values))
    if is_instance(spec, "jumanji", "MultiDiscreteArray"):
        return spaces.MultiDiscrete(np.asarray(spec.num_values))
    bounds = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return box(*bounds, spec.shape, spec.dtype)


def _to_dicts(obs: object, space: spaces.Space[Any]) -> PyTree[Array]:
    if not isinstance(space, spaces.Dict):
        return obs
    return {
        key: _to_dicts(obs[key] if isinstance(obs, Mapping) else getattr(obs, key), part)
        for key, part in space.spaces.items()
    }
