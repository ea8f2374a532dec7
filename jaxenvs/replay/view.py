"""`View`: what both buffers do with their ring."""

import warnings
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PRNGKeyArray, PyTree

from jaxenvs.core import trees
from jaxenvs.core.compiles import Compiles, jit_for
from jaxenvs.core.errors import EnvWarning, UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.state_dicts import StateDict
from jaxenvs.core.timestep import Transition
from jaxenvs.replay import checkpoints, offline
from jaxenvs.replay.ring import BufferState, Ring
from jaxenvs.wrappers.recorded import Rewrapping

State = TypeVar("State", bound=BufferState)

_SETTINGS = {"capacity", "n_step", "gamma", "alpha", "info_keys", "aux_example", "stacked_frames"}
_SETTINGS |= {"strategy", "relabel_ratio", "reward_fn", "terminated_fn"}


class View(Compiles, Generic[State]):
    """The base of a buffer, which is compiled with its settings."""

    _ring: Ring

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SETTINGS and "_jit_add" in vars(self):
            raise UsageError(
                f"{self!r} is compiled with its settings, so setting {name} would change nothing. "
                "Make a new buffer. With the same capacity and alpha, it takes the same state."
            )
        super().__setattr__(name, value)

    def init(self) -> State:
        """Allocate an empty buffer, sharded as the batch is.

        Raises:
            UsageError: if the device cannot hold `nbytes`.
        """
        return self._ring.init()

    def size(self, stored: State) -> Int32[Array, ""]:
        """How many transitions there are to sample.

        Args:
            stored: the buffer's latest state.
        """
        self._ring.check(stored)
        return jnp.sum(trees.detached(self._ring.live(stored)), dtype=jnp.int32)

    def _given(self, stored: State, key: PRNGKeyArray, stats: PyTree) -> tuple[Any, ...]:
        """What every draw passes to its compiled part."""
        return trees.detached(stored), as_key(key), self._ring.source.check_stats(stats)

    def extend(
        self, stored: State, data: Transition, *, apply_wrappers: bool = True, donate: bool = False
    ) -> State:
        """Deal the episodes of offline data out to the envs' rings. Not under `jit`.

        An env that gets some has its running episode cut there. If the data does not fit beside
        the stored rows, the oldest are lost, with a warning.

        Args:
            stored: the buffer's latest state.
            data: `[T, M]` transitions of the batch without its wrappers, for any `M`.
            apply_wrappers: with False, the data has been through them already, but for any
                learning normaliser.
            donate: write into `stored`, which is then gone. Otherwise the buffer is copied once.

        Raises:
            UsageError: if the data is not of this batch, or a wrapper cannot be applied to it.
        """
        self._ring.check(stored)
        trees.check_concrete(stored, "extend")
        rows = offline.Data(data, "extend", self._ring.source.stride)
        return self._extended(stored, rows, apply_wrappers, donate)

    def _extended(self, stored: State, data: offline.Data, wraps: bool, donate: bool) -> State:
        rewrapping = self._rewrapping(wraps)
        data.fit(self._ring, rewrapping)
        self._check_data(data.rows)
        jitted = jit_for(self, _add_window, "wraps", donated="stored")

        def add(stored: State, window: Transition, numbers: Any) -> State:
            return jitted(stored=stored, window=window, numbers=numbers, wraps=wraps)

        stored = stored if donate else self._ring.copied(stored)
        history = rewrapping.history if rewrapping else 0
        return self._after_loss(*data.append_to(self._ring, stored, history, add), 4)

    def _rewrapping(self, wraps: bool) -> Rewrapping | None:
        envs = self._ring.source.envs
        return Rewrapping(envs) if wraps and envs is not None else None

    def _check_data(self, data: Transition) -> None:
        """Refuse offline data that this kind of buffer could not use."""

    def _add(self, stored: State, traj: Transition) -> State:
        raise NotImplementedError

    def state_dict(self, stored: State) -> StateDict:
        """A checkpoint of the filled rows, which depends on no device or mesh. Not under `jit`.

        Args:
            stored: the buffer's latest state, or the stacked states of vmapped runs.

        Returns:
            Nested dicts with string keys and NumPy arrays, which never change. On a CPU they may
                share the buffer's memory, so drop them before you go on, or it will be copied.
        """
        return checkpoints.save(self._ring, stored)

    def load_state_dict(self, saved: StateDict, *, strict: bool = True) -> State:
        """The state in a checkpoint, sharded as the batch is. Not under `jit`.

        The capacity and the number of envs may have been others. If the rows do not all fit, the
        newest are kept, with a warning.

        Args:
            saved: what `state_dict` gave. The settings of a draw may have been others.
            strict: with False, only the rows must fit: the batch's wrappers, its envs' fields and
                its other settings may differ.

        Raises:
            UsageError: if its batch, its rows or its `alpha` differ from this buffer's.
        """
        return self._after_loss(*checkpoints.load(self._ring, saved, strict), 3)

    def _after_loss(self, stored: State, lost: int, stacklevel: int) -> State:
        if lost:
            warnings.warn(
                f"{lost:,} transitions do not fit in {self!r}, so the oldest are lost. To keep "
                "them all, raise the capacity.",
                EnvWarning,
                stacklevel=stacklevel,
            )
        return stored


def _add_window(
    view: View[Any], stored: Any, window: Transition, numbers: jax.Array, wraps: bool
) -> Any:
    return view._add(stored, offline.as_added(view._ring, view._rewrapping(wraps), window, numbers))
