"""`MultiAgentEnv`: what an author writes for several agents."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gymnasium import Space
from jaxtyping import Array, PyTree

from jaxenvs.core.agents import Agents
from jaxenvs.core.env import Env, State
from jaxenvs.core.errors import EnvError
from jaxenvs.core.timestep import TimeStep


class MultiAgentEnv(Env[State]):
    """An `Env` whose observations, actions and rewards have a first axis over its `agents`.

    Its spaces describe one agent. In its `TimeStep`, `terminated` and `truncated` are the env's,
    and `acting` says whose action counts next: one agent in a turn-based game, and by default all
    that have not finished. The episode also terminates when every agent has finished.

    Attributes:
        agents: their names, as a class attribute or a property.
        turn_based: whether one agent acts at a time. With None, the default, `reset` shows it.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxenvs
        >>> from gymnasium.spaces import Discrete
        >>> class Pennies(MultiAgentEnv):
        ...     agents = ("same", "other")
        ...     observation_space = property(lambda self: Discrete(1))
        ...     action_space = property(lambda self: Discrete(2))
        ...
        ...     def reset(self, key):
        ...         return (), jaxenvs.TimeStep(obs=jnp.zeros(2, int))
        ...
        ...     def step(self, state, actions):
        ...         reward = jnp.where(actions[0] == actions[1], 1, -1) * jnp.array([1, -1])
        ...         return state, jaxenvs.TimeStep(jnp.zeros(2, int), reward, terminated=True)
        >>> envs = jaxenvs.make_vec(Pennies(), 1)
        >>> state, ts = envs.reset(jax.random.key(0))
        >>> envs.step(state, [[0, 1]])[1].reward.tolist()
        [[-1.0, 1.0]]
    """

    if TYPE_CHECKING:  # At run time an annotation would make a field.

        @property
        def agents(self) -> Sequence[str]: ...

        @property
        def turn_based(self) -> bool | None: ...

    else:
        turn_based = None

    @property
    def observation_spaces(self) -> Mapping[str, Space[Any]]:
        """Each agent's, by name. Define this in place of `observation_space` if they differ.

        The batch pads them with zeros. `obs` may then be a dict of each agent's own, by name.
        """
        return dict.fromkeys(self.agents, self._shared("observation_space"))

    @property
    def action_spaces(self) -> Mapping[str, Space[Any]]:
        """Likewise. `step` gets padded actions, and a `Discrete` one is always the agent's own."""
        return dict.fromkeys(self.agents, self._shared("action_space"))

    @property
    def observation_space(self) -> Space[Any]:
        """One agent's, padded."""
        return agents_of(self).observation_space

    @property
    def action_space(self) -> Space[Any]:
        """One agent's, padded."""
        return agents_of(self).action_space

    def step(self, state: State, actions: PyTree[Array]) -> tuple[State, TimeStep]:
        """Apply the agents' actions, and give the next state and time step.

        Args:
            state: what `reset` or `step` gave. Keep its structure, shapes and dtypes.
            actions: a value of `action_space` for each agent, along the first axis. Use only
                those of the agents that the last time step called `acting`.
        """
        return super().step(state, actions)

    def _shared(self, name: str) -> Space[Any]:
        if getattr(type(self), name) is getattr(MultiAgentEnv, name):
            raise EnvError(
                f"{type(self).__name__} defines neither {name} nor {name}s. Add one as a property."
            )
        return getattr(self, name)


def agents_of(env: MultiAgentEnv[Any]) -> Agents:
    """The env's agents and their spaces, checked."""
    owner, names = type(env).__name__, getattr(env, "agents", None)
    is_list = isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)
    if not names or not is_list or len(set(names)) < len(names):
        raise EnvError(
            f"{owner}.agents is {names!r}. Give distinct names, as in agents = ('left', 'right')."
        )
    each = []
    for attribute in ("observation_spaces", "action_spaces"):
        by_name = getattr(env, attribute)
        if not isinstance(by_name, Mapping) or by_name.keys() != set(names):
            raise EnvError(f"{owner}.{attribute} must be a dict with the keys {list(names)}.")
        each.append(tuple(by_name[name] for name in names))
    return Agents(tuple(names), *each)
