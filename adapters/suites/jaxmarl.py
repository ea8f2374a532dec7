"""JaxMARL's envs as a `jaxenvs.MultiAgentEnv`."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt8

from jaxenvs.core.agents import unpadded
from jaxenvs.core.env import Env, MultiAgentEnv, static
from jaxenvs.core.errors import EnvError, MissingExtraError, UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import TimeStep
from jaxenvs.core.trees import fresh_containers

from .drawing import new_axes, no_renderer, pixels_of
from .keywords import check_keywords, construct, keywords_of
from .support import (
    NEVER,
    KeyedState,
    box,
    is_instance,
    limited,
    owners,
    package_of,
    unbounded,
    warn_unused,
)

# The classes whose `max_steps` can be enforced outside, and the steps that they take beyond it.
_MOVABLE_LIMITS = {
    **dict.fromkeys(("SimpleMPE", "SMAX", "EnemySMAX"), 1),
    **dict.fromkeys(("Overcooked", "OvercookedV2", "SwitchRiddle"), 0),
}
_STORM = ("InTheGrid", "InTheGrid_2p", "InTheMatrix")
_OF_ROUNDS = ("CoinGame", *_STORM)  # They end after a fixed count of rounds, and in no other way.
# MPE reads these from `**kwargs`, and swallows any others.
_MPE_KEYWORDS = {
    *("rad", "moveable", "silent", "collide", "mass", "accel", "max_speed", "u_noise", "c_noise"),
    *("damping", "contact_force", "contact_margin"),
}


def from_jaxmarl(env: Any) -> Env[Any]:
    """A JaxMARL env as a `MultiAgentEnv`, with no autoreset and truncation told from termination.

    Legal actions become masks, and `obs["world_state"]` becomes `global_obs`. Hanabi is turn-based.
    Observation spaces have the shapes that the env gives, where it declares others.

    Args:
        env: what `jaxmarl.make` gave, with no wrappers.
    """
    if not _is(env, "MultiAgentEnv"):
        raise UsageError(
            f"from_jaxmarl takes a bare env, not a {type(env).__name__}. Use jaxmarl.make(id), "
            "and put jaxenvs.wrappers on the batch."
        )
    if package_of(owners(type(env), "step")[0]) != "jaxmarl":
        warn_unused(type(env), "step", "Override step_env instead.")
    source, limit = _without_limit(env)
    return limited(JaxMarlEnv(source), limit)


def ids() -> list[str]:
    """What may follow "jaxmarl/"."""
    import jaxmarl

    return list(jaxmarl.registered_envs)


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "jaxmarl/" id. Keywords go to `jaxmarl.make`."""
    import jaxmarl

    env_id = f"jaxmarl/{name}"
    try:
        env = construct(env_id, functools.partial(jaxmarl.make, name), keywords)
    except ImportError as error:
        raise MissingExtraError(str(error)) from error
    if _is(env, "SimpleMPE"):
        check_keywords(env_id, keywords, keywords_of(type(env)) | _MPE_KEYWORDS)
    return from_jaxmarl(env)


def _is(env: object, *names: str) -> bool:
    return is_instance(env, "jaxmarl", *names)


def _without_limit(env: Any) -> tuple["_Source", int | None]:
    """JaxMARL has one flag for a timeout and an ending. A copy that never times out tells which."""
    if _is(env, "MABraxEnv"):
        if env.action_repeat != 1:
            raise UsageError(
                "Brax's action_repeat steps on past the end of an episode. Leave it at 1, "
                f"and use make_vec(..., action_repeat={env.action_repeat})."
            )
        bare = _with(env, env=env.env.unwrapped)  # Brax's wrappers would reset it.
        return _Source(bare, bare, bare), env.episode_length
    if _is(env, *_OF_ROUNDS):
        return _Source(env, env, None), env.num_inner_steps * env.num_outer_steps
    if not hasattr(env, "max_steps"):
        return _Source(env, env, env), None
    if _is(env, "EnemySMAX"):
        endless = _with(env, _env=_with(env._env, max_steps=NEVER))
    else:
        endless = _with(env, max_steps=NEVER)
    # A user's subclass may read `max_steps` in its rewards, as JaxNav does in its info.
    if package_of(type(env)) == "jaxmarl":
        for name, beyond in _MOVABLE_LIMITS.items():
            if _is(env, name):
                return _Source(env, endless, endless), env.max_steps + beyond
    return _Source(env, env, endless), env.max_steps if _is(env, "JaxNav") else None


