"""NAVIX's envs as a `jaxenvs.Env`."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from jaxenvs.core.env import Env, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep
from jaxenvs.core.trees import fresh_containers

from .keywords import construct
from .support import box, is_instance, limited, owners, package_of, warn_unused


def from_navix(env: Any) -> Env[Any]:
    """A NAVIX env, with no autoreset and with truncation told from termination.

    Its `max_steps` becomes a limit that `max_episode_steps` replaces.

    Args:
        env: what `navix.make` gave.
    """
    if not is_instance(env, "navix", "Environment"):
        raise UsageError(
            f"from_navix takes an env, not a {type(env).__name__}. Use navix.make(id)."
        )
    if package_of(owners(type(env), "step")[0]) != "navix":
        warn_unused(type(env), "step", "Override _step instead.")
    return limited(NavixEnv(_describe(env)), env.max_steps)


def ids() -> list[str]:
    """What may follow "navix/"."""
    import navix

    return list(navix.registry())


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "navix/" id. Keywords go to `navix.make`."""
    import navix

    return from_navix(construct(f"navix/{name}", functools.partial(navix.make, name), keywords))


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    env: Any
    is_symbolic: bool  # Observations are ids of entities, and never read the drawn background.
    observation_space: spaces.Space[Any]


def _describe(env: Any) -> _Source:
    from navix import observations
    from navix.entities import EntityIds

    kinds = "symbolic", "symbolic_first_person", "categorical", "categorical_first_person"
    is_symbolic = env.observation_fn in [getattr(observations, kind) for kind in kinds]
    low, high = np.asarray(env.observation_space.minimum), np.asarray(env.observation_space.maximum)
    if is_symbolic:
        # NAVIX declares 0 to 8, but the player is 10, and in a categorical grid a wall is -1.
        low, high = np.minimum(low, -1), np.maximum(high, np.asarray(EntityIds.PLAYER))
    obs = jax.eval_shape(lambda: env.reset(jax.random.key(0)).observation)
    return _Source(env, is_symbolic, box(low, high, obs.shape, obs.dtype))


class NavixEnv(Env[Any]):
    """What `from_navix` gives. Its state is the suite's `Timestep`, less what no step reads."""

    source: _Source = static()

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self.source.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return spaces.Discrete(len(self.source.env.action_set))

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        ts = self.source.env.reset(as_key(key))
        return self._to_keep(ts), TimeStep(ts.observation, info=dict(ts.info))

    def step(self, state: Any, action: Int[Array, ""]) -> tuple[Any, TimeStep]:
        env = self.source.env
        ts = env._step(fresh_containers(state), action)  # `step` would reset every env as well.
        truncated = ts.is_truncation() & (ts.t < env.max_steps)  # That limit is enforced outside.
        flags = ts.is_termination(), truncated
        return self._to_keep(ts), TimeStep(ts.observation, ts.reward, *flags, dict(ts.info))

    def _to_keep(self, ts: Any) -> Any:
        """The background's pixels are most of NAVIX's state, and of the cost of its reset."""
        world = ts.state.replace(cache=None) if self.source.is_symbolic else ts.state
        return ts.replace(observation=None, state=world)

    def render(self, state: Any) -> UInt8[np.ndarray, "height width 3"]:
        from navix.observations import rgb
        from navix.rendering.cache import RenderingCache

        world = state.state
        return np.asarray(rgb(world.replace(cache=world.cache or RenderingCache.init(world.grid))))
