"""What a `MultiAgentEnv` gives, in the form that a batch holds."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict

from jaxenvs.core import conform
from jaxenvs.core.agents import Agents, stack_padded
from jaxenvs.core.env import Env
from jaxenvs.core.errors import EnvError
from jaxenvs.core.multi_agent import MultiAgentEnv, agents_of
from jaxenvs.core.timestep import TimeStep
from jaxenvs.vector.native import signature


def read_agents(env: Env[Any]) -> Agents | None:
    """The env's agents, if it has several."""
    if not isinstance(env, MultiAgentEnv):
        return None
    with jax.ensure_compile_time_eval():
        return agents_of(env)


def stacked(ts: TimeStep, agents: Agents, where: str) -> TimeStep:
    """With any values that were given by name on one axis."""

    def is_by_name(value: object) -> bool:
        return isinstance(value, Mapping) and value.keys() == set(agents.names)

    space = agents.observation_space
    if is_by_name(ts.obs) and not (isinstance(space, Dict) and is_by_name(space.spaces)):
        with signature.blaming(where):
            pairs = zip(agents.names, agents.observation_spaces, strict=True)
            each = [conform.to_space(ts.obs[name], own, f"obs[{name!r}]") for name, own in pairs]
        ts = ts.replace(obs=stack_padded(each))
    for field in ("reward", "terminated", "acting", "agent_terminated"):
        if is_by_name(values := getattr(ts, field)):
            ts = ts.replace(**{field: jnp.array([values[name] for name in agents.names])})
    masks: Any = ts.action_mask
    if is_by_name(masks):
        each = [signature.as_mask(masks[name], where) for name in agents.names]
        ts = ts.replace(action_mask=stack_padded(each))
    return ts


def conform_time_step(ts: TimeStep, agents: Agents, where: str) -> signature.Conformed:
    """As `signature.conform_time_step`."""
    ts, count = stacked(ts, agents, where), len(agents)

    def for_each(name: str, value: object, dtype: Any = bool) -> jax.Array:
        array, like = conform.as_array(value), jax.ShapeDtypeStruct((count,), dtype)
        if name == "reward" and array.shape == () and array.dtype != object:
            array = jnp.broadcast_to(array, count)
        remedy = f"Give one for each of the agents {agents.names}."
        with signature.blaming(where):
            kinds = "biuf" if name == "reward" else "b"
            return conform.to_layout(array, like, name, owner="the env", remedy=remedy, kinds=kinds)

    ended = (
        None if ts.agent_terminated is None else for_each("agent_terminated", ts.agent_terminated)
    )
    if np.shape(ts.terminated) == (count,):  # Each agent's, as other libraries have it.
        own = for_each("terminated", ts.terminated)
        ended, ts = own if ended is None else ended | own, ts.replace(terminated=False)
    if np.shape(ts.truncated) == (count,):
        raise EnvError(f"In {where}, truncated has a flag for each agent. Give one, for the env.")
    extras = {
        "acting": for_each("acting", np.ones(count, bool) if ts.acting is None else ts.acting)
    }
    if ts.action_mask is not None:
        extras["action_mask"] = signature.as_mask(ts.action_mask, where)
    if ts.global_obs is not None:
        extras["global_obs"] = jax.tree.map(lambda x: _as_strong(x, where), ts.global_obs)
    obs, overflowed = signature.conform_obs(ts.obs, agents.observation_space, where, (count,))
    return signature.Conformed(
        obs=obs,
        reward=for_each("reward", ts.reward, np.float32),
        terminated=signature.conform_scalar(ts, "terminated", where),
        truncated=signature.conform_scalar(ts, "truncated", where),
        info=signature.conform_info(ts.info, where),
        overflowed=overflowed,
        extras=extras,
        agent_terminated=ended,
    )


def _as_strong(value: object, where: str) -> jax.Array:
    array = conform.as_array(value)
    if array.dtype.kind in "OUS":
        raise EnvError(f"In {where}, global_obs holds {value!r}. Give arrays of numbers.")
    array = jnp.asarray(array)
    return array.astype(array.dtype)  # The cast drops a weak type.