def _with(env: Any, /, **attributes: object) -> Any:
    """A shallow copy. `copy.copy` would recurse in a `__getattr__` that asks an inner env."""
    twin = object.__new__(type(env))
    vars(twin).update(vars(env), **attributes)
    return twin


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    env: Any
    stepped: Any  # `endless`, if the time limit has been moved outside.
    endless: Any  # The env with no time limit. None if only time ends it.

    @functools.cached_property
    def names(self) -> dict[str, Any]:
        """Each agent's key in the suite, which in STORM is a number."""
        return {str(agent): agent for agent in self.env.agents}

    def by_name(self, values: Any) -> dict[str, Any]:
        """From a dict by agent, or as in STORM from a tuple or from arrays with a row for each."""
        if isinstance(values, Mapping) and all(agent in values for agent in self.names.values()):
            return {name: values[agent] for name, agent in self.names.items()}
        if isinstance(values, tuple | list):
            return dict(zip(self.names, values, strict=True))
        rows = enumerate(self.names)
        return {name: jax.tree.map(lambda x, row=row: x[row], values) for row, name in rows}

    @functools.cached_property
    def observation_spaces(self) -> dict[str, spaces.Space[Any]]:
        given = jax.eval_shape(lambda key: self.by_name(self.env.reset(key)[0]), jax.random.key(0))
        declared = {name: self.env.observation_space(agent) for name, agent in self.names.items()}
        return {name: _observation_space(declared[name], given[name]) for name in self.names}

    @functools.cached_property
    def action_spaces(self) -> dict[str, spaces.Space[Any]]:
        return {name: _space(self.env.action_space(agent)) for name, agent in self.names.items()}


class JaxMarlEnv(MultiAgentEnv[KeyedState]):
    """What `from_jaxmarl` gives."""

    source: _Source = static()

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(self.source.names)

    @property
    def turn_based(self) -> bool:
        return _is(self.source.env, "HanabiEnv")

    @property
    def observation_spaces(self) -> Mapping[str, spaces.Space[Any]]:
        return self.source.observation_spaces

    @property
    def action_spaces(self) -> Mapping[str, spaces.Space[Any]]:
        return self.source.action_spaces

    def reset(self, key: PRNGKeyArray) -> tuple[KeyedState, TimeStep]:
        key = as_key(key)
        obs, inner = self.source.env.reset(key)
        return KeyedState.start(inner, key), self._obs_fields(obs, inner)

    def step(self, state: KeyedState, actions: PyTree[Array]) -> tuple[KeyedState, TimeStep]:
        source = self.source
        each = {
            agent: unpadded(source.action_spaces[name], actions, row)
            for row, (name, agent) in enumerate(source.names.items())
        }

        def step(env: Any) -> Any:
            return env.step_env(state.step_key, fresh_containers(state.suite), each)

        obs, inner, rewards, dones, info = step(source.stepped)
        if source.stepped is not source.env and _is(source.env, "Overcooked"):
            obs = source.env.get_obs(inner)  # It shows when the time is nearly up.
        is_over = jnp.asarray(dones["__all__"], bool)
        terminated, finished = jnp.asarray(False), None
        if source.endless is not None:
            # Only the flags of a second step are read, so XLA drops the rest of it.
            ending = dones if source.endless is source.stepped else step(source.endless)[3]
            terminated = jnp.asarray(ending["__all__"], bool)
            finished = self._stacked(ending).astype(bool)
        ts = self._obs_fields(obs, inner).replace(
            reward=self._stacked(rewards),
            terminated=terminated,
            truncated=is_over & ~terminated,
            agent_terminated=finished,
            info=info,
        )
        return state.then(inner), ts

    def _stacked(self, values: Any) -> jax.Array:
        return jnp.stack([jnp.reshape(x, ()) for x in self.source.by_name(values).values()])

    def _obs_fields(self, obs: Any, inner: Any) -> TimeStep:
        """What the agents act on."""
        acting = None
        if self.turn_based:
            acting = jnp.arange(len(self.agents)) == inner.seat_order[inner.cur_player_idx.argmax()]
        return TimeStep(
            self.source.by_name(obs),
            acting=acting,
            action_mask=self._masks(inner),
            global_obs=obs.get("world_state") if isinstance(obs, Mapping) else None,
        )

    def _masks(self, inner: Any) -> Any:
        env, each = self.source.env, self.source.action_spaces
        if not all(isinstance(space, spaces.Discrete) for space in each.values()):
            return None
        try:
            masks = env.get_legal_moves(inner) if self.turn_based else env.get_avail_actions(inner)
        except NotImplementedError:
            return None
        if _is(env, "JaxNav"):  # It gives two ones, whatever its actions.
            return None
        return {name: mask.astype(bool) for name, mask in self.source.by_name(masks).items()}

    def render(self, state: KeyedState) -> UInt8[np.ndarray, "height width 3"]:
        with contextlib.redirect_stdout(io.StringIO()):  # MPE's visualizer prints.
            return np.asarray(_draw(self.source.env, state.suite)).astype(np.uint8)


