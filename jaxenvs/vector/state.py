"""A batch's state. Its field names are part of checkpoint format 1, and cannot change."""

import dataclasses
import sys
import traceback
import warnings
from typing import NoReturn

import jax
from flax import serialization, struct
from jaxtyping import PyTree

from jaxenvs.core.backend import Stamped
from jaxenvs.core.errors import EnvWarning, UsageError
from jaxenvs.core.keys import Seeded
from jaxenvs.vector import reset_order
from jaxenvs.vector.episode_stats import EpisodeStats
from jaxenvs.vector.overlap import Queue


@struct.dataclass
class BatchState:
    """A batch's state. Treat it as opaque."""

    backend: PyTree
    ledger: EpisodeStats  # Read it as `stats`.
    queue: Queue | None = None

    @property
    def stats(self) -> EpisodeStats:
        """Each env's totals and flags."""
        return self.ledger

    def advanced(
        self, backend: PyTree, stats: EpisodeStats | None = None, queue: Queue | None = None
    ) -> "BatchState":
        """This state with the parts that a call changed."""
        return type(self)(backend, stats or self.stats, queue or self.queue)


class HostBatchState(BatchState, Seeded):
    """The state of a batch with host envs, which warns when it is saved as a raw tree."""

    def __init__(self, backend: PyTree, ledger: EpisodeStats, queue: Queue | None = None) -> None:
        super().__init__(backend, ledger, queue)
        reset_order.note(backend, getattr(ledger, "first", None))

    def reseeded(self, draw_like: object) -> NoReturn:
        raise UsageError(
            "A host batch's envs keep their own generators, which rekey cannot reach. "
            "Call envs.reset with the new key."
        )


_FIELDS = [field.name for field in dataclasses.fields(BatchState)]


def _stamps_alone(backend: PyTree) -> PyTree:
    """What a raw tree holds of a host backend's state, and has held in every release."""
    if type(backend) is tuple:  # Of a mixed batch's parts.
        return tuple(map(_stamps_alone, backend))
    return backend.stamp if isinstance(backend, Stamped) else backend


def _is_for_orbax() -> bool:
    # Orbax has no hook for a container, and `jit` flattens it too: only the caller tells.
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return "orbax" in sys.modules and any(name.startswith("orbax.") for name in callers)


def _flatten(state: BatchState) -> tuple[tuple[PyTree, ...], None]:
    backend = state.backend
    parts = backend if type(backend) is tuple else (backend,)
    if any(isinstance(part, Stamped) for part in parts) and _is_for_orbax():
        backend = _stamps_alone(backend)
    return (backend, state.ledger, state.queue), None


def _warn() -> None:
    warnings.warn(
        "A host batch's raw state does not hold its envs, so it cannot resume them. Save "
        "envs.state_dict(state, ts), and load it with restart_episodes=True.",
        EnvWarning,
        stacklevel=1,
    )


def _flatten_with_keys(state: BatchState) -> tuple[list[tuple[object, PyTree]], None]:
    if _is_for_orbax():
        _warn()
    return list(zip(map(jax.tree_util.GetAttrKey, _FIELDS), _flatten(state)[0], strict=True)), None


def _raw(state: BatchState) -> BatchState:
    return BatchState(_stamps_alone(state.backend), state.ledger, state.queue)


def _to_flax(state: BatchState) -> dict[str, PyTree]:
    _warn()
    return serialization.to_state_dict(_raw(state))


def _from_flax(state: BatchState, saved: dict[str, PyTree]) -> HostBatchState:
    return HostBatchState(**vars(serialization.from_state_dict(_raw(state), saved)))


jax.tree_util.register_pytree_with_keys(
    HostBatchState, _flatten_with_keys, lambda _, parts: HostBatchState(*parts), _flatten
)
serialization.register_serialization_state(HostBatchState, _to_flax, _from_flax)
