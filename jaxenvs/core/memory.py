"""Refusing at once what cannot fit in memory. The system would page, hang or kill the process."""

import contextlib
import os
from pathlib import Path

import jax
from jaxtyping import PyTree

from jaxenvs.core.errors import UsageError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_bytes() -> int:
    """This machine's memory, or a container's share of it."""
    limits = [2**63]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No file, or "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def device_bytes(mesh: jax.sharding.Mesh | None = None) -> int:
    """The memory of the default device, or of a mesh's. A process's CPU devices share one."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * (1 if mesh is None else mesh.size)
    return host_bytes() * (1 if mesh is None else jax.process_count())


def size_of(tree: PyTree) -> int:
    """The bytes of a tree of arrays, or of shapes and dtypes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_fits(
    what: str,
    nbytes: int,
    remedy: str,
    *,
    host: bool = False,
    mesh: jax.sharding.Mesh | None = None,
) -> None:
    """Refuse `what` if it needs more than all the memory of the devices, or of the host."""
    there = host_bytes() if host else device_bytes(mesh)
    if nbytes > there:
        raise UsageError(
            f"{what} needs {nbytes / 1e9:,.1f} GB, but there are {there / 1e9:,.1f} GB in all. "
            + remedy
        )
