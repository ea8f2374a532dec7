"""Speed trick: work a value out once.

On CPU, XLA fuses cheap arithmetic into each consumer. A row's random index is then drawn again for
every number in the row, and `optimization_barrier` is removed too early to stop that.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxenvs.core.trees import PyTree


def once(tree: PyTree) -> PyTree:
    """`tree`, written to memory before anything reads it."""
    if jax.default_backend() != "cpu":  # There a branch would wait for the device.
        return lax.optimization_barrier(tree)
    # Nothing fuses across a branch. This one is never batched, so it also survives `vmap`.
    always = lax.optimization_barrier(jnp.asarray(True))
    return lax.cond(always, lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))
