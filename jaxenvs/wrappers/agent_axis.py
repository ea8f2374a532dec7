"""Between an axis over agents, and a row for each agent."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.wrappers.changes import MASKS
from jaxenvs.wrappers.hooks import Memory, Transformation

# The fields of a single-agent time step that have an axis over agents where there are several.
BY_AGENT = ("obs", "next_obs", "obs_mask", "reward", "episode_return", *MASKS)
_ONLY_WITH_AGENTS = ("acting", "next_acting", "agent_terminated", "global_obs", "next_global_obs")


def merge(tree: PyTree) -> PyTree:
    """From `[envs, agents, ...]` to rows, env by env."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def split(tree: PyTree, agents: int) -> PyTree:
    """Undo `merge`."""
    return jax.tree.map(lambda x: x.reshape(len(x) // agents, agents, *x.shape[1:]), tree)


def repeat(tree: PyTree, agents: int) -> PyTree:
    """Each env's value in the rows of all its agents."""

    def spread(leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(leaf[:, None], (len(leaf), agents, *leaf.shape[1:]))

    return merge(jax.tree.map(spread, tree))


def reshaped(ts: VecTimeStep, by_agent: Any, by_env: Any) -> VecTimeStep:
    """A single-agent time step, through a function for the fields of each kind."""
    names = {field.name for field in dataclasses.fields(ts)} - set(_ONLY_WITH_AGENTS)
    return VecTimeStep(
        **{x: (by_agent if x in BY_AGENT else by_env)(getattr(ts, x)) for x in names}
    )


def as_rows(ts: VecTimeStep) -> VecTimeStep:
    """With a row for each agent, in which the flags are still its env's."""
    return reshaped(ts, merge, lambda tree: repeat(tree, ts.reward.shape[1]))


def for_each_agent(own: Transformation, agents: int, name: str) -> Transformation:
    """A transformation of single-agent rows, for envs with several."""

    def merged(memory: Memory) -> Memory:
        return memory._replace(per_env=merge(memory.per_env), shown=merge(memory.shown))

    def restored(memory: Memory) -> Memory:
        return Memory(split(memory.per_env, agents), memory.shared)

    def init(keys: jax.Array, ts: VecTimeStep) -> Memory:
        assert own.init is not None
        keys = jax.vmap(lambda key: jax.random.split(key, agents))(keys)
        return restored(own.init(merge(keys), as_rows(ts)))

    def on_actions(memory: Memory, actions: PyTree, env_ids: Any) -> tuple[Memory, PyTree]:
        assert own.on_actions is not None
        memory, actions = own.on_actions(merged(memory), merge(actions), repeat(env_ids, agents))
        return restored(memory), split(actions, agents)

    def on_timesteps(memory: Memory, ts: VecTimeStep, updated: Any) -> tuple[Memory, VecTimeStep]:
        assert own.on_timesteps is not None
        old = as_rows(ts)
        old = old.replace(valid=old.valid & ~merge(memory.finished))  # No statistic counts those.
        memory, new = own.on_timesteps(merged(memory), old, repeat(updated, agents))
        changed = {
            x: value for x, value in vars(new).items() if not trees.is_same(value, getattr(old, x))
        }
        if others := sorted(changed.keys() - BY_AGENT):
            raise UsageError(
                f"{name} runs for each agent, but changes {others}, which are the env's. Do that "
                "in a wrapper with per_agent = False."
            )
        return restored(memory), ts.replace(**split(changed, agents))

    return own._replace(
        init=own.init and init,
        on_actions=own.on_actions and on_actions,
        on_timesteps=own.on_timesteps and on_timesteps,
    )
