"""A PettingZoo env as one Gymnasium env, so that the worker pool can step it.

Its action is a tuple of every agent's. Its observation holds all that differs by agent:
`(observations, rewards, acting, finished)`, and then any state. `agents_backend` unpacks that.
"""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ..host.stepper import RefusalError, notify

MASK = "action_mask"
_CHECKS = ("AssertOutOfBoundsWrapper", "OrderEnforcingWrapper", "TerminateIllegalWrapper")


def adapt(env: Any) -> Any:
    """`env` itself, unless it is of either of PettingZoo's kinds."""
    if isinstance(env, type) or not callable(getattr(env, "observation_space", None)):
        return env
    if hasattr(env, "possible_agents"):
        return (TakingTurns if hasattr(type(env), "agent_iter") else AllAtOnce)(env)
    if any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__):
        raise RefusalError(
            f"The factory returned a {type(env).__name__}, which has no possible_agents. A batch "
            "needs a place for each agent that can ever play, so list them there."
        )
    return env


class PettingZooEnv(gymnasium.Env[Any, Any]):
    """What the two kinds share.

    Attributes:
        names: of the agents, as text.
        name: the env's.
        ends_by_itself: it is known to have a limit.
    """

    turn_based: bool

    def __init__(self, game: Any) -> None:
        self._game, core = game, getattr(game, "unwrapped", game)
        self._core, self._places = core, {agent: i for i, agent in enumerate(game.possible_agents)}
        self.names = tuple(map(str, game.possible_agents))
        if not self.names or len(set(self.names)) < len(self.names):
            raise RefusalError(f"possible_agents is {game.possible_agents}. Give distinct names.")
        self.name = getattr(game, "metadata", {}).get("name", type(core).__name__)
        is_board_game = type(core).__module__.startswith("pettingzoo.classic.")
        self.ends_by_itself = is_board_game or bool(getattr(core, "max_cycles", None))

        own = spaces.Tuple(map(game.observation_space, game.possible_agents))
        flags = spaces.Box(0, 1, (len(own),), np.bool_)  # type: ignore[arg-type]
        parts = [own, spaces.Box(-np.inf, np.inf, (len(own),), np.float32), flags, flags]
        # A picture of the whole world would cost far more than the step.
        state: Any = getattr(game, "state_space", None)
        self._has_state = isinstance(state, spaces.Box) and len(state.shape) == 1
        self.observation_space = spaces.Tuple(parts + [state] * self._has_state)
        self.action_space = spaces.Tuple(map(game.action_space, game.possible_agents))
        self._blanks = list(_blank(own))

    @property
    def unwrapped(self) -> Any:
        return self._core

    def _begin(self) -> None:
        self._obs, self._infos = list(self._blanks), dict[Any, Any]()
        self._finished = np.zeros(len(self.names), bool)

    def _place(self, agent: Any) -> int:
        if agent not in self._places:
            raise RefusalError(f"The agent {agent!r} is not among possible_agents. List it there.")
        return self._places[agent]

    def _pack(self, rewards: np.ndarray, actors: list[Any]) -> tuple[Any, dict[str, Any]]:
        acting = np.zeros(len(self.names), bool)
        for place in map(self._place, actors):
            if self._finished[place]:
                raise RefusalError(f"{self.names[place]} came back after it had left. Rename it.")
            acting[place] = True
        state = (self._game.state(),) if self._has_state else ()
        info = {str(key): own for key, own in self._infos.items() if not _is_empty(own)}
        return (tuple(self._obs), rewards, acting, self._finished, *state), info

    def _end(self, ended: Mapping[Any, bool], is_over: bool) -> tuple[bool, bool]:
        """The env's two flags. `ended` says of each agent that has just left if it terminated."""
        for agent, has_terminated in ended.items():
            place = self._place(agent)
            if not is_over:  # It is shown from now on, and the env may write into its own.
                self._obs[place] = copy.deepcopy(self._obs[place])
            self._finished[place] = has_terminated or not is_over
        if not is_over and not all(ended.values()):
            notify(
                "An agent was truncated while others play on. Only an env can be, so that shows as "
                "agent_terminated, and a learner will not bootstrap it. To tell, use its info."
            )
        terminated = is_over and all(ended.values())
        return terminated, is_over and not terminated

    def masks(self) -> tuple[np.ndarray | None, ...]:
        """Each agent's legal actions, as a `Tuple` space samples with them."""
        pairs = zip(self._places, self._obs, self.action_space, strict=True)  # type: ignore[call-overload]
        return tuple(mask_in(obs, self._infos.get(agent), own) for agent, obs, own in pairs)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._game if hasattr(self._game, name) else self._core, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self._core if hasattr(self._core, name) else self._game, name, value)
        return True

    def render(self) -> Any:
        return self._game.render()

    def close(self) -> None:
        getattr(self._game, "close", lambda: None)()


