"""`state_dict` and `load_state_dict`, for a batch under any wrappers.

A wrapper's state depends on no device or reset strategy, so it is saved as it is. Only the
`BatchState` inside is converted, by the batch that made it.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from gymnasium import Space
from jaxtyping import PyTree

from jaxenvs.core import old_formats, spaces, state_dicts, trees
from jaxenvs.core.compiles import jit_for
from jaxenvs.core.errors import EnvWarning, UsageError, explaining
from jaxenvs.core.state_dicts import Settings, StateDict
from jaxenvs.core.timestep import VecTimeStep, raw_fields_in
from jaxenvs.core.vec_env import VecEnv, layers
from jaxenvs.numerics import placement
from jaxenvs.vector import guards
from jaxenvs.vector.state import BatchState, shapes_of_reset

_KIND = "batch"
_ANY_KEY = np.zeros(2, np.uint32)
_RESTART = "Pass restart_episodes=True to start new ones, on new seeds, and keep the statistics."
_REMEDY = "Make the batch, and its wrappers, as they were when it was saved."


@functools.wraps(VecEnv.state_dict, assigned=["__doc__"], updated=[])
def state_dict(envs: VecEnv, state: PyTree, ts: VecTimeStep) -> StateDict:
    state_dicts.check_concrete((state, ts), "state_dict")
    settings = settings_of(envs)
    axes = ts.first.shape[:-1] if isinstance(ts, VecTimeStep) else ()
    like = trees.with_axes(_shapes_of_reset(envs), *axes)
    is_on_host, is_exact = envs.capabilities.is_on_host, envs.capabilities.can_snapshot
    keeps_ts = is_exact
    if is_on_host and isinstance(ts, VecTimeStep):
        is_exact = is_exact and trees.same_shapes(state, like[0]) and _is_at_rest(envs, state)
        keeps_ts = is_exact and _has_each_envs_row(_batch_state_in(state), ts)
        ts = ts if keeps_ts else like[1]  # It is not saved, so the part that `recv` gives will do.
    if isinstance(ts, VecTimeStep):
        like = like[0], like[1]._with_only(raw_fields_in(ts))
    if not trees.same_shapes((state, ts), like):
        raise UsageError(
            f"state_dict takes a state of {envs!r} and the whole time step that came with it: "
            "envs.state_dict(state, ts), as the outermost wrapper's reset or step returned them."
        )
    state, ts = placement.gather((state, ts), envs.mesh)
    tree = {"state": jit_for(envs, _save, "runs")(state, runs=len(axes))}
    if keeps_ts:
        tree["time_step"] = ts
    if is_exact and is_on_host:
        tree["running"] = jit_for(envs, _save_running, "runs")(state, runs=len(axes))
    return state_dicts.write(_KIND, settings, tree)


def _has_each_envs_row(state: BatchState, ts: VecTimeStep) -> bool:
    """Whether `ts` shows where each env stands. That of a `recv` or of an earlier call may not."""
    stats, is_shuffled = state.stats, state.queue and state.queue.is_shuffled
    if is_shuffled or ts.episode_length.shape != stats.episode_length.shape:
        return False
    return bool((stats.first | (ts.episode_length == stats.episode_length)).all())


def _is_at_rest(envs: VecEnv, state: PyTree) -> bool:
    """Whether the host envs stand where `state` says. If not, it warns."""
    inner = _batch_state_in(state)
    if inner.queue and inner.queue.in_flight.any():
        cause = "some steps are in flight. Save after the last recv"
    elif not all(part.is_live(own) for part, own in _host_parts(envs, inner.backend)):
        cause = "the state is stale, or the batch is closed. Save before evaluate, reset and close"
    else:
        return True
    warnings.warn(
        f"This checkpoint of {envs!r} will load only with restart_episodes=True, since {cause}.",
        EnvWarning,
        stacklevel=3,
    )
    return False


@functools.wraps(VecEnv.load_state_dict, assigned=["__doc__"], updated=[])
def load_state_dict(
    envs: VecEnv, saved: StateDict, *, restart_episodes: bool = False, strict: bool = True
) -> tuple[PyTree, VecTimeStep]:
    settings = state_dicts.read_settings(saved, _KIND)
    state, ts = _shapes_of_reset(envs)  # First, since a wrapper may set an attribute in its reset.
    own = settings_to_load(envs)
    if strict:
        remedy = f"{_REMEDY} If the change is meant, pass strict=False."
        state_dicts.check_settings(settings, own, repr(envs), remedy)
    resumes_host = envs.capabilities.is_on_host and not restart_episodes
    if resumes_host and not (envs.capabilities.can_snapshot and "running" in saved):
        raise UsageError(
            f"The running episodes of {envs!r} live on the host, and are not in the checkpoint. "
            + _RESTART
        )
    like = {"state": jax.eval_shape(lambda state: _save(envs, state, 0), state)}
    has_ts = "time_step" in saved if resumes_host else not restart_episodes
    like |= {"time_step": ts._with_only(saved.get("time_step", ()))} if has_ts else {}
    if resumes_host:
        like["running"] = jax.eval_shape(lambda state: _save_running(envs, state, 0), state)
    if state_dicts.version_of(saved) == 2:
        saved = _from_format_2(saved, state)
    remedy = f"{_REMEDY} If the emulator has changed: {_RESTART}" if resumes_host else _REMEDY
    tree, axes = state_dicts.read(saved, like, repr(envs), remedy)
    tree = trees.detached(tree)
    if resumes_host and jit_for(envs, _is_damaged, "runs")(tree["running"], runs=len(axes)).any():
        raise UsageError(
            f"The checkpoint's running episodes of {envs!r} are damaged, or are of another game, "
            f"mode or version of the emulator. {_RESTART}"
        )
    load: Callable[..., Any] = functools.partial(jit_for(envs, _load, "runs"), runs=len(axes))
    if envs.mesh is not None:
        fresh = placement.vmap_over(envs.reset, len(axes))(np.broadcast_to(_ANY_KEY, (*axes, 2)))
        kept = fresh[0], fresh[1]._with_only(saved["time_step"]) if has_ts else None
        load = jax.jit(load, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, kept))
    state, loaded = load(tree["state"], tree.get("running"), tree.get("time_step"))
    if trees.same_structure(loaded, ts):
        return state, loaded
    mask = np.full(envs.num_envs, bool(restart_episodes))  # To reset none still shows them all.
    state, ts = placement.vmap_over(lambda state: envs.reset_where(state, mask), len(axes))(state)
    raw = {name: getattr(ts, name) for name in raw_fields_in(ts)}  # Earlier releases saved none.
    return state, loaded.replace(**raw) if has_ts else ts


def _from_format_2(saved: StateDict, state: PyTree) -> StateDict:
    """The same checkpoint in format 3.

    Its parts are found by where `state` has them, since a user's memory may have the same keys.
    """
    arrays = {path: np.asarray(leaf) for path, leaf in traverse_util.flatten_dict(saved).items()}

    def update(at: tuple[str, ...], convert: old_formats.Conversion, like: object) -> None:
        old = {path[-1]: leaf for path, leaf in arrays.items() if path[:-1] == at}
        with contextlib.suppress(KeyError):  # It is of another batch, which `read` reports.
            new = convert(old, like)
            for name in old:
                del arrays[*at, name]
            arrays.update({(*at, name): leaf for name, leaf in new.items() if leaf is not None})

    changed = tuple(old_formats.CONVERSIONS)
    for path, node in jax.tree.leaves_with_path(state, lambda node: isinstance(node, changed)):
        at = ("state", *state_dicts.names_of(path))
        if isinstance(node, BatchState):
            update((*at, "episodes"), old_formats.episode_stats, node.stats)
            parts = jax.tree.leaves_with_path(node.backend, lambda part: type(part) is not tuple)
            for within, part in parts:
                update((*at, "envs", *state_dicts.names_of(within)), old_formats.saved_envs, part)
        elif isinstance(node, changed):
            update(at, old_formats.CONVERSIONS[type(node)], node)
    return traverse_util.unflatten_dict(arrays)


def _shapes_of_reset(envs: VecEnv) -> tuple[PyTree, VecTimeStep]:
    with explaining(f"A checkpoint traces reset, and that of {envs!r}", UsageError):
        return shapes_of_reset(envs)


def can_save(envs: VecEnv) -> bool:
    """Whether the batch under the wrappers is one of `make_vec`'s."""
    return hasattr(layers(envs)[-1], "_save")


