"""Making a host batch's `reset` wait for the steps that come before it in a traced function.

A reset takes no state, so XLA is free to run it first, which would end the run that those steps
belong to. Every host state that a trace sees is noted here, whether a `step`, a `scan` or an inner
`jit` gave it, and the reset's input is made to depend on them all.
"""

import collections
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.numerics import fusion

_MOST_TRACES = 64  # Nothing tells when one has ended, so the least recently used is dropped.


class _Seen(threading.local):
    def __init__(self) -> None:
        self.traces: collections.deque[tuple[object, dict[int, jax.Array]]]
        self.traces = collections.deque(maxlen=_MOST_TRACES)

    def in_this_trace(self) -> dict[int, jax.Array]:
        now = get_opaque_trace_state()
        at = next((at for at, (trace, _) in enumerate(self.traces) if trace == now), None)
        stamps = {} if at is None else self.traces[at][1]
        if at is not None:
            del self.traces[at]
        self.traces.appendleft((now, stamps))
        return stamps


_seen = _Seen()


def note(backend_state: PyTree, any_row: object) -> None:
    """Note a host state. `any_row` is one of its arrays, which tells quickly if it is concrete."""
    if isinstance(any_row, jax.core.Tracer) or isinstance(backend_state, jax.core.Tracer):
        if not jax.check_tracer_leaks.value:
            stamps = (leaf for leaf in jax.tree.leaves(backend_state) if _may_be_stamp(leaf))
            _seen.in_this_trace().update((id(stamp), stamp) for stamp in stamps)
    elif _seen.traces and isinstance(any_row, jax.Array) and not trees.is_tracing():
        _seen.traces.clear()


def _may_be_stamp(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and leaf.dtype == np.uint32


def after_earlier_steps(key: jax.Array) -> jax.Array:
    """The same typed key, known to XLA only once the states that this trace has seen are."""
    stamps = _seen.in_this_trace() if _seen.traces else {}
    if not stamps:
        return key
    is_done = fusion.true_after(list(stamps.values()))
    stamps.clear()
    data = jnp.where(is_done, jax.random.key_data(key), 0)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
