"""What a backend supplies: a masked reset and a masked step.

Totals, time limits, action repeats and guards are written once, above this, in `vector.batch`.
Every array here has one row for each of the backend's envs.
"""

import abc
import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import struct
from gymnasium import Space

from jaxenvs.core.goal import Goals
from jaxenvs.core.info import Info
from jaxenvs.core.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Task:
    """One kind of env in a batch."""

    name: str
    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None  # The batch enforces it, through `Command.at_limit`.
    ends_by_itself: bool = False  # The env has a time limit of its own, inside.


class Command(struct.PyTreeNode):
    """One step's orders."""

    action: PyTree  # Always valid, in the space's canonical dtypes, for paused envs too.
    active: jax.Array  # Step these envs. Leave the others exactly as they are.
    at_limit: jax.Array  # If the env steps, report it as truncated.
    autoreset: bool = struct.field(pytree_node=False)  # Reset an env in the step that ends it.


class View(struct.PyTreeNode):
    """Where every env now stands, whether or not this call touched it."""

    obs: PyTree
    reset_info: Info  # Of the env's latest reset. It is read only until the env next steps.
    obs_mask: PyTree = None
    restarted: Any = None  # The env failed in this call, and its replacement has just started.


class Outcome(struct.PyTreeNode):
    """One step's results. For a paused env only `view` is read."""

    view: View
    next_obs: PyTree  # Before any reset.
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: Info
    score: Any = None  # The reward before clipping, if the backend clips.
    life_lost: Any = None  # Done, but the game and its totals go on. Needs `Backend.has_lives`.


class SpilledInfo(NamedTuple):
    """An info value that did not fit the batch's columns. `step` is 0 for a reset's."""

    env: int
    episode: int
    step: int
    key: str
    value: Any


class Backend(abc.ABC):
    """Some envs that step together. Methods that take a state are traced, unless they say not."""

    name: str  # "jax", "gymnasium" or "ale".
    tasks: tuple[Task, ...]
    info_template: Info  # The structure of every `info` and `reset_info`; see `info_padding`.
    constants: PyTree = None  # Values for each env that `reset` needs; a mesh shards them.
    has_lives: bool = False
    goals: Goals | None = None  # A goal env's `compute_reward` and `compute_terminated`.

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.task_ids = np.zeros(num_envs, np.int32)
        # Each env's index in the whole batch, for messages. A mixed batch sets its parts' rows.
        self.rows = np.arange(num_envs)

    @property
    def observation_space(self) -> Space[Any]:
        """The space of one row of `obs`."""
        return self.tasks[0].observation_space

    @abc.abstractmethod
    def reset(self, seeds: jax.Array, constants: PyTree) -> tuple[PyTree, View]:
        """Start every env afresh, from uint32 seeds `[N, 2]`."""

    @abc.abstractmethod
    def reset_where(self, state: PyTree, mask: jax.Array) -> tuple[PyTree, View]:
        """Start the next episode of the envs in `mask`."""

    @abc.abstractmethod
    def step(self, state: PyTree, command: Command) -> tuple[PyTree, Outcome]:
        """Step the active envs once."""

    @abc.abstractmethod
    def take(self, state: PyTree, indices: np.ndarray) -> tuple[Self, PyTree]:
        """Not traced: a backend of just these distinct envs (perhaps none), in this order."""

    @abc.abstractmethod
    def render(self, state: PyTree, index: int) -> np.ndarray:
        """Not traced: one env as a uint8 RGB image."""

    def bind(self, state: PyTree) -> PyTree:
        """`state` with this backend's `constants`, since a twin with others may have made it."""
        return state

    def latest_run(self) -> tuple[int, list[SpilledInfo]]:
        """A number that each `reset` changes, and the info values spilled since the last."""
        return 0, []

    def spilled_infos(self) -> list[SpilledInfo]:
        """The info values that did not fit, oldest first, with `env` taken from `rows`."""
        return []

    def close(self) -> None:  # noqa: B027 (most backends hold nothing)
        """Release processes and memory. Calling it again does nothing."""


class HostBackend(Backend):
    """A backend whose envs run outside XLA, and so can work while the caller does.

    `step` equals `send` and then `recv`. `step`, `reset_where` and `take` must refuse while any
    env is sent and not yet received; `reset` discards such steps.
    """

    @abc.abstractmethod
    def send(self, state: PyTree, command: Command) -> PyTree:
        """Start a step of the active envs, none of which is in flight, and return at once."""

    @abc.abstractmethod
    def recv(self, state: PyTree, mask: jax.Array) -> tuple[PyTree, Outcome]:
        """Wait for the steps in flight among `mask`. Only the rows in `mask` are read.

        An env in `mask` with no step in flight is reported as a paused one.
        """

    @abc.abstractmethod
    def refuse(self, state: PyTree, condition: jax.Array, message: str) -> PyTree:
        """Raise a `UsageError` on the host if the scalar `condition` holds, before later calls."""
