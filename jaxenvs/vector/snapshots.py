"""`snapshot` and `restore`: what every layer of a batch shares, and the part of the innermost."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from jaxenvs.core import conform, faults, keys, trees
from jaxenvs.core.backend import Snapshots
from jaxenvs.core.compiles import jit_for
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.snapshot import Snapshot, WrapperRows
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.numerics import placement, varying
from jaxenvs.numerics.columns import all_finite
from jaxenvs.numerics.threefry import is_key
from jaxenvs.vector import guards
from jaxenvs.vector.episode_stats import without_step
from jaxenvs.vector.state import BatchState

REMEDY = "Restore it into a batch with the same env, varied fields, masks and wrappers."
FORMAT = "the saved form"  # A host backend's setting that must match, even with `strict=False`.


def check_able(envs: VecEnv) -> None:
    """Refuse a batch whose episodes cannot be copied."""
    if not envs.capabilities.can_snapshot:
        raise UsageError(
            f"The episodes of {envs!r} live on the host, so they cannot be copied into or out of "
            "a snapshot. Use native envs or Atari games, or choose a start with options= or "
            "set_attr. A backend of your own needs HostEnvs.snapshot and restore."
        )


@functools.wraps(VecEnv.restore, assigned=["__doc__"], updated=[])
def restore(
    envs: Any,
    state: PyTree,
    snapshot: Snapshot,
    mask: object = None,
    *,
    key: jax.Array | None = None,
    strict: bool = True,
) -> tuple[PyTree, VecTimeStep]:
    check_able(envs)
    if not isinstance(snapshot, Snapshot):
        raise UsageError(
            f"restore takes what envs.snapshot(state) gave, not a {type(snapshot).__name__}."
        )
    if jnp.shape(snapshot.task) != (envs.num_envs,):
        raise UsageError(
            f"The snapshot has rows of shape {jnp.shape(snapshot.task)}, but {envs!r} needs one "
            f"for each env. Choose them: jaxenvs.take(snapshot, indices), with {envs.num_envs} "
            "indices, which may repeat."
        )
    mask = None if mask is None else guards.as_mask("mask", mask, envs.num_envs)
    snapshot = trees.detached(snapshot)
    snapshot = snapshot if key is None else _with_new_keys(snapshot, keys.as_key(key))
    is_known = not trees.is_traced(snapshot.ended) and placement.is_local(snapshot.ended)
    if not envs.autoreset or (is_known and not np.asarray(snapshot.ended).any()):
        return envs._restore(state, snapshot, mask, strict)
    # Here an env that has ended goes on with a new episode.
    ended = jnp.asarray(snapshot.ended) & (snapshot.task == envs.task_ids)
    chosen = True if mask is None else mask
    state, started = envs.reset_where(state, ended & chosen)
    running = snapshot.replace(ended=np.zeros(envs.num_envs, bool))
    state, ts = envs._restore(state, running, ~ended & chosen, strict)
    return state, ts.replace(fault=ts.fault | started.fault)


def pass_on(envs: VecEnv, state: PyTree, snapshot: Snapshot, mask: Any, strict: bool) -> Any:
    """Restore the batch inside a wrapper. A user's override need not take `strict`."""
    keywords: dict[str, Any] = {} if strict else {"strict": False}
    return envs.restore(state, snapshot, mask, **keywords)


def with_wrapper(snapshot: Snapshot, rows: dict[str, PyTree], owner: str) -> Snapshot:
    """With one more wrapper's memory, if it has any."""
    own = [WrapperRows(rows, owner)] if rows else []
    return snapshot.replace(_wrappers=(*snapshot._wrappers, *own))


def without_wrapper(snapshot: Snapshot, owner: str) -> tuple[Snapshot, dict[str, PyTree]]:
    """Undo `with_wrapper`."""
    owners = [one.owner for one in snapshot._wrappers]
    if owners[-1:] != [owner]:
        found = f"that of a {owners[-1]}" if owners else "none"
        raise UsageError(f"The snapshot needs the memory of a {owner}, but holds {found}. {REMEDY}")
    return snapshot.replace(_wrappers=snapshot._wrappers[:-1]), snapshot._wrappers[-1].rows


@jax.jit
def _with_new_keys(snapshot: Snapshot, key: jax.Array) -> Snapshot:
    for path, leaf in jax.tree.leaves_with_path(snapshot.env):
        if leaf.dtype == np.uint32 and leaf.shape[1:] == (2,) and not keys.has_keys(snapshot.env):
            raise UsageError(
                f"The env's state{jax.tree_util.keystr(path)} looks like a legacy key, which key= "
                "would not replace. Keep a typed key there, or leave key= out."
            )
    chance = snapshot.env, snapshot._wrappers
    env, wrappers = keys.rekey(chance, key) if keys.has_keys(chance) else chance
    return snapshot.replace(env=env, _wrappers=wrappers)


def check_source(
    envs: VecEnv, snapshot: Snapshot, own: tuple[tuple[str, str], ...], mask: Any, strict: bool
) -> None:
    """Refuse, if that can be known now, a snapshot whose episodes would not go on as they were."""
    theirs = dict(snapshot._settings)
    differing = [(name, value) for name, value in own if theirs.get(name, value) != value]
    for name, value in differing:
        if name.startswith(FORMAT):
            raise UsageError(
                f"The snapshot does not fit {envs!r}: it is of {theirs[name]}, and this batch "
                f"takes {value}. Restore it into a batch that is made as its source was."
            )
    for name, value in differing if strict else ():
        raise UsageError(
            f"The snapshot does not match {envs!r}: {name} was {theirs[name]}, and is here "
            f"{value}. {REMEDY} If the difference is meant, pass strict=False."
        )
    if snapshot._wrappers:
        raise UsageError(
            f"The snapshot holds the memory of a {snapshot._wrappers[-1].owner}, which no wrapper "
            f"of this batch keeps. {REMEDY}"
        )
    given = snapshot.task, mask
    if len(envs.task_names) > 1 and not trees.is_traced(given) and placement.is_local(given):
        is_wrong = np.asarray(snapshot.task) != envs.task_ids
        is_wrong &= True if mask is None else np.asarray(mask)
        if is_wrong.any() and not trees.is_tracing():
            wrong = faults.name_envs(np.flatnonzero(is_wrong))
            raise UsageError(
                f"The snapshot has another task's row for {wrong} of {envs!r}. "
                "Match snapshot.task to envs.task_ids, or leave those out of mask."
            )


