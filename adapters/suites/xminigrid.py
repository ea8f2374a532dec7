"""XLand-MiniGrid's envs as a `jaxenvs.Env`."""

import dataclasses
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep

from .keywords import check_keywords, field_names
from .support import is_instance, layers, limited, relink, unbounded, without_wrappers

_BYPASSED = ("GymAutoResetWrapper", "DmEnvAutoResetWrapper")  # What these do, a batch does.


def from_xminigrid(env: Any, params: Any) -> Env[Any]:
    """An XLand-MiniGrid env, with no autoreset and with truncation told from termination.

    Args:
        env: the first of what `xminigrid.make` gave. Its autoreset wrappers are taken off, and any
            others kept.
        params: the second. They become the field `params`, and their ruleset may be traced. Their
            `max_steps` becomes a limit that `max_episode_steps` replaces.
    """
    is_env = is_instance(env, "xminigrid", "Environment")
    if not is_env or not is_instance(params, "xminigrid", "EnvParams"):
        raise UsageError(
            f"from_xminigrid takes an env and its parameters, not a {type(env).__name__} and a "
            f"{type(params).__name__}. Call from_xminigrid(*xminigrid.make(id))."
        )
    chain = without_wrappers(layers(env, "_env"), ["xminigrid"], *_BYPASSED)
    source = _Source(relink(chain, "_env"), params.max_steps)
    return limited(XMiniGridEnv(params, source), params.max_steps)


def ids() -> list[str]:
    """What may follow "xminigrid/"."""
    import xminigrid

    return list(xminigrid.registered_environments())


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of an "xminigrid/" id. Keywords are `params`, or fields of those."""
    import xminigrid

    env, params = xminigrid.make(name)
    check_keywords(f"xminigrid/{name}", keywords, field_names(params) | {"params"})
    return from_xminigrid(env, keywords.pop("params", params).replace(**keywords))


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    env: Any
    outer_limit: int  # What `params` had when the limit was moved outside.


class XMiniGridEnv(Env[Any]):
    """What `from_xminigrid` gives. Its state is the suite's own `TimeStep`."""

    params: Any
    source: _Source = static()

    @property
    def observation_space(self) -> spaces.Space[Any]:
        # The suite declares shapes alone.
        start = jax.eval_shape(self.source.env.reset, self.params, jax.random.key(0))
        return unbounded(start.observation)

    @property
    def action_space(self) -> spaces.Space[Any]:
        return spaces.Discrete(self.source.env.num_actions(self.params))

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        ts = self.source.env.reset(self.params, as_key(key))
        return ts, TimeStep(ts.observation)

    def step(self, state: Any, action: Int[Array, ""]) -> tuple[Any, TimeStep]:
        ts = self.source.env.step(self.params, state, action)
        terminated = ts.last() & (ts.discount == 0)
        truncated = ts.last() & ~terminated & (ts.state.step_num != self.source.outer_limit)
        return ts, TimeStep(ts.observation, ts.reward, terminated, truncated)

    def render(self, state: Any) -> UInt8[np.ndarray, "height width 3"]:
        params = self.params.replace(render_mode="rgb_array")
        return np.asarray(self.source.env.render(params, state), np.uint8)
