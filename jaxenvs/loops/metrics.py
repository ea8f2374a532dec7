"""`evaluate(metrics=)`: a function of one env's time step, summed over each episode."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxenvs.core import conform, trees
from jaxenvs.core.errors import UsageError, explaining
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.loops import policies

Metrics = Callable[[VecTimeStep], PyTree]


def as_pytree(metrics: Metrics, ts: VecTimeStep) -> Metrics:
    """`metrics` for all the envs of a time step, as an argument for `jit`."""
    if not callable(metrics):
        raise UsageError(
            f"metrics must be a function of one env's time step, not {metrics!r}. "
            "Write metrics=lambda ts: {'speed': ts.next_obs[2]}."
        )

    def for_one_env(row: VecTimeStep) -> PyTree:
        with explaining("metrics", UsageError, " It is compiled, so it must use jax.numpy."):
            return jax.tree.map_with_path(_as_term, metrics(row))

    return policies.by_tracing(jax.vmap(for_one_env), ts)


def _as_term(path: Any, value: object) -> jax.Array:
    """In a dtype that a long sum fits. Bools are counted."""
    array = conform.as_array(value)
    if array.dtype == object or not (
        jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    ):
        raise UsageError(
            f"metrics{jax.tree_util.keystr(path)} is {value!r}. Give numbers or bools."
        )
    array = jnp.asarray(array)
    if array.dtype.itemsize >= 4:
        return array.astype(array.dtype)  # The cast drops a weak type.
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)


class Sums(NamedTuple):
    """Each env's sums over its running episode, and what rounding has dropped from them."""

    totals: PyTree[Array]
    residues: PyTree[Array]

    @classmethod
    def like(cls, terms: PyTree[Array]) -> Self:
        """Zeros."""
        return cls(*jax.tree.map(jnp.zeros_like, (terms, terms)))

    def add(self, terms: PyTree[Array], valid: jax.Array) -> Self:
        """Kahan's summation, of the rows that are `valid`."""

        def dropped(term: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(jnp.isfinite(new), term - (new - old), 0)

        terms = jax.tree.map(jnp.add, trees.zero_unless(valid, terms), self.residues)
        totals = jax.tree.map(jnp.add, self.totals, terms)
        return type(self)(totals, jax.tree.map(dropped, terms, self.totals, totals))
