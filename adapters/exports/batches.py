"""What the exports need to know of the `Batch` inside any wrappers."""

import dataclasses

import numpy as np
from jaxtyping import Bool, PyTree

from jaxenvs.core.vec_env import VecEnv, layers
from jaxenvs.vector.batch import Batch

from ..suites.support import NEVER


def inside(envs: VecEnv) -> Batch | None:
    """The batch that `make_vec` made, if its envs are the rows."""
    batch = layers(envs)[-1]
    return batch if isinstance(batch, Batch) and batch.num_envs == envs.num_envs else None


def rows_on(envs: VecEnv, backend: str) -> Bool[np.ndarray, " envs"]:
    """The envs that run on this backend."""
    batch = inside(envs)
    if batch is None:
        return np.zeros(envs.num_envs, bool)
    return (np.array(batch.spec.backends) == backend)[batch.task_ids]


def seed_ids(envs: VecEnv) -> np.ndarray:
    """The index from which each env's seed derives: after `take`, its first one."""
    batch = inside(envs)
    ids = None if batch is None else batch._options.seed_ids
    return np.arange(envs.num_envs) if ids is None else ids


def limit_of(batch: Batch, row: int) -> int | None:
    """One env's time limit, in inner steps."""
    limit = int(np.broadcast_to(batch._limits, batch.num_envs)[row])
    return limit if limit < NEVER else None


def without_autoreset(envs: VecEnv) -> VecEnv:
    """A batch of the same Gymnasium envs that leaves an ended one alone; failing that, `envs`.

    Until the caller resets it, the env can then be rendered, read and changed, as a plain one can.
    Wrappers are compiled round their own batch, and only an autoreset goes on from a lost life.
    """
    if type(envs) is not Batch or not envs.autoreset or envs.has_lives:
        return envs
    if not rows_on(envs, "gymnasium").any():
        return envs
    return Batch(envs._backend, envs.spec, dataclasses.replace(envs._options, autoreset=False))


def with_autoreset(state: PyTree) -> PyTree:
    """A state of what `without_autoreset` made, in the form that the original batch takes."""
    return state and state.replace(stats=state.stats.replace(stopped=None))
