"""Speed trick: store no part of an observation that is a copy of part of the state.

A batch keeps each env's observation, for the steps on which it is paused. Many envs show their
state as it is, and keeping both would double the work of every reset and step.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
from jaxtyping import Array, PyTree

from jaxenvs.core.trees import flatten


def find_copies(jaxpr: jax.extend.core.Jaxpr, state: PyTree, obs: PyTree) -> set[tuple[int, int]]:
    """The pairs of an observation leaf and a state leaf that are one and the same value.

    The results of `jaxpr` start with the leaves of `state`, and those of `obs` follow. A pattern
    that this does not know is merely stored twice.
    """
    makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}

    def made_by(var: Any, *primitives: str) -> Any:
        equation = None if isinstance(var, jax.extend.core.Literal) else makers.get(var)
        return equation if equation and equation.primitive.name in primitives else None

    def source(var: Any) -> Any:
        """See through `jnp.stack(scalars)[i]` and `jnp.array(scalars)[i]`."""
        squeeze = made_by(var, "squeeze")
        piece = squeeze and made_by(squeeze.invars[0], "slice")
        vector = piece and made_by(piece.invars[0], "stack", "concatenate")
        if not vector or vector.outvars[0].aval.shape != (len(vector.invars),):
            return var
        if any(entry.aval.size != 1 for entry in vector.invars):
            return var
        entry = vector.invars[piece.params["start_indices"][0]]
        lifted = made_by(entry, "broadcast_in_dim")
        entry = lifted.invars[0] if lifted else entry
        return entry if entry.aval.shape == var.aval.shape else var

    count = len(jax.tree.leaves(state))
    state_vars = list(map(source, jaxpr.outvars[:count]))
    obs_vars = map(source, jaxpr.outvars[count : count + len(jax.tree.leaves(obs))])
    return {(i, j) for i, a in enumerate(obs_vars) for j, b in enumerate(state_vars) if a is b}


class SharedObs:
    """Leaves the copies out of an observation, and puts them back from the state."""

    def __init__(
        self,
        obs: PyTree[jax.ShapeDtypeStruct],
        state: PyTree[jax.ShapeDtypeStruct],
        copies: set[tuple[int, int]],
    ) -> None:
        leaves, self._structure = flatten(obs)
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(state)]
        self._sources = {i: j for i, j in sorted(copies) if leaves[i].dtype == dtypes[j]}

    def strip(self, obs: PyTree[Array]) -> list[jax.Array | None]:
        """The leaves of `obs`, with None for each copy."""
        return [None if i in self._sources else x for i, x in enumerate(jax.tree.leaves(obs))]

    def fits(self, stripped: Sequence[jax.Array | None]) -> bool:
        """Whether these are the leaves that `strip` keeps."""
        return [i for i, leaf in enumerate(stripped) if leaf is None] == list(self._sources)

    def restore(self, stripped: Sequence[jax.Array | None], state: PyTree[Array]) -> PyTree[Array]:
        """Undo `strip`."""
        leaves = jax.tree.leaves(state)
        return self._structure.unflatten(
            leaves[self._sources[i]] if leaf is None else leaf for i, leaf in enumerate(stripped)
        )
