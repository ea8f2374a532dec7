"""The wrapper protocol: three pure functions over a batch's rows, with explicit state.

Every wrapper is a `Transformation`. `hooks` makes one from functions of one env, and `runner`
applies it, keeping the rules that hold for all wrappers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from jaxenvs.core.timestep import VecTimeStep


class Memory(NamedTuple):
    """A transformation's state.

    Attributes:
        per_env: arrays with a row for each env. A row changes only when its env moves.
        shared: arrays with no such axis. Over a mesh, update them with `placement.total`.
        shown: to read only: the `obs` and `obs_mask` that it last gave, if those are kept.
        finished: to read only: with several agents, those whose part was over before this call.
    """

    per_env: PyTree = None
    shared: PyTree = None
    shown: tuple[PyTree, PyTree] | None = None
    finished: jax.Array | None = None


# From a key for each env, and the wrapped batch's first time step.
Init = Callable[[jax.Array, VecTimeStep], Memory]
# Given valid actions, and for `send` the env of each row.
OnActions = Callable[[Memory, PyTree, jax.Array | None], tuple[Memory, PyTree]]
# Given the wrapped batch's time step, and the rows that stepped or were reset in this call.
OnTimeSteps = Callable[[Memory, VecTimeStep, jax.Array], tuple[Memory, VecTimeStep]]


class Transformation(NamedTuple):
    """What a wrapper does. A function that is None is left out, and costs nothing.

    Attributes:
        init: gives the first memory.
        on_actions: runs before each step.
        on_timesteps: runs after each step and each reset.
        key_stream: if `init` uses its keys, a label that parts them from all others.
        keeps_shown: whether to store the observations that it gives, for paused envs. By default
            they are stored if there is a memory for each env, which they could depend on.
        stays_finite: finite values cannot come out non-finite, so the check is skipped.
    """

    init: Init | None = None
    on_actions: OnActions | None = None
    on_timesteps: OnTimeSteps | None = None
    key_stream: str | None = None
    keeps_shown: bool = False
    stays_finite: bool = False

    @property
    def is_identity(self) -> bool:
        """Whether it does nothing, and so needs no state."""
        return not (self.init or self.on_actions or self.on_timesteps)