def _space(space: Any) -> spaces.Space[Any]:
    """By attributes, since some envs use gymnax's classes."""
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    if hasattr(space, "low"):
        return box(space.low, space.high, space.shape, space.dtype)
    raise UsageError(f"The action space {space!r} is not a Box, Discrete or MultiDiscrete.")


def _observation_space(declared: Any, given: Any) -> spaces.Space[Any]:
    """The declared bounds count if their shape does. Hanabi declares a Discrete for a vector."""
    if isinstance(given, Mapping):
        parts = getattr(declared, "spaces", declared)
        parts = parts if isinstance(parts, Mapping) else {}
        return spaces.Dict([(k, _observation_space(parts.get(k), v)) for k, v in given.items()])
    if hasattr(declared, "num_categories") and declared.shape == given.shape:
        return _space(declared)
    if hasattr(declared, "low") and tuple(np.ravel(declared.shape)) == given.shape:
        return box(declared.low, declared.high, given.shape, given.dtype)
    return unbounded(given)


def _draw(env: Any, state: Any) -> Any:
    """Each family has a renderer of its own kind. Hanabi's and SwitchRiddle's only print."""
    if _is(env, "SimpleMPE"):
        from jaxmarl.environments.mpe import MPEVisualizer

        return pixels_of(MPEVisualizer(env, [state]).fig)
    if _is(env, "EnemySMAX"):
        return _draw(env._env, state.state)
    if _is(env, "SMAX"):
        figure, axes = new_axes()
        attacks = dict(zip(env.agents, state.prev_attack_actions, strict=True))
        env.init_render(axes, (None, state, attacks), 0, int(state.step))
        return pixels_of(figure)
    if _is(env, "JaxNav"):
        figure, axes = new_axes()
        env.init_render(axes, state, lidar=False)
        return pixels_of(figure)
    if _is(env, "Overcooked"):
        from jaxmarl.viz.overcooked_visualizer import TILE_PIXELS, OvercookedVisualizer

        inside = slice(env.agent_view_size - 2, 2 - env.agent_view_size)
        agents = {"agent_dir_idx": state.agent_dir_idx, "agent_inv": state.agent_inv}
        grid = np.asarray(state.maze_map[inside, inside])
        return OvercookedVisualizer._render_grid(grid, TILE_PIXELS, None, **agents)
    if _is(env, "OvercookedV2"):
        return _overcooked_v2_visualizer()._render_state(state, env.agent_view_size)
    if _is(env, "MABraxEnv"):
        return env.env.render([state.pipeline_state])[0]
    if _is(env, "HanabiEnv", "SwitchRiddle") or not hasattr(env, "render"):
        raise no_renderer(env)
    try:
        return env.render(state)
    except AttributeError as error:
        if error.name != "tostring_rgb":
            raise
        raise EnvError(
            f"JaxMARL draws {type(env).__name__} with a method that Matplotlib has dropped. "
            "To render it, pip install 'matplotlib<3.10'."
        ) from error


@functools.cache
def _overcooked_v2_visualizer() -> Any:
    """Each one compiles anew."""
    from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

    return OvercookedV2Visualizer()
