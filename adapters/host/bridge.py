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
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback

from jaxenvs.core.errors import UsageError

from .thread_states import keep_thread_state

# `fn(inputs, outputs)` reads one list of vectors and fills the other. It must not use JAX.
HostFunction = Callable[[list[np.ndarray], list[np.ndarray]], None]

# Reading an `io_callback` argument of over 100 kB waits for XLA's thread pool, and can deadlock.
_PIECE_BYTES = 2**16
_UNDER_VMAP = (
    "A host batch cannot run under an outer jax.vmap: its envs have one live state, which cannot "
    "be copied. Make one batch with more envs, or a batch for each run, or use a native env."
)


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

        @custom_vmap
        def call(*inputs: jax.Array) -> list[jax.Array]:
            if self._forced == "portable" or _find_buffer_callback() is None:
                return portable(*inputs)
            if jax.default_backend() == "cpu":
                return fast(*inputs)
            if self._forced == "fast":
                raise UsageError("JAXENVS_CALLBACK is 'fast', which needs the CPU. Unset it.")
            return jax.lax.platform_dependent(*inputs, cpu=fast, default=portable)

        @call.def_vmap
        def refuse(*_: Any) -> Any:
            raise UsageError(_UNDER_VMAP)

        return call(*map(jax.lax.stop_gradient, inputs))


def _find_buffer_callback() -> Any:
    try:
        from jax.experimental.buffer_callback import buffer_callback
    except ImportError:  # JAX plans to replace it.
        return None
    return buffer_callback


def _call_in_place(fn: HostFunction, inputs: Sequence[jax.Array], like: Any) -> list[jax.Array]:
    def callback(_: Any, outputs: Any, *inputs: Any) -> None:
        keep_thread_state()
        fn(list(map(np.asarray, inputs)), list(map(np.asarray, outputs)))

    return _find_buffer_callback()(callback, list(like), has_side_effect=True)(*inputs)


def _call_portably(fn: HostFunction, inputs: Sequence[jax.Array], like: Any) -> list[jax.Array]:
    def cut(vector: jax.Array) -> list[jax.Array]:
        size = _PIECE_BYTES // vector.dtype.itemsize
        return [vector[start : start + size] for start in range(0, len(vector), size)]

    def callback(*inputs: list[jax.Array]) -> list[np.ndarray]:
        keep_thread_state()
        outputs = [np.empty(one.shape, one.dtype) for one in like]
        fn([np.concatenate([np.asarray(piece) for piece in pieces]) for pieces in inputs], outputs)
        return outputs

    return io_callback(callback, list(like), *map(cut, inputs))
