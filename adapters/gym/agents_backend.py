"""PettingZoo's envs as a backend: the device's side of `pettingzoo_env`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete, Tuple
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.agents import Agents, stack_padded, unpadded
from jaxenvs.core.backend import Command, ObsExtras, Outcome, Task
from jaxenvs.core.info import Info, bundles
from jaxenvs.vector.action_masks import as_flags

from ..host.backend import CallbackBackend
from ..host.protocol import HostEnvs
from .pettingzoo_env import MASK


class AgentsBackend(CallbackBackend):
    """Puts what the pool holds for each agent on one axis.

    Args:
        task: with the spaces of a `PettingZooEnv`.
        envs: the pool.
        names: of the agents.
        turn_based: whether the envs are `AECEnv`s.
        wants_masks: whether to pass on those in the agents' observations or infos.
    """

    def __init__(
        self,
        task: Task,
        envs: HostEnvs,
        names: tuple[str, ...],
        turn_based: bool,
        wants_masks: bool,
    ) -> None:
        packed: Any = task.observation_space
        assert isinstance(task.action_space, Tuple)
        agents = self._agents = Agents(names, packed[0].spaces, task.action_space.spaces)
        super().__init__(task, envs)
        own = {"observation_space": agents.observation_space, "action_space": agents.action_space}
        self.tasks = (dataclasses.replace(task, agents=agents, **own),)  # type: ignore[arg-type]
        self.capabilities = self.capabilities.replace(turn_based=turn_based)
        self._wants_masks = wants_masks and isinstance(agents.action_space, Discrete)
        like = trees.with_axes((spaces.layout(packed), self.info_template), 1)
        self.extras_template = trees.without_axes(jax.eval_shape(self._extras, *like), 1)

    def _encode(self, command: Command) -> list[jax.Array]:
        def own(agent: int, space: Any) -> PyTree:
            action = unpadded(space, command.action, slice(None), agent)
            return jax.tree.map(lambda x, like: x.astype(like.dtype), action, spaces.layout(space))

        each = tuple(own(*pair) for pair in enumerate(self._agents.action_spaces))
        return super()._encode(command.replace(action=each))

    def _decode(self, results: dict[str, Any]) -> Outcome:
        outcome = super()._decode(results)
        observed, (each, rewards, _, finished, *_) = outcome.observed, outcome.next_obs
        return outcome.replace(
            observed=observed.replace(
                obs=stack_padded(observed.obs[0], axis=1),
                obs_mask=self._agents.obs_mask(len(rewards)),
                extras=self._extras(observed.obs, observed.reset_info),
            ),
            next_obs=stack_padded(each, axis=1),
            reward=rewards,
            next_extras=self._extras(outcome.next_obs, outcome.info),
            agent_terminated=finished,
        )

    def _extras(self, packed: PyTree, info: Info) -> ObsExtras:
        each, _, acting, _, *state = packed
        extras = {"acting": acting} | ({"global_obs": state[0]} if state else {})
        info = bundles.as_info(info)
        masks = [_mask(*pair, info) for pair in zip(self._agents.names, each, strict=True)]
        if self._wants_masks and any(mask is not None for mask in masks):
            sizes = [space.n for space in self._agents.action_spaces]  # type: ignore[attr-defined]
            pairs = zip(masks, sizes, strict=True)
            masks = [
                jnp.ones((len(acting), n), bool) if mask is None else mask for mask, n in pairs
            ]
            extras[MASK] = stack_padded(masks, axis=1)
        return extras


def _mask(name: str, obs: PyTree, info: Info) -> jax.Array | None:
    """One agent's. Where its info has none, every action is legal."""
    if isinstance(obs, Mapping) and MASK in obs:
        return as_flags(obs[MASK])
    own = info.get(name)
    if not isinstance(own, Info) or not hasattr(own.get(MASK), "dtype"):
        return None
    return as_flags(own[MASK]) | ~trees.expand_like(own.mask[MASK], own[MASK])
