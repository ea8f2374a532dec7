"""Calling NumPy code from compiled code.

Neither kind of callback is ordered by JAX: one exception can poison an ordered callback's token,
and with it every later callback in the thread. Callers order calls by passing one's result to the
next.
"""

import ctypes
import functools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jaxenvs.core.errors import UsageError

from . import pinned
from .interrupts import listener, raise_after_callback

Spans = Sequence[tuple[int, int, int]]  # An output's index, a start and a stop.
# `fn(inputs, outputs)` reads one list of vectors and fills the other. It must not use JAX.
HostFunction = Callable[[list[np.ndarray], list[np.ndarray]], Spans | None]

# Reading an `io_callback` argument of over 100 kB waits for XLA's thread pool, and can deadlock.
_PIECE_BYTES = 2**16
_as_array = operator.methodcaller("__array__")  # `np.asarray` tries three other ways first.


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
        self,
        fn: HostFunction,
        inputs: Sequence[jax.Array],
        like: Sequence[jax.ShapeDtypeStruct],
        rare: Sequence[int] = (),
    ) -> list[jax.Array]:
        """Traced: run `fn` once, even if its results are unused. All arrays are vectors.

        The outputs whose indices are in `rare` hold values only in the spans that `fn` returns.
        """
        run, in_place = functools.partial(_run, fn), _find_buffer_callback()

        def on_cpu(*inputs: jax.Array) -> list[jax.Array]:
            def callback(_: Any, outputs: Any, *inputs: Any) -> None:
                _run(fn, list(map(_as_array, inputs)), list(map(_as_array, outputs)))

            return in_place(callback, list(like), has_side_effect=True)(*inputs)

        def on_gpu(*inputs: jax.Array) -> list[jax.Array]:
            return pinned.call_pinned(in_place, run, inputs, like, rare)

        def portable(*inputs: jax.Array) -> list[jax.Array]:
            return _call_portably(run, inputs, like, rare)

        def call(*inputs: jax.Array) -> list[jax.Array]:
            if self._forced == "portable" or in_place is None:
                return portable(*inputs)
            if jax.default_backend() == "cpu":
                return on_cpu(*inputs)
            if pinned.find_driver() is not None:
                return jax.lax.platform_dependent(
                    *inputs, cpu=on_cpu, cuda=on_gpu, default=portable
                )
            if self._forced == "fast":
                raise UsageError(
                    "JAXENVS_CALLBACK is 'fast', which needs the CPU, or an NVIDIA GPU and "
                    "pip install 'jaxenvs[cuda]'. Install that, or unset the variable."
                )
            return jax.lax.platform_dependent(*inputs, cpu=on_cpu, default=portable)

        listener.renew()
        return _as_primitive(call, *inputs)


def _find_buffer_callback() -> Any:
    try:
        from jax.experimental.buffer_callback import buffer_callback
    except ImportError:  # JAX plans to replace it.
        return None
    return buffer_callback


def _run(fn: HostFunction, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> Spans | None:
    try:
        _keep_thread_state()
        listener.enter_callback()
        return fn(inputs, outputs)
    except (KeyboardInterrupt, SystemExit) as error:  # Perhaps from the user's own signal handler.
        raise_after_callback(error)
        raise


def _call_portably(
    fn: HostFunction, inputs: Sequence[jax.Array], like: Any, rare: Sequence[int]
) -> list[jax.Array]:
    """A callback's results have a fixed size, so the rare ones come by a second, when they must."""
    usual = [index for index in range(len(like)) if index not in rare]
    waiting: list[list[np.ndarray]] = []

    def cut(vector: jax.Array) -> list[jax.Array]:
        size = _PIECE_BYTES // vector.dtype.itemsize
        return [vector[start : start + size] for start in range(0, len(vector), size)]

    def callback(*inputs: list[jax.Array]) -> list[np.ndarray]:
        outputs = [np.empty(one.shape, one.dtype) for one in like]
        spans = fn([np.concatenate(list(map(np.asarray, pieces))) for pieces in inputs], outputs)
        if not rare:
            return outputs
        waiting[:] = [[outputs[index] for index in rare]] if spans else []
        return [*(outputs[index] for index in usual), np.array(bool(spans))]

    if not rare:
        return io_callback(callback, list(like), *map(cut, inputs))
    flag = jax.ShapeDtypeStruct((), bool)
    first, *rest, has_more = io_callback(
        callback, [*(like[index] for index in usual), flag], *map(cut, inputs)
    )
    # The first output passes through, so that the next call, which takes it, waits for this.
    shapes = [like[index] for index in (usual[0], *rare)]
    first, *more = jax.lax.cond(
        has_more,
        lambda: io_callback(lambda first: [first, *waiting.pop()], shapes, first),
        lambda: [first, *(jnp.zeros(one.shape, one.dtype) for one in shapes[1:])],
    )
    by_index = dict(zip((*usual, *rare), (first, *rest, *more), strict=True))
    return [by_index[index] for index in range(len(like))]


_this_thread = threading.local()


def _keep_thread_state() -> None:
    """Speed trick: keep this thread's Python state, a few kilobytes, between callbacks.

    A thread that Python did not start gets a new state, with a freshly mapped stack, whenever it
    takes the GIL, and loses it on letting go. That costs more than the rest of an empty callback.
    """
    if not hasattr(_this_thread, "is_kept"):
        _this_thread.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()  # Never released, so the state's count stays above 0.


_UNDER_VMAP = (
    "A host batch cannot run under an outer jax.vmap: its envs have one live state, which cannot "
    "be copied. Pass runs= to make_vec, with the size of the one vmap, or use a native env."
)
_ON_EACH_DEVICE = (
    "A host batch cannot run under jax.shard_map or jax.pmap: every device would step the same "
    "envs. Step it outside, and shard the time steps, or use a native env."
)
_EXPORTED = (
    "A host batch cannot go through jax.export: its envs are Python objects of this process. "
    "Export the policy alone, or use a native env."
)

_host_call = Primitive("host_call")
_host_call.multiple_results = True


def _as_primitive(fn: Callable[..., list[jax.Array]], *inputs: jax.Array) -> list[jax.Array]:
    """`fn(*inputs)` as one primitive, so that each transformation works on it or says why not.

    `fn` calls back to the host. No gradient flows through it.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if any(mesh.shape[axis] > 1 for axis in mesh.manual_axes):
        raise UsageError(_ON_EACH_DEVICE)
    inputs = jax.lax.stop_gradient(inputs)
    return _host_call.bind(*inputs, call=jax.make_jaxpr(fn)(*inputs))


@_host_call.def_impl
def _run_eagerly(*inputs: jax.Array, call: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(call)(*inputs)


@_host_call.def_effectful_abstract_eval
def _describe(*_: Any, call: ClosedJaxpr) -> tuple[Any, Any]:
    # `checkpoint` and `custom_vjp` refuse a callback's own effect. They accept that of a debug
    # callback, and `checkpoint` then keeps the results rather than step the envs again.
    return call.out_avals, jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _lower(context: mlir.LoweringRuleContext, *inputs: Any, call: ClosedJaxpr) -> Any:
    if context.module_context.lowering_parameters.for_export:
        raise UsageError(_EXPORTED)
    return mlir.lower_fun(jaxpr_as_fun(call))(context, *inputs)


def _refuse_vmap(*_: Any, call: ClosedJaxpr) -> NoReturn:
    raise UsageError(_UNDER_VMAP)


mlir.register_lowering(_host_call, _lower, cacheable=False)  # On a TPU each has its own channel.
batching.primitive_batchers[_host_call] = _refuse_vmap
