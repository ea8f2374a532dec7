"""Jumanji's envs as a `jaxenvs.Env`, or where they pay each agent a `jaxenvs.MultiAgentEnv`."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt8

from jaxenvs.core.env import Env, MultiAgentEnv, static
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep
from jaxenvs.core.trees import fresh_containers
from jaxenvs.numerics.threefry import is_key

from .drawing import no_renderer, pixels_of
from .keywords import construct, needs_download
from .support import NEVER, box, is_instance, layers, limited, relink, without_wrappers

# What these do, a batch does.
_BYPASSED = ("AutoResetWrapper", "VmapAutoResetWrapper", "VmapWrapper")
# The parts of the observation that have a row for each agent. All agents see the other parts.
# Shapes cannot tell: Connector has 10 agents on a grid of 10 rows.
_OF_EACH_AGENT = {
    "Connector": ("action_mask",),
    "LevelBasedForaging": ("agents_view", "action_mask"),
    "SearchAndRescue": ("searcher_views", "positions"),
}


def from_jumanji(env: Any, *, action_masks: bool = False) -> Env[Any]:
    """A Jumanji env, with no autoreset and with truncation told from termination.

    Its autoreset and vmap wrappers are taken off, and any others kept. Observations become dicts,
    `extras` the info, and `time_limit` a limit that `max_episode_steps` replaces.

    Connector, LevelBasedForaging and SearchAndRescue pay each agent, and become a `MultiAgentEnv`.
    Each agent then sees its own row of the observation's parts that have one, and all of the rest.

    Args:
        env: what `jumanji.make` gave. Unless it is one of those, its reward must be one scalar.
        action_masks: give `obs["action_mask"]`, if there is one, as the time step's mask too.
            Where it allows nothing and the episode goes on, that one allows everything.
    """
    if not is_instance(env, "jumanji", "Environment"):
        raise UsageError(
            f"from_jumanji takes an env, not a {type(env).__name__}. Use jumanji.make(id)."
        )
    chain = without_wrappers(layers(env, "_env"), ["jumanji"], *_BYPASSED)
    env, limit = relink(chain, "_env"), vars(chain[-1]).get("time_limit")
    endless = None
    if limit is not None:
        endless = relink(chain, "_env", lambda bare: setattr(bare, "time_limit", NEVER))
    with jax.ensure_compile_time_eval():
        obs, actions = _space(env.observation_spec), _space(env.action_spec)
    gives_masks = action_masks and isinstance(obs, spaces.Dict) and "action_mask" in obs.spaces
    if gives_masks and isinstance(actions, spaces.Box):  # MultiCVRP's choices of a customer.
        count, options = obs["action_mask"].shape  # type: ignore[index]
        actions = spaces.MultiDiscrete([options] * count, actions.dtype.type)
    source = _Source(env, endless, obs, actions, gives_masks)
    reward = jax.eval_shape(lambda: env.reset(jax.random.key(0))[1].reward)
    if reward.shape == ():
        return limited(JumanjiEnv(source), limit)
    return limited(_for_agents(source, chain[-1], reward.shape), limit)


def ids() -> list[str]:
    """What may follow "jumanji/"."""
    import jumanji

    return sorted(jumanji.registered_environments())


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "jumanji/" id, with masks. Keywords go to `jumanji.make`."""
    import jumanji

    def make_env(**own: Any) -> Any:
        if name.startswith("Sokoban-") and own.get("generator") is None:
            raise needs_download(f"jumanji/{name}", "Pass generator=, to choose its levels.")
        return jumanji.make(name, **own)

    return from_jumanji(construct(f"jumanji/{name}", make_env, keywords), action_masks=True)


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    env: Any
    endless: Any  # The env with no time limit, if it has one.
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    gives_masks: bool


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
        return _with_typed_key(state), self._obs_fields(ts)

    def step(self, state: Any, action: PyTree[Array]) -> tuple[Any, TimeStep]:
        source = self.source
        after, ts = source.env.step(fresh_containers(state), action)
        # Most envs report a timeout as a termination, so ask one that never times out. The limit
        # may shape observations and rewards, so only the ending is read, and XLA drops the rest.
        ending = ts if source.endless is None else source.endless.step(state, action)[1]
        result = self._obs_fields(ts).replace(reward=ts.reward, **self._flags(ending))
        return _with_typed_key(after), result

    def _flags(self, ts: Any) -> dict[str, jax.Array]:
        has_future = jnp.any(ts.discount != 0)
        return {"terminated": ts.last() & ~has_future, "truncated": ts.last() & has_future}

    def _obs_fields(self, ts: Any) -> TimeStep:
        source = self.source
        obs = _to_dicts(ts.observation, source.observation_space)
        mask = _never_empty(obs["action_mask"], source.action_space) if source.gives_masks else None
        return TimeStep(obs, info=ts.extras or {}, action_mask=mask)

    def render(self, state: Any) -> UInt8[np.ndarray, "height width 3"]:
        env = copy.copy(self.source.env.unwrapped)
        for name, viewer in vars(env).items():
            if is_instance(viewer, "jumanji", "MatplotlibViewer"):
                # Whatever its mode, a copy opens no window and hands over its figure.
                viewer, figures = copy.copy(viewer), list[Any]()
                viewer._get_fig_ax = functools.partial(viewer._get_fig_ax, "_array", show=False)
                viewer._display, viewer._clear_display = figures.append, lambda: None
                setattr(env, name, viewer)
                env.render(state)
                return pixels_of(figures[0])
        try:
            frame = env.render(state)
        except NotImplementedError:
            frame = None
        if frame is None:
            raise no_renderer(env)
        return np.asarray(frame)[..., :3]


