"""Speed trick: an observation that is only cast from bools or integers needs no check for NaN.

On a grid's planes, that check costs more than the step.
"""

from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jaxtyping import PyTree

# These give only values that they were given.
_MOVES = {"broadcast_in_dim", "concatenate", "reshape", "select_n", "slice", "squeeze", "stack"}
_MOVES |= {"convert_element_type", "stop_gradient", "transpose"}


def is_always_finite(jaxpr: jax.extend.core.Jaxpr, state: PyTree, obs: PyTree) -> bool:
    """The results of `jaxpr` start with the leaves of `state`, and those of `obs` follow."""
    makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
    first = len(jax.tree.leaves(state))
    pending, seen = list(jaxpr.outvars[first : first + len(jax.tree.leaves(obs))]), set()
    while pending:
        var: Any = pending.pop()
        if not jnp.issubdtype(var.aval.dtype, jnp.inexact):
            continue
        equation = None if isinstance(var, jax.extend.core.Literal) else makers.get(var)
        # Any integer fits a float32, and no float has a way in but from an integer.
        if equation is None or equation.primitive.name not in _MOVES or var.aval.dtype.itemsize < 4:
            return False
        pending += [] if var in seen else equation.invars
        seen.add(var)
    return True
