"""Keeping a paused env out of gradients.

Its step is computed and thrown away. Past an ending that step may divide by zero, and a NaN in a
discarded branch still reaches the gradient, unless it is stopped on the way in.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxenvs.core.trees import is_traced

_LARGEST_FIELD = 16  # Gating copies a shared field for each env, if XLA does not see through it.


def gate(active: jax.Array, tree: PyTree) -> PyTree:
    """One env's `tree`, with the same values, but with no gradient unless it is active."""

    def gate_leaf(leaf: Any) -> Any:
        if not is_traced(leaf) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return jnp.where(active, leaf, jax.lax.stop_gradient(leaf))

    return jax.tree.map(gate_leaf, tree)


def gate_small(active: jax.Array, env: PyTree) -> PyTree:
    """`gate`, for the small ones among the fields that all envs share."""
    return jax.tree.map(
        lambda x: gate(active, x) if is_traced(x) and x.size <= _LARGEST_FIELD else x, env
    )
