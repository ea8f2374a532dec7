"""Speed trick: `fusion.stored` for integers and flags.

On CPU, XLA would otherwise play the whole move again in the kernel of each result.
"""

import jax
import jax.numpy as jnp

from jaxenvs.core.trees import Tree
from jaxenvs.numerics.threads import is_for_threads


def stored(tree: Tree) -> Tree:
    """`tree`, divided by a 1 that LLVM can see and XLA cannot. XLA never repeats a division."""

    def divide_by_one(x: jax.Array) -> jax.Array:
        number = x.astype(jnp.uint32) if x.dtype == bool else x
        return jax.lax.div(number, (number | 1) & 1).astype(x.dtype)

    is_needed = jax.default_backend() == "cpu" and not is_for_threads()
    return jax.tree.map(divide_by_one, tree) if is_needed else tree
