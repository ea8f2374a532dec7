"""The running episodes of host envs, as arrays that a snapshot or a checkpoint can hold.

An emulator trusts what it is given. So each row has a checksum, which compiled code tests before
the row can reach the host.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import Seeded

from .packing import Packing
from .protocol import HostEnvs

_SHOWN = ("obs", "obs_mask", "reset_info")  # The results that go with a running episode.


class SavedEnvs(struct.PyTreeNode, Seeded):
    """A snapshot's `env`, for host envs."""

    data: jax.Array  # The bytes of what `HostEnvs.snapshot` gave, so that 64 bits stay 64 bits.
    checksum: jax.Array
    key: jax.Array | None  # That entry is apart, since `rekey` may change it.
    obs_mask: PyTree

    def reseeded(self, draw_like: Callable[[jax.Array], jax.Array]) -> Self:
        return self.replace(key=jax.tree.map(draw_like, self.key))


def can_save(envs: HostEnvs) -> bool:
    """Whether they define the two methods."""
    kind = type(envs)
    can_snapshot = kind.snapshot is not HostEnvs.snapshot
    if can_snapshot != (kind.restore is not HostEnvs.restore):
        raise UsageError(f"{kind.__name__} must define both snapshot and restore, or neither.")
    return can_snapshot


class EpisodeFormat:
    """Turns what `HostEnvs.snapshot` gives into what `Snapshots.snapshot` gives, and back."""

    def __init__(self, envs: HostEnvs) -> None:
        example = _checked_example(envs)
        key = example.pop("key", None)
        entries = [(name, x.dtype, x.shape[1:]) for name, x in sorted(example.items())]
        spare = 4 - np.dtype(entries).itemsize % 4  # The checksum reads whole words.
        self._record = np.dtype([*entries, (" spare", np.uint8, (spare,))])
        self._names = list(example)
        self._salt = zlib.crc32(f"{envs._snapshot_format()} {self._record.descr}".encode())
        self._row = {name: envs.results._row.get(name) for name in _SHOWN} | {
            "data": jax.ShapeDtypeStruct((self._record.itemsize,), np.uint8),
            "key": None if key is None else jax.ShapeDtypeStruct(key.shape[1:], key.dtype),
        }

    def packing(self, num_envs: int) -> Packing:
        """How this many episodes cross between XLA and the host."""
        return Packing(trees.with_axes(self._row, num_envs))

    def save(self, packing: Packing, envs: HostEnvs, blocks: Sequence[np.ndarray]) -> None:
        """On the host: save every env in these blocks."""
        out, saved = packing.tree_in(blocks), envs.snapshot()
        for name in _SHOWN:
            jax.tree.map(np.copyto, out[name], envs.results._columns.get(name))
        records = out["data"].view(self._record)[:, 0]
        records[" spare"] = 0
        for name in self._names:
            np.copyto(records[name], saved[name], "no")
        if out["key"] is not None:
            np.copyto(out["key"], saved["key"], "no")

    def load(
        self,
        packing: Packing,
        with_seed: bool,
        envs: HostEnvs,
        blocks: Sequence[np.ndarray],
        mask: np.ndarray,
    ) -> None:
        """On the host: restore the envs in `mask` from these blocks."""
        if not mask.any():
            return
        given = packing.tree_in(blocks)

        def put_back(column: np.ndarray, rows: np.ndarray) -> None:
            column[mask] = rows[mask]

        for name in _SHOWN:
            jax.tree.map(put_back, envs.results._columns.get(name), given[name])
        records = given["data"].view(self._record)[:, 0]
        saved = {name: records[name] for name in self._names if with_seed or name != "seed"}
        envs.restore(saved if given["key"] is None else saved | {"key": given["key"]}, mask)

    def to_snapshot(self, rows: dict[str, PyTree]) -> dict[str, PyTree]:
        """Traced: from the tree of a `packing`."""
        env = SavedEnvs(rows["data"], self._checksum(rows["data"]), rows["key"], rows["obs_mask"])
        return {"env": env, "fields": {}, "obs": rows["obs"], "reset_info": rows["reset_info"]}

    def from_snapshot(self, saved: dict[str, PyTree]) -> dict[str, PyTree]:
        """Traced: undo `to_snapshot`."""
        own = {name: getattr(saved["env"], name) for name in ("data", "key", "obs_mask")}
        return own | {"obs": saved["obs"], "reset_info": saved["reset_info"]}

    def is_damaged(self, env: SavedEnvs) -> jax.Array:
        """Traced: the rows that have changed, or are in another format."""
        return self._checksum(env.data) != env.checksum

    def _checksum(self, data: jax.Array) -> jax.Array:
        count = data.shape[1] // 4
        words = jax.lax.bitcast_convert_type(data.reshape(len(data), count, 4), np.uint32)
        # Both steps can be undone, so a change to any one word changes the sum.
        weights = (2 * jnp.arange(count, dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
        mixed = (words ^ (words >> 15)) * weights[None]
        return mixed.sum(1, dtype=np.uint32) + np.uint32(self._salt)


def _checked_example(envs: HostEnvs) -> dict[str, np.ndarray]:
    example, method = envs._example_snapshot(), f"{type(envs).__name__}.snapshot"
    if not isinstance(example, dict):
        raise UsageError(f"{method} must give a dict of arrays, not a {type(example).__name__}.")
    for name, array in example.items():
        is_rows = isinstance(array, np.ndarray) and array.shape[:1] == envs.rows.shape
        if not is_rows or array.dtype.hasobject or (name == "key" and array.dtype != np.uint32):
            raise UsageError(
                f"{method} gave {trees.describe(array)} for {name!r}. Give a NumPy array of "
                f"{'uint32' if name == 'key' else 'numbers'}, with a row for each env."
            )
    return dict(example)
