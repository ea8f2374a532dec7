"""`VecEnv`: the contract of every batch, native, host, mixed or wrapped."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space

from jaxenvs.core.backend import SpilledInfo
from jaxenvs.core.goal import Goals, compute_field
from jaxenvs.core.spec import Spec
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree


class VecEnv(abc.ABC):
    """A batch of envs: a plain object that jitted code closes over. Make one with `make_vec`.

    `reset`, `step` and `reset_where` return the same tree, shapes and dtypes, so any of them can
    start a `scan`. The state is an opaque pytree, and can be donated.

    Attributes:
        num_envs: the number of envs, over all tasks.
        backend: "jax", "gymnasium" or "ale"; for a mix of them, their names joined by "+".
        spec: what `make_vec` needs to build the batch again. It does not include wrappers.
        single_observation_space: one env's observations, padded in a mixed batch.
        single_action_space: one env's actions, or None where tasks differ in them.
        observation_space: the whole batch's observations.
        action_space: the whole batch's actions.
        task_ids: for each env, the position of its entry in the list given to `make_vec`.
        task_names: the name of each entry.
        action_mask: for discrete actions, bools `[N, widest]`: those each env has. Else None.
        autoreset: whether an env that ends starts again in the same step.
        action_repeat: the inner steps in one call of `step`.
        has_time_limit: whether every episode is known to end.
        has_lives: whether a lost life sets `done` while the game goes on, as in `episodic_life`.
        is_learning: whether stepping changes statistics that shape observations or rewards.
        goals: for a goal env, what `compute_reward` and `jaxenvs.her` call. Else None.
        relabel_obstacle: why the env's own goal functions would give this batch wrong rewards
            in hindsight, as a clause such as "it repeats actions"; or None. The clause
            mentions goals if those change too.
        copies_goal: whether a wrapper computes other parts of an observation from the desired
            goal, which hindsight could then not replace.
        mesh: the mesh that the batch is sharded over, or None.
    """

    num_envs: int
    backend: str
    spec: Spec
    single_observation_space: Space[Any]
    single_action_space: Space[Any] | None
    observation_space: Space[Any]
    action_space: Space[Any]
    task_ids: np.ndarray
    task_names: tuple[str, ...]
    action_mask: np.ndarray | None
    autoreset: bool
    action_repeat: int
    has_time_limit: bool
    has_lives: bool
    is_learning: bool
    goals: Goals | None
    relabel_obstacle: str | None
    copies_goal: bool
    mesh: jax.sharding.Mesh | None

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[PyTree, VecTimeStep]:
        """Start every env from one key, typed or legacy."""

    @abc.abstractmethod
    def step(
        self, state: PyTree, actions: PyTree, active: Any = None
    ) -> tuple[PyTree, VecTimeStep]:
        """Step the envs. Those where the bools `active` are false are paused.

        Called directly, it refuses an out-of-range or non-finite action. Under a transformation
        it replaces the action and sets `fault`.
        """

    @abc.abstractmethod
    def reset_where(self, state: PyTree, mask: Any) -> tuple[PyTree, VecTimeStep]:
        """Start a new episode in the envs where the bools `mask` are true, and in no other."""

    @abc.abstractmethod
    def send(self, state: PyTree, actions: PyTree, env_ids: Any) -> PyTree:
        """Host batches: start a step of the envs `env_ids`, one action each, and return at once."""

    @abc.abstractmethod
    def recv(self, state: PyTree, batch_size: int) -> tuple[PyTree, VecTimeStep, jax.Array]:
        """Host batches: the rows and the ids of the `batch_size` envs sent longest ago."""

    @abc.abstractmethod
    def take(self, state: PyTree, indices: Any) -> tuple["VecEnv", PyTree]:
        """Keep these envs and their seeds, in this order, as a smaller batch. Not under `jit`."""

    @abc.abstractmethod
    def render(self, state: PyTree, index: int = 0) -> np.ndarray:
        """One env as a uint8 RGB image. Not under `jit`."""

    @abc.abstractmethod
    def raise_faults(self, state: PyTree, *, ignore: int = 0) -> None:
        """Raise a `FaultError` for all faults since `reset`, but for the flags in `ignore`."""

    @abc.abstractmethod
    def spilled_infos(self) -> list[SpilledInfo]:
        """Host info values that fitted no column, as `(env, episode, step, key, value)`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the batch's processes and memory. Calling it again does nothing."""

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> jax.Array:
        """A goal env's own rewards, before any wrapper, for goals with any leading axes.

        `info` has those axes too: an `Info`, a dict of arrays or a list of dicts. Or it is None.
        """
        return compute_field(self.goals, repr(self), "reward", achieved_goal, desired_goal, info)

    def compute_terminated(
        self, achieved_goal: Any, desired_goal: Any, info: Any = None
    ) -> jax.Array:
        """Whether a goal env terminates at these goals, with the arguments of `compute_reward`."""
        pairs = achieved_goal, desired_goal, info
        return compute_field(self.goals, repr(self), "terminated", *pairs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def jit_for(envs: VecEnv, fn: Callable[..., Any], *static: str) -> Callable[..., Any]:
    """`fn(envs, ...)`, jitted once for this batch.

    The cache lives on the batch. As a static argument of a global `jit`, the batch and its
    workers would be kept alive for good.
    """
    cache = vars(envs).setdefault("_jitted", {})
    if cache.get(fn, (None,))[0] is not envs:  # A shallow copy of a batch shares the dict.
        cache[fn] = envs, jax.jit(functools.partial(fn, envs), static_argnames=static)
    return cache[fn][1]