def _batch_of(envs: VecEnv) -> Any:
    batch = layers(envs)[-1]
    if not can_save(envs):
        raise UsageError(f"{batch!r} was not made by make_vec, so {envs!r} cannot be saved.")
    return batch


def _save(envs: VecEnv, state: PyTree, runs: int) -> PyTree:
    save = _batch_of(envs)._save
    return placement.vmap_over(lambda state: _map_batch_states(save, state, state), runs)(state)


def _load(
    envs: VecEnv, saved: PyTree, running: PyTree, ts: PyTree, runs: int
) -> tuple[PyTree, PyTree]:
    like, batch = _shapes_of_reset(envs)[0], _batch_of(envs)

    def load(saved: PyTree, running: PyTree) -> PyTree:
        fn = batch._load if running is None else functools.partial(_resume, batch, running)
        return _map_batch_states(fn, like, saved)

    return placement.vmap_over(load, runs)(saved, running), ts


def _save_running(envs: VecEnv, state: PyTree, runs: int) -> list[PyTree]:
    """The running episodes of each task that is on the host."""

    def save(inner: PyTree) -> list[PyTree]:
        return [part.snapshot(own) for part, own in _host_parts(envs, inner)]

    return placement.vmap_over(save, runs)(_batch_state_in(state).backend)