def refuse_damaged(envs: VecEnv, state: BatchState, snapshot: Snapshot, mask: Any) -> None:
    """Refuse, outside compiled code, the rows that must not reach the host."""
    if trees.is_traced((state, snapshot, mask)):
        return
    is_damaged = jit_for(envs, _is_damaged)(state, snapshot)
    if trees.is_traced(is_damaged):  # The caller's `jit` closed over the arguments.
        return
    if len(rows := np.flatnonzero(np.asarray(is_damaged) & (True if mask is None else mask))):
        raise UsageError(
            f"The snapshot's row for {faults.name_envs(rows)} of {envs!r} is damaged. Host envs "
            "take only rows that envs.snapshot gave, unchanged."
        )


def _is_damaged(batch: Any, state: BatchState, snapshot: Snapshot) -> jax.Array:
    return batch._backend.is_damaged(_saved_in(_fitted_to(batch._backend, state, snapshot)))


def _fitted_to(backend: Snapshots, state: BatchState, snapshot: Snapshot) -> Snapshot:
    like = jax.eval_shape(lambda: of_batch(backend, state))
    return fitted(snapshot.replace(_settings=()), like, "snapshot")


def of_batch(backend: Snapshots, state: BatchState) -> Snapshot:
    """Traced, for one device's envs."""
    saved, stats = backend.snapshot(state.backend), state.stats
    total, residue, length = stats.totals_so_far()
    rest = {
        "reset_info": saved.pop("reset_info"),
        "extras": stats.extras,
        "finished": stats.finished,
        "residue": residue.view(jnp.int32),  # Stored snapshots have it in this dtype.
        **({"totals": stats.infos_so_far()} if stats.totals else {}),
    }
    return Snapshot(
        **saved,
        task=_task_ids(backend, length),
        episode_return=total,
        episode_length=length,
        ended=jnp.zeros_like(stats.first) if stats.stopped is None else stats.stopped,
        _rest=rest,
        _wrappers=(),
        _settings=(),
    )


def into_batch(
    backend: Snapshots, state: BatchState, snapshot: Snapshot, mask: jax.Array | None
) -> tuple[BatchState, VecTimeStep]:
    """Traced, for one device's envs."""
    stats, snapshot = state.stats, _fitted_to(backend, state, snapshot)
    no = jnp.zeros_like(stats.first)
    saved = _saved_in(snapshot)
    chosen = ~no if mask is None else mask
    is_own = snapshot.task == _task_ids(backend, snapshot.task)
    if backend.capabilities.is_on_host:
        is_own &= ~backend.is_damaged(saved)
    mask = chosen & is_own

    inner, observed = backend.restore(state.backend, saved, mask)
    stats = stats.resume(
        mask,
        episode_return=snapshot.episode_return,
        residue=snapshot._rest["residue"].view(jnp.float32),
        episode_length=snapshot.episode_length,
        stopped=None if stats.stopped is None else snapshot.ended,
        extras=snapshot._rest["extras"],
        finished=snapshot._rest["finished"],
        totals=snapshot._rest.get("totals"),
    )
    fault = faults.flag(Fault.BAD_SNAPSHOT, chosen & ~is_own)
    fault |= faults.flag(Fault.NONFINITE_OBS, mask & ~all_finite(observed.obs))
    stats = stats.with_faults(fault)
    state = state.replace(backend=inner, stats=stats)
    return varying.alike((state, without_step(stats, observed, no, fault)))


def _saved_in(snapshot: Snapshot) -> dict[str, PyTree]:
    """What the backend gave."""
    saved = {name: getattr(snapshot, name) for name in ("env", "fields", "obs")}
    return saved | {"reset_info": snapshot._rest["reset_info"]}


def _task_ids(backend: Snapshots, like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like) + (backend.task_ids if len(backend.tasks) > 1 else 0)


def fitted(given: PyTree, like: PyTree, name: str) -> PyTree:
    """Part of a snapshot in the dtypes of the batch's own, since a user may have edited it."""
    if not trees.same_structure(given, like):
        theirs, ours = (
            {name + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)}
            for tree in (given, like)
        )
        found = [f"it has {path}" for path in sorted(theirs - ours)[:2]]
        found += [f"it lacks {path}" for path in sorted(ours - theirs)[:2]]
        detail = "; ".join(found) or "its env's state is of another type"
        raise UsageError(f"The snapshot does not fit this batch: {detail}. {REMEDY}")

    def fit(path: KeyPath, value: Any, wanted: Any) -> Any:
        if is_key(value) and (value.shape, value.dtype) == (wanted.shape, wanted.dtype):
            return value
        wanted = jax.ShapeDtypeStruct(wanted.shape, wanted.dtype)
        where = name + jax.tree_util.keystr(path)
        wording: Any = {"kinds": "k"} if is_key(wanted) else {}
        return conform.to_layout(value, wanted, where, owner="this batch", remedy=REMEDY, **wording)

    return jax.tree.map_with_path(fit, given, like)
