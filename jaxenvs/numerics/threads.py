"""Knowing when a step is traced for a fused kernel, in which each env has a thread of its own.

There an env can take a branch alone, and the tricks that steer XLA have no use.
"""

from contextlib import AbstractContextManager

import jax

_FOR_THREADS = jax.make_user_context(False)  # Part of the key of every `jit`'s cache.


def tracing_for_threads() -> AbstractContextManager[object]:
    """A context in which `is_for_threads` is true."""
    return _FOR_THREADS(True)


def is_for_threads() -> bool:
    """Whether what is being traced will go into a fused kernel."""
    return _FOR_THREADS.value