def _is_damaged(envs: VecEnv, running: list[PyTree], runs: int) -> jax.Array:
    parts = [part for part in _batch_of(envs)._backend.parts if part.capabilities.is_on_host]
    pairs = zip(parts, running, strict=True)
    return jnp.hstack([placement.vmap_over(part.is_damaged, runs)(own) for part, own in pairs])


def _resume(batch: Any, running: list[PyTree], saved: dict[str, PyTree]) -> BatchState:
    episodes = iter(running)
    states = [
        part.resume(own, next(episodes)) if part.capabilities.is_on_host else part.load(own)
        for part, own in _parts(batch, saved["envs"])
    ]
    return batch._idle_state(tuple(states) if len(states) > 1 else states[0], saved["episodes"])


def _parts(envs: VecEnv, tree: PyTree) -> list[tuple[Any, PyTree]]:
    """Each task's backend, with its part of the whole backend's state, saved or not."""
    parts = _batch_of(envs)._backend.parts
    return list(zip(parts, tree if len(parts) > 1 else [tree], strict=True))


def _host_parts(envs: VecEnv, tree: PyTree) -> list[tuple[Any, PyTree]]:
    return [(part, own) for part, own in _parts(envs, tree) if part.capabilities.is_on_host]


def _batch_state_in(state: PyTree) -> BatchState:
    return next(filter(_is_batch_state, jax.tree.leaves(state, _is_batch_state)))


def _is_batch_state(node: object) -> bool:
    return isinstance(node, BatchState)


def _map_batch_states(fn: Callable[[PyTree], PyTree], like: PyTree, tree: PyTree) -> PyTree:
    """Apply `fn` to the parts of `tree` that stand where `like` has a `BatchState`."""
    return jax.tree.map(
        lambda node, part: fn(part) if _is_batch_state(node) else part,
        like,
        tree,
        is_leaf=_is_batch_state,
    )


def settings_of(envs: VecEnv) -> Settings:
    """All that a checkpoint compares: the wrappers, the options, the envs' fields and spaces."""
    wrappers, batch = layers(envs)[:-1], _batch_of(envs)
    own: Settings = {}
    for layer in reversed(layers(envs)):
        for name, value in layer._settings().items():
            while name in own:  # Two wrappers of one class.
                name += ", further out"
            own[name] = value
    return {
        "the stack of wrappers": ", ".join(type(one).__name__ for one in wrappers) or "none",
        **own,
        "the observation space": _space_in_words(batch.single_observation_space),
        "the action space": _space_in_words(guards.space_of(batch)),
        "the wrapped observation space": _space_in_words(envs.single_observation_space),
        "the wrapped action space": _space_in_words(guards.space_of(envs)),
    }


def settings_to_load(envs: VecEnv) -> Settings:
    """Also those that only release 0.2 stored: an Atari batch's keywords, for its options."""
    return settings_of(envs) | _batch_of(envs)._keywords_in_words({"ale"})


def _space_in_words(space: Space[Any]) -> str:
    """Not its repr, which changes between releases of Gymnasium and NumPy."""

    def in_words(path: str, leaf: Any) -> str:
        low, high = (state_dicts.in_words(bound) for bound in spaces.bounds(leaf))
        return f"{path}{list(leaf.shape)} from ({low}) to ({high})"

    return ", ".join(jax.tree.leaves(spaces.map_space(in_words, space)))