class JumanjiAgentsEnv(JumanjiEnv, MultiAgentEnv[Any]):
    """What `from_jumanji` gives for an env that pays each agent."""

    count: int = static()
    own_parts: tuple[str, ...] = static()

    turn_based = False

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"agent_{index}" for index in range(self.count))

    @property
    def observation_space(self) -> spaces.Space[Any]:
        parts = self.source.observation_space.spaces.items()  # type: ignore[attr-defined]
        return spaces.Dict([(k, _one_row(v) if k in self.own_parts else v) for k, v in parts])

    @property
    def action_space(self) -> spaces.Space[Any]:
        return _one_row(self.source.action_space)

    def _flags(self, ts: Any) -> dict[str, jax.Array]:
        finished = jnp.broadcast_to(ts.discount == 0, self.count)
        return super()._flags(ts) | {"agent_terminated": finished}

    def _obs_fields(self, ts: Any) -> TimeStep:
        joint = super()._obs_fields(ts)
        to_all = functools.partial(jax.tree.map, lambda x: jax.lax.broadcast(x, [self.count]))
        obs = {k: v if k in self.own_parts else to_all(v) for k, v in joint.obs.items()}
        return joint.replace(obs=obs)


def _for_agents(source: _Source, bare: object, rewards: tuple[int, ...]) -> Env[Any]:
    parts: Any = getattr(source.observation_space, "spaces", {})
    for name, own in _OF_EACH_AGENT.items():
        # A wrapper may have changed the layout.
        if is_instance(bare, "jumanji", name) and parts.keys() >= set(own):
            each: list[Any] = [source.action_space, *map(parts.get, own)]
            if all(space.shape[:1] == rewards for space in each):
                return JumanjiAgentsEnv(source, rewards[0], own)
    raise UsageError(
        f"{type(bare).__name__} pays each agent, with rewards of shape {rewards}, and it is not "
        "known which parts of its observation are whose. Join the rewards first, with "
        "jumanji.wrappers.MultiToSingleWrapper(env), or write a jaxenvs.MultiAgentEnv around it."
    )


def _one_row(space: Any) -> spaces.Space[Any]:
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.Discrete(int(space.nvec[0]))
    return box(space.low.min(0), space.high.max(0), space.shape[1:], space.dtype)


def _never_empty(mask: jax.Array, actions: spaces.Space[Any]) -> jax.Array:
    """A trapped snake must still move, and dies of it. To a batch, an empty mask is a fault."""
    is_table = isinstance(actions, spaces.MultiDiscrete) and mask.shape != tuple(actions.nvec)
    mask = mask.astype(bool)
    return mask | ~mask.any(-1 if is_table else None, keepdims=True)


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
