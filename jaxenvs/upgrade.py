"""Opening raw states that an earlier release stored with Orbax or pickle.

Nothing else needs this module: state dicts, flax's bytes, specs and datasets open as they are.
"""

import os
import pickle
from typing import IO, Any

import jax
import numpy as np
from flax import serialization
from jaxtyping import PyTree

from jaxenvs.core.backend import Stamped
from jaxenvs.core.errors import UsageError
from jaxenvs.core.records import Record
from jaxenvs.core.snapshot import Snapshot
from jaxenvs.numerics.threefry import is_key
from jaxenvs.vector.episode_stats import EpisodeStats
from jaxenvs.vector.native.state import NativeState, Slot
from jaxenvs.vector.state import BatchState
from jaxenvs.wrappers.runner import Rows

__all__ = ["load_pickle", "restore"]

# For the classes of release 0.1, by their module in `jaxenvs`.
_MOVED = {
    "adapters.from_gymnax": "adapters.suites.gymnax",
    "core.video": "render.video",
    "her.buffer": "replay.ring",
    "her.episodes": "replay.episodes",
    "vector.batch": "vector.state",
    "vector.ledger": "vector.episode_stats",
    "vector.native": "vector.native.state",
    "vector.resets": "vector.native.resets",
    "wrappers.actions": "wrappers.sticky_action",
    "wrappers.passes": "wrappers.runner",
}
_RENAMED = {"Ledger": "EpisodeStats", "Spare": "Prefetched"}


def load_pickle(file: IO[bytes]) -> Any:
    """`pickle.load`, which also finds the classes that have moved since release 0.1.

    Like any unpickling, it can run code from the file, so it is only for files that you trust.

    Args:
        file: as from `open(path, "rb")`.
    """
    return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, inside = module.partition(".")
        if package == "jaxenvs" and inside in _MOVED:
            module, name = f"jaxenvs.{_MOVED[inside]}", _RENAMED.get(name, name)
        return super().find_class(module, name)


def restore(checkpointer: Any, folder: str | os.PathLike[str], like: PyTree) -> PyTree:
    """`checkpointer.restore(folder, like)`, which also opens the raw states of 0.1 and 0.2.

    Args:
        checkpointer: an `orbax.checkpoint.StandardCheckpointer`.
        folder: the absolute path of a checkpoint, of any release. That of a `CheckpointManager`
            is `directory / str(step) / "default"`.
        like: the tree that was saved, with a fresh state wherever it had one: for a saved
            `(state, ts)`, that is `envs.reset(key)`. Its leaves may be `jax.ShapeDtypeStruct`s.

    Raises:
        UsageError: if there is no checkpoint, or it has another tree or other shapes.
    """
    metadata = checkpointer.metadata(folder).item_metadata
    if metadata is None:
        raise UsageError(
            f"Orbax finds no checkpoint in {folder}. Pass the absolute path that save got. For a "
            'CheckpointManager, pass a StandardCheckpointer and directory / str(step) / "default".'
        )
    stored = _by_path(metadata.tree, is_leaf=lambda node: node is None)

    def misfit(cause: str) -> UsageError:
        remedy = (
            f"Pass the whole tree that was saved, whose keys are {sorted({n[0] for n in stored})}, "
            "with a fresh start of a batch that has the same env, options and wrappers."
        )
        if any(name[-1] == "format_version" for name in stored):
            remedy = "It holds a state dict: restore it with no template, and call load_state_dict."
        return UsageError(
            f"The checkpoint in {folder} does not fit the template ({cause}). {remedy}"
        )

    def with_stored_fields(path: Any, node: Any) -> Any:
        if not isinstance(node, Record):
            return node
        at = _names(path)
        return node._with_only({name[len(at)] for name in stored if name[:-1][: len(at)] == at})

    def as_stored(path: Any, node: Any) -> Any:
        if not _is_state(node):
            return node
        at = _names(path)
        own = {name[len(at) :]: leaf for name, leaf in stored.items() if name[: len(at)] == at}
        arrays = {name for name, leaf in own.items() if leaf is not None}
        if isinstance(node, BatchState) and ("ledger", "first") in own:
            node = _old_batch_state(node, has_lives=("ledger", "mid_game") in arrays)
        elif isinstance(node, EpisodeStats) and ("residue",) not in own:  # Those of a `Versus`.
            node = _old_stats(node, has_lives=False)
        elif isinstance(node, Rows) and ("rejected",) not in own:
            node = _fields(node, "memory faults stopped shown", "action_mask acting finished")
        elif isinstance(node, Snapshot) and ("ended",) not in arrays:
            node = node.replace(ended=None)
        # Orbax would silently drop an array where the template has None.
        wanted = _by_path(node)
        if odd := arrays ^ wanted.keys():
            raise misfit(f"only one of them has {'.'.join(at + min(odd))}")
        for name, leaf in wanted.items():  # Orbax would log a traceback for each array.
            shape = tuple(own[name].shape[: -1 if is_key(leaf) else None])
            if shape != leaf.shape:
                raise misfit(f"{'.'.join(at + name)} has the shape {shape}, not {leaf.shape}")
        return node

    def as_new(node: Any, restored: Any) -> Any:
        if not _is_state(node) or (_is_state(restored) and not isinstance(node, Snapshot)):
            return restored
        # flax's loaders know the old fields.
        return serialization.from_state_dict(node, serialization.to_state_dict(restored))

    like = jax.tree.map_with_path(with_stored_fields, like, is_leaf=lambda x: isinstance(x, Record))
    template = jax.tree.map_with_path(as_stored, like, is_leaf=_is_state)
    try:
        restored = checkpointer.restore(folder, template)
    except ValueError as error:
        raise misfit(f"Orbax says: {error}") from error
    return jax.tree.map(as_new, like, restored, is_leaf=_is_state)


