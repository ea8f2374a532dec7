"""Keeping a `cond` or a `while_loop` a real branch under an outer `vmap`."""

from collections.abc import Sequence

import jax


@jax.custom_batching.custom_vmap
def any_of_all_runs(flags: jax.Array) -> jax.Array:
    """`flags.any()`, also over the axes of an outer `vmap`, so that all runs go the same way."""
    return flags.any()


@any_of_all_runs.def_vmap
def _under_vmap(size: int, batched: Sequence[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_of_all_runs(flags), False
