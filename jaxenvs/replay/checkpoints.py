"""A buffer's checkpoint. It holds the filled slots alone, and loads into a ring of any size.

An array with a slot axis is saved as its `shape`, and its `rows` but for the zeros at the end. With
`filled`, each env has that many, and they lie end to end. Release 0.2 saved whole arrays.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxenvs.core import memory, state_dicts, trees
from jaxenvs.core.compiles import jit_for
from jaxenvs.core.errors import UsageError
from jaxenvs.core.state_dicts import Settings, StateDict
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.numerics import placement
from jaxenvs.replay import dealing, devices
from jaxenvs.replay.ring import BufferState, Ring
from jaxenvs.vector import checkpoints
from jaxenvs.wrappers import agent_axis

_KIND = "replay buffer"
_BLOCK_BYTES = 2**24
_REMEDY = "Make the buffer with the batch and the settings that it was saved with."


def save(ring: Ring, stored: BufferState) -> StateDict:
    """See `View.state_dict`."""
    state_dicts.check_concrete(stored, "state_dict")
    runs = stored.episodes.bounds.ndim - 2 if isinstance(stored, BufferState) else 0
    ring.check(trees.without_axes(stored, runs) if runs else stored)
    used = np.asarray(placement.gather(ring.used(stored), ring.mesh)).astype(int)

    def trim(leaf: jax.Array) -> Any:
        if leaf.ndim == used.ndim:
            return placement.gather(leaf, ring.mesh)
        # Every such axis fills in step with the ring. The table of episodes is ahead by two.
        slots, ahead = leaf.shape[used.ndim], 2 if leaf.ndim == used.ndim + 1 else 1
        return _trimmed(leaf, np.minimum(used * slots // ring.slots + ahead, slots), ring.mesh)

    settings = _batch_settings(ring, checkpoints.settings_of) | ring.settings()
    return state_dicts.write(_KIND, settings, {"stored": jax.tree.map(trim, stored)})


def _trimmed(leaf: jax.Array, filled: np.ndarray, mesh: Mesh | None) -> dict[str, np.ndarray]:
    slots, most = leaf.shape[filled.ndim], filled.max()
    if filled.mean() >= 0.9 * slots:  # Pickle writes a contiguous array with no copy.
        most = slots
    is_mostly_full = filled.mean() >= max(slots / 2, 0.9 * most)
    if is_mostly_full and isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
        # On a CPU that is a view. While it lives, JAX copies the array rather than write to it.
        rows = np.asarray(leaf)[*[np.s_[:]] * filled.ndim, :most]
        return {"shape": np.array(leaf.shape), "rows": rows}
    at, leaf = np.nonzero(np.arange(most) < filled[..., None]), jnp.asarray(leaf)
    rows = np.empty((filled.sum(), *leaf.shape[filled.ndim + 1 :]), leaf.dtype)
    size = min(max(_BLOCK_BYTES // rows[0].nbytes, 1), 1 << len(rows).bit_length())
    for start in range(0, len(rows), size):
        block = [np.resize(axis[start : start + size], size) for axis in at]
        rows[start : start + size] = np.asarray(_pick(leaf, block, mesh))[: len(rows) - start]
    return {"shape": np.array(leaf.shape), "rows": rows, "filled": filled}


@functools.partial(jax.jit, static_argnums=2)
def _pick(leaf: jax.Array, at: list[jax.Array], mesh: Mesh | None) -> jax.Array:
    def pick(leaf: jax.Array, at: list[jax.Array]) -> jax.Array:
        *runs, env, slot = at
        count = leaf.shape[len(runs)]
        env = env.astype(np.uint32) - devices.first_env(mesh, count)
        rows = leaf.at[*runs, env.astype(slot.dtype), slot].get(mode="clip")
        return devices.pool(mesh, env < count, rows)

    return placement.on_each_device(mesh, pick, (len(at) - 2, None), None)(leaf, at)


def _untrimmed(saved: Any) -> Any:
    if not isinstance(saved, Mapping):
        return saved
    if "shape" not in saved:
        return {name: _untrimmed(part) for name, part in saved.items()}
    rows, shape = np.asarray(saved["rows"]), tuple(np.asarray(saved["shape"]).tolist())
    if rows.shape == shape:
        return rows
    whole = np.zeros(shape, rows.dtype)  # The system gives it memory only where it is written.
    if "filled" in saved:
        filled = np.asarray(saved["filled"])
        whole[np.arange(shape[filled.ndim]) < filled[..., None]] = rows
    else:
        whole[*map(slice, rows.shape)] = rows
    return whole


def load(ring: Ring, saved: StateDict, strict: bool) -> tuple[Any, int]:
    """See `View.load_state_dict`. Also gives how many rows did not fit."""
    old, new = state_dicts.read_settings(saved, _KIND), ring.settings()
    arrays = _untrimmed(saved.get("stored", {}))
    _check_scaling(ring, old, arrays.pop("is_raw", None) is not None)
    size = [int(old.pop(name)) for name in ("num_envs", "capacity")]
    if size[0] != ring.num_envs:
        old.pop("task_ids", None)
    absent = {name: "absent" for name in old | new if name.startswith("traj")}
    state_dicts.check_settings(absent | old, absent | new, "this buffer", _REMEDY)
    if strict:
        lenient = f"{_REMEDY} If the change is meant, pass strict=False."
        own = _batch_settings(ring, checkpoints.settings_to_load)
        state_dicts.check_settings(old, own, "this buffer's batch", lenient)
    before = ring if size == [ring.num_envs, ring.capacity] else ring.resized(*size)
    like = {"stored": before.layout.replace(is_raw=None)}
    tree, axes = state_dicts.read({"stored": arrays}, like, "this buffer", _REMEDY)
    stored = tree["stored"]
    if ring.layout.is_raw is not None:
        stored = stored.replace(is_raw=np.ones((*axes, before.num_envs), bool))
    if before is ring:
        return ring.copied(stored, len(axes)), 0
    memory.check_fits(
        "Moving the rows", before.nbytes + ring.nbytes, "Load it with the size that it had."
    )
    moved = [_moved(before, trees.rows(stored, run), ring) for run in np.ndindex(axes)]
    states, lost = zip(*moved, strict=True)
    if axes:
        return jax.tree.map(lambda *x: jnp.stack(x).reshape(axes + x[0].shape), *states), sum(lost)
    return moved[0]


def _moved(before: Ring, old: Any, ring: Ring) -> tuple[Any, int]:
    """The rows of a ring of another size, added again. They are numbered env by env."""
    cursor, live, entries = old.episodes.cursor, before.live(old), before.slots + 1
    latest_first = (cursor.episode[:, None].astype(int) - np.arange(entries)) % entries
    since: np.ndarray = cursor.clock[:, None] - np.take_along_axis(
        old.episodes.bounds, latest_first, 1
    )
    # The entries past the oldest episode's are stale.
    since = np.minimum(np.maximum.accumulate(since, 1), live[:, None]).astype(int)
    lengths = np.diff(since, prepend=0)
    envs, at = np.nonzero(lengths)
    ages = (since - lengths)[envs, at]
    spans = dealing.Spans((envs + 1) * before.slots - ages, lengths[envs, at], ages)
    stored = ring.init()
    if before.num_envs == ring.num_envs:  # Each env goes on with its own episode.
        table = dealing.queue(envs, spans.younger_than(ring.slots), cursor.is_over)
    else:
        table = dealing.queue(*dealing.deal(ring, stored, spans), np.ones(ring.num_envs, bool))
    old = jax.device_put(old)

    def append(stored: BufferState, numbers: np.ndarray) -> BufferState:
        rows, masses = jax.device_get(jit_for(before, _read)(old, numbers))
        return jit_for(ring, _append, donated="stored")(stored=stored, rows=rows, masses=masses)

    stored = dealing.write(ring, stored, table, append, memory.size_of(ring.like))
    return stored, int(live.sum()) - ring.count(stored)


def _read(ring: Ring, stored: BufferState, numbers: jax.Array) -> Any:
    env, place = jnp.divmod(jnp.maximum(numbers, 0).ravel().astype(np.uint32), ring.slots)
    rows, masses = ring.taken_out(stored, env, ring.slots - 1 - place)
    rows, masses = agent_axis.split((rows, masses), numbers.shape[1])
    return dealing.marked(rows, numbers), masses


def _append(ring: Ring, stored: BufferState, rows: Any, masses: Any) -> BufferState:
    return ring.with_masses(ring.append(stored, rows), rows.valid, masses)


def _check_scaling(ring: Ring, old: Settings, was_raw: bool) -> None:
    """Refuse rows that a normaliser has scaled where this buffer's are raw, and the reverse."""
    own = ring.source.all_normalizers
    names = {"NormalizeObservation", "NormalizeReward", *(type(one).__name__ for one in own)}
    theirs = names & set(old.get("the stack of wrappers", "").split(", "))
    theirs -= {name for name in names if was_raw and old.get(f"the learns of {name}") == "1"}
    ours = {type(one).__name__ for one in own if not one._learns}
    if scaled := " and ".join(sorted(theirs - ours)):
        raise UsageError(
            f"The checkpoint's rows were scaled by {scaled}, but this buffer's are not. Load it "
            "into a buffer of the batch with its normalisers frozen, by "
            "stats=jaxenvs.wrappers.statistics(state)."
        )
    if scaled := " and ".join(sorted(ours - theirs)):
        raise UsageError(
            f"This buffer's rows are scaled by a frozen {scaled}, but the checkpoint's are raw. "
            "Load it into a buffer of the batch with a learning normaliser, and pass the frozen "
            "statistics to each draw."
        )


def _batch_settings(ring: Ring, settings_of: Callable[[VecEnv], Settings]) -> Settings:
    """What made the rows: those of another batch would bring other rewards or dynamics."""
    envs = ring.source.given
    if envs is None:
        return {"the stack of wrappers": "none"}
    return settings_of(envs) if checkpoints.can_save(envs) else {}