class AllAtOnce(PettingZooEnv):
    """A `ParallelEnv`."""

    turn_based = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._begin()
        obs, self._infos = self._game.reset(seed=seed, options=options)
        self._note(obs)
        return self._pack(np.zeros(len(self.names), np.float32), self._game.agents)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {agent: action[self._places[agent]] for agent in self._game.agents}
        obs, paid, terminations, truncations, self._infos = self._game.step(actions)
        self._note(obs)
        rewards = np.array([paid.get(agent, 0) for agent in self._places], np.float32)
        ended = {
            agent: bool(terminations.get(agent))
            for agent in self._places
            if terminations.get(agent) or truncations.get(agent)
            if not self._finished[self._places[agent]]
        }
        actors = [agent for agent in self._game.agents if agent not in ended]
        flags = self._end(ended, is_over=not actors)
        obs, info = self._pack(rewards, actors)
        return obs, 0.0, *flags, info

    def _note(self, observations: Mapping[Any, Any]) -> None:
        for agent, place in self._places.items():
            self._obs[place] = observations.get(agent, self._obs[place])


class TakingTurns(PettingZooEnv):
    """An `AECEnv`. A step is one agent's move, and the empty ones of any that it finished."""

    turn_based = True

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self._unchecked = _inside_checks(game)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._begin()
        self._game.reset(seed=seed, options=options)
        self._look()
        return self._pack(np.zeros(len(self.names), np.float32), [self._mover])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game, rewards = self._game, [0.0] * len(self.names)
        move, self._infos = action[self._places[self._mover]], {}
        ended: dict[Any, bool] = {}
        while True:
            game.step(move)
            for agent, reward in self._unchecked.rewards.items():
                rewards[self._place(agent)] += reward
            leaving, is_over = self._look()
            ended |= {one: leaving[one] for one in leaving if not self._finished[self._place(one)]}
            if is_over or self._mover not in leaving:
                break
            move = None
        flags = self._end(ended, is_over)
        obs, info = self._pack(np.array(rewards, np.float32), [] if is_over else [self._mover])
        return obs, 0.0, *flags, info

    def _look(self) -> tuple[dict[Any, bool], bool]:
        """Note what each agent sees. Gives if each that must leave terminated, and if all must."""
        game, leaving = self._unchecked, {}
        agents, terminations, truncations = game.agents, game.terminations, game.truncations
        self._mover = game.agent_selection
        self._infos |= game.infos
        for agent in agents:
            # The check of a move uses the mover's observation, and else would ask for it again.
            if (obs := (self._game if agent == self._mover else game).observe(agent)) is not None:
                self._obs[self._place(agent)] = obs
            if terminations[agent] or truncations[agent]:
                leaving[agent] = bool(terminations[agent])
        return leaving, len(leaving) == len(agents)


def _inside_checks(game: Any) -> Any:
    """Speed trick: the env inside those of PettingZoo's wrappers that only check the calls.

    They change nothing that is read, and a read through them is slow.
    """
    while (
        type(game).__module__.startswith("pettingzoo.")  # A user's subclass may do anything.
        and type(game).__name__ in _CHECKS
        and "observe" not in vars(game)
    ):
        game = game.env
    return game


def mask_in(obs: Any, info: Any, space: Any) -> np.ndarray | None:
    """The legal actions of a `Discrete` space, if the env tells, as Gymnasium samples with them."""
    for holder in (info, obs):
        mask = holder.get(MASK) if isinstance(holder, Mapping) else None
        if isinstance(space, spaces.Discrete) and np.shape(mask) == (space.n,):  # type: ignore[arg-type]
            return (np.asarray(mask) > 0).astype(np.int8)
    return None


def _is_empty(info: object) -> bool:
    return isinstance(info, dict) and not info


def _blank(space: Any) -> Any:
    """What an agent shows before it joins."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space.spaces))
    return "" if space.shape is None else np.zeros(space.shape, space.dtype)
