"""Calling NumPy code from compiled code.

Neither kind of callback is ordered by JAX: one exception can poison an ordered callback's token,
and with it every later callback in the thread. Callers order calls by passing one's result to the
next.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxenvs.core.errors import UsageError

from .host_call import host_call
from .interrupts import listener, raise_after_callback
from .thread_states import keep_thread_state

# `fn(inputs, outputs)` reads one list of vectors and fills the other. It must not use JAX.
HostFunction = Callable[[list[np.ndarray], list[np.ndarray]], None]

# Reading an `io_callback` argument of over 100 kB waits for XLA's thread pool, and can deadlock.
_PIECE_BYTES = 2**16


class Bridge:
    """Runs host functions by the fastest callback that the arrays' platform allows.

    The variable JAXENVS_CALLBACK, "fast" or "portable", forces one kind. It is read here.
    """

    def __init__(self) -> None:
        self._forced = os.environ.get("JAXENVS_CALLBACK", "")
        if self._forced not in ("", "fast", "portable"):
            raise UsageError(
                f"JAXENVS_CALLBACK is {self._forced!r}. Set it to fast or portable, or unset it."
            )
        if self._forced == "fast" and _find_buffer_callback() is None:
            raise UsageError(
                "JAXENVS_CALLBACK is 'fast', but this JAX has no buffer_callback. Unset it."
            )

    def call(
        self, fn: HostFunction, inputs: Sequence[jax.Array], like: Sequence[jax.ShapeDtypeStruct]
    ) -> list[jax.Array]:
        """Traced: run `fn` once, even if its results are unused. All arrays are vectors."""

        def fast(*inputs: jax.Array) -> list[jax.Array]:
            return _call_in_place(fn, inputs, like)

        def portable(*inputs: jax.Array) -> list[jax.Array]:
            return _call_portably(fn, inputs, like)

        def call(*inputs: jax.Array) -> list[jax.Array]:
            if self._forced == "portable" or _find_buffer_callback() is None:
                return portable(*inputs)
            if jax.default_backend() == "cpu":
                return fast(*inputs)
            if self._forced == "fast":
                raise UsageError("JAXENVS_CALLBACK is 'fast', which needs the CPU. Unset it.")
            return jax.lax.platform_dependent(*inputs, cpu=fast, default=portable)

        listener.renew()
        return host_call(call, *inputs)


def _find_buffer_callback() -> Any:
    try:
        from jax.experimental.buffer_callback import buffer_callback
    except ImportError:  # JAX plans to replace it.
        return None
    return buffer_callback


def _run(fn: HostFunction, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    try:
        keep_thread_state()
        listener.enter_callback()
        fn(inputs, outputs)
    except (KeyboardInterrupt, SystemExit) as error:  # Perhaps from the user's own signal handler.
        raise_after_callback(error)
        raise


def _call_in_place(fn: HostFunction, inputs: Sequence[jax.Array], like: Any) -> list[jax.Array]:
    def callback(_: Any, outputs: Any, *inputs: Any) -> None:
        _run(fn, list(map(np.asarray, inputs)), list(map(np.asarray, outputs)))

    return _find_buffer_callback()(callback, list(like), has_side_effect=True)(*inputs)


def _call_portably(fn: HostFunction, inputs: Sequence[jax.Array], like: Any) -> list[jax.Array]:
    def cut(vector: jax.Array) -> list[jax.Array]:
        size = _PIECE_BYTES // vector.dtype.itemsize
        return [vector[start : start + size] for start in range(0, len(vector), size)]

    def callback(*inputs: list[jax.Array]) -> list[np.ndarray]:
        outputs = [np.empty(one.shape, one.dtype) for one in like]
        _run(fn, [np.concatenate(list(map(np.asarray, pieces))) for pieces in inputs], outputs)
        return outputs

    return io_callback(callback, list(like), *map(cut, inputs))