def _by_path(tree: PyTree, is_leaf: Any = None) -> dict[tuple[str, ...], Any]:
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def _is_state(node: object) -> bool:
    return isinstance(node, BatchState | EpisodeStats | Rows | Snapshot)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _fields(node: object, always: str, if_used: str) -> dict[str, Any]:
    used = [name for name in if_used.split() if getattr(node, name) is not None]
    return {name: getattr(node, name) for name in always.split() + used}


def _old_batch_state(state: BatchState, has_lives: bool) -> dict[str, Any]:
    stats = _old_stats(state.stats, has_lives)
    return {"backend": _old_backend(state.backend), "ledger": stats, "queue": state.queue}


def _old_stats(stats: EpisodeStats, has_lives: bool) -> dict[str, Any]:
    old = _fields(stats, "episode_return episode_length faults stopped", "extras finished")
    old["first"] = _in_dtype(stats.phase, bool)
    old["mid_game"] = old["first"] if has_lives else None
    if stats.finished is not None:
        old["residues"] = _in_dtype(stats.residue, np.int32)
    return old


def _in_dtype(like: Any, dtype: type) -> Any:
    is_abstract = isinstance(like, jax.ShapeDtypeStruct)
    return like.update(dtype=dtype) if is_abstract else like.astype(dtype)


def _old_backend(state: PyTree) -> PyTree:
    if type(state) is tuple:  # The parts of a mixed batch.
        return tuple(map(_old_backend, state))
    if not isinstance(state, NativeState):
        return state.stamp if isinstance(state, Stamped) else state
    ahead = state.prefetched
    return {
        "origin": {"seed": state.seed, "fields": state.restored_fields},
        "slots": _old_slot(state.slots),
        "next_episode": state.next_episode,
        "spare": ahead and {"slots": _old_slot(ahead.slots), "episode": ahead.episode},
    }


def _old_slot(slot: Slot) -> dict[str, Any]:
    return _fields(slot, "state obs reset_info fields", "extras")
