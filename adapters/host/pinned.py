"""Speed trick: a callback from an NVIDIA GPU, with one copy each way on XLA's own stream.

`io_callback` moves each array by itself, through pageable memory. Here the inputs are joined on the
device, and the outputs on the host, in memory that the GPU reads and writes directly.
"""

import collections
import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenvs.core.errors import Error

_ALIGNMENT = 64

Vectors = Sequence[Any]  # Arrays, or their shapes and dtypes.


@functools.cache
def find_driver() -> Any:
    """CUDA's driver API, if the extra `cuda` is installed and works here. Else None."""
    try:
        from cuda.bindings import driver

        return None if driver.cuInit(0)[0] else driver
    except (ImportError, RuntimeError):  # The second: there is no libcuda.
        return None


def _check(answer: tuple[Any, ...]) -> Any:
    """The result of a CUDA call, which gives its status first."""
    if answer[0]:
        raise Error(
            f"A copy between the GPU and the host envs failed with {answer[0].name}. "
            "JAXENVS_CALLBACK=portable leaves the copies to JAX."
        )
    return answer[-1]


class _Layout:
    """Where some vectors lie in one vector of bytes. The `last` come after the others."""

    def __init__(self, like: Vectors, last: Sequence[int] = ()) -> None:
        self._dtypes = [np.dtype(one.dtype) for one in like]
        self._sizes = [one.size * one.dtype.itemsize for one in like]
        order = sorted(range(len(like)), key=last.__contains__)
        padded = (-(-self._sizes[index] // _ALIGNMENT) * _ALIGNMENT for index in order)
        starts = list(itertools.accumulate(padded, initial=0))
        self.starts = [starts[order.index(index)] for index in range(len(like))]
        self.nbytes, self.front = starts[-1], starts[len(like) - len(last)]

    def _parts(self) -> list[tuple[int, int, np.dtype[Any]]]:
        return list(zip(self.starts, self._sizes, self._dtypes, strict=True))

    def views(self, memory: np.ndarray) -> list[np.ndarray]:
        return [memory[start : start + size].view(dtype) for start, size, dtype in self._parts()]

    def join(self, vectors: Vectors) -> jax.Array:
        parts = (jax.lax.bitcast_convert_type(one, np.uint8).ravel() for one in vectors)
        return jnp.concatenate([jnp.pad(one, (0, -len(one) % _ALIGNMENT)) for one in parts])

    def split(self, joined: jax.Array) -> list[jax.Array]:
        return [joined[start : start + size].view(dtype) for start, size, dtype in self._parts()]


class _Staging:
    """Pinned memory. Its copies are all on one stream, so one wait shows that it is free."""

    def __init__(self, driver: Any, nbytes: int) -> None:
        size = 1 << nbytes.bit_length()
        self.address = int(_check(driver.cuMemHostAlloc(size, 0)))
        self.memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))


# By stream. A callback borrows one, so they are only as many as ever ran at once.
_idle: collections.defaultdict[int, list[_Staging]] = collections.defaultdict(list)


def _borrow(driver: Any, stream: int, nbytes: int) -> _Staging:
    try:
        staging = _idle[stream].pop()
    except IndexError:
        return _Staging(driver, nbytes)
    if len(staging.memory) >= nbytes:
        return staging
    _check(driver.cuStreamSynchronize(stream))
    _check(driver.cuMemFreeHost(staging.address))
    return _Staging(driver, nbytes)


def call_pinned(
    buffer_callback: Any,
    fn: Callable[[list[np.ndarray], list[np.ndarray]], Any],
    inputs: Vectors,
    like: Vectors,
    rare: Sequence[int],
) -> list[jax.Array]:
    """Traced: as `Bridge.call`."""
    driver, given, taken = find_driver(), _Layout(inputs), _Layout(like, rare)
    widths = [one.dtype.itemsize for one in like]

    def exchange(stream: int, staging: _Staging, source: int, target: int) -> None:
        _check(driver.cuMemcpyDtoHAsync(staging.address, source, given.nbytes, stream))
        _check(driver.cuStreamSynchronize(stream))
        spans = fn(given.views(staging.memory), taken.views(staging.memory[given.nbytes :]))
        copies = [(0, taken.front)] + [
            (taken.starts[index] + start * widths[index], (stop - start) * widths[index])
            for index, start, stop in spans or ()
        ]
        results = staging.address + given.nbytes
        for offset, size in copies:  # XLA's next kernel follows them on the stream.
            _check(driver.cuMemcpyHtoDAsync(target + offset, results + offset, size, stream))

    def callback(context: Any, output: Any, joined: Any) -> None:
        stream = context.stream
        source, target = (one.__cuda_array_interface__["data"][0] for one in (joined, output))
        _check(driver.cuCtxPushCurrent(_check(driver.cuStreamGetCtx(stream))))
        try:
            staging = _borrow(driver, stream, given.nbytes + taken.nbytes)
            try:
                exchange(stream, staging, source, target)
            finally:
                _idle[stream].append(staging)
        finally:
            driver.cuCtxPopCurrent()

    shape = jax.ShapeDtypeStruct((taken.nbytes,), np.uint8)
    return taken.split(buffer_callback(callback, shape, has_side_effect=True)(given.join(inputs)))
