"""Functions that see all the runs of an outer `vmap` at once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir
from jaxtyping import PyTree

# `custom_vmap` would skip its rule when no argument is mapped, as when runs share a key.
_across_runs = Primitive("across_runs")
_across_runs.multiple_results = True

Refusal = Callable[[int | None], Exception]  # From the size of the wrong `vmap`, or None for none.


def across_runs(fn: Callable[..., PyTree], runs: int, refusal: Refusal, *arguments: PyTree) -> Any:
    """One run's part of what `fn` gives for the stacked arguments of all. It has no gradient."""
    leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(arguments))
    stacked = [jax.ShapeDtypeStruct((runs, *jnp.shape(x)), jnp.result_type(x)) for x in leaves]
    trace = jax.make_jaxpr(lambda *xs: fn(*jax.tree.unflatten(structure, xs)), return_shape=True)
    call, like = trace(*stacked)
    results = _across_runs.bind(*leaves, call=call, runs=runs, refusal=refusal)
    return jax.tree.unflatten(jax.tree.structure(like), results)


@_across_runs.def_impl
def _alone(*leaves: jax.Array, call: ClosedJaxpr, runs: int, refusal: Refusal) -> list[jax.Array]:
    if runs > 1:
        raise refusal(None)
    return [result[0] for result in jaxpr_as_fun(call)(*(leaf[None] for leaf in leaves))]


@_across_runs.def_effectful_abstract_eval
def _describe(*_: Any, call: ClosedJaxpr, **__: Any) -> tuple[Any, Any]:
    return [jax.core.ShapedArray(x.shape[1:], x.dtype) for x in call.out_avals], call.effects


def _under_vmap(
    axis: Any, leaves: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    if axis.size != params["runs"]:
        if any(at is not None for at in axes):
            raise params["refusal"](axis.size)
        results = _across_runs.bind(*leaves, **params)
        return results, [None] * len(results)
    stacked = [
        jnp.broadcast_to(leaf, (axis.size, *jnp.shape(leaf)))
        if at is None
        else jnp.moveaxis(leaf, at, 0)
        for leaf, at in zip(leaves, axes, strict=True)
    ]
    results = jaxpr_as_fun(params["call"])(*stacked)
    return results, [0] * len(results)


mlir.register_lowering(_across_runs, mlir.lower_fun(_alone), cacheable=False)
batching.fancy_primitive_batchers[_across_runs] = _under_vmap


@jax.custom_batching.custom_vmap
def any_of_all_runs(flags: jax.Array) -> jax.Array:
    """`flags.any()`, also over an outer `vmap`, so that a `cond` on it stays a real branch."""
    return flags.any()


@any_of_all_runs.def_vmap
def _any_under_vmap(size: int, batched: Sequence[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_of_all_runs(flags), False
