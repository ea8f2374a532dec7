"""Going through a jaxpr, and giving each equation its rule."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxenvs.fused.program import Node
from jaxenvs.fused.scalarise import control, elementwise, indexing, keys, moves, reductions
from jaxenvs.fused.scalarise.arrays import Array, Operation, Scope
from jaxenvs.fused.scalarise.indices import Position
from jaxenvs.fused.scalarise.refusals import Refusal, Site, is_jax

# The parameter that holds the function.
_CALLS = {
    **dict.fromkeys(["jit", "remat2"], "jaxpr"),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}
_COPIES = (
    *("copy", "stop_gradient", "optimization_barrier", "device_put", "sharding_constraint"),
    *("reshard", "pvary", "name", "random_clone"),
)

# From an operation and a position to that element.
RULES: dict[str, Callable[..., Any]] = {
    name: rule
    for module in (control, elementwise, indexing, keys, moves, reductions)
    for name, rule in module.RULES.items()
}
# From an operation to its results.
ARRAY_RULES: dict[str, Callable[[Operation], list[Array]]] = {
    **dict.fromkeys(_COPIES, lambda op: list(op.inputs)),
    **dict.fromkeys(_CALLS, lambda op: op.scope.inline(op.params[_CALLS[op.name]], op.inputs)),
    "call_hi_primitive": lambda op: op.expand(functools.partial(_high_level, op), *op.inputs),
    **control.ARRAY_RULES,
    **elementwise.ARRAY_RULES,
    **keys.ARRAY_RULES,
    **reductions.ARRAY_RULES,
}


def _high_level(op: Operation, *args: Any) -> Any:
    """From JAX 0.12, `searchsorted` and the like are one primitive, which has a plain form."""
    primitive = op.params["_prim"]
    return primitive.expand(*primitive.in_tree.unflatten(args))


def inline(scope: Scope, closed: Any, args: Sequence[Array]) -> list[Array]:
    """The results of a jaxpr, with or without constants."""
    jaxpr, site = getattr(closed, "jaxpr", closed), scope.site or Site("a constant")
    held = dict(zip(jaxpr.invars, args, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        held[var] = scope.builder.memory(value, var.aval, site)

    def read(var: Any, site: Site) -> Array:
        is_literal = isinstance(var, Literal)
        return scope.builder.memory(var.val, var.aval, site) if is_literal else held[var]

    for equation in jaxpr.eqns:
        own, inner = _sites(equation, scope.site)
        inputs = [read(var, own) for var in equation.invars]
        avals, name = [var.aval for var in equation.outvars], equation.primitive.name
        op = Operation(
            name, inputs, equation.params, avals, dataclasses.replace(scope, site=inner), own
        )
        held.update(zip(equation.outvars, _results(op), strict=True))
    return [read(var, site) for var in jaxpr.outvars]


def _sites(equation: JaxprEqn, outer: Site | None) -> tuple[Site, Site | None]:
    """An equation's site, and the one that holds for the equations inside it, if any does.

    JAX's own jitted functions keep the tracebacks of whichever call first traced them.
    """
    name = equation.primitive.name
    if outer is not None:
        return outer._replace(operation=f"{name} in {outer.operation}"), outer
    site = Site(name, equation.source_info.traceback)
    if name in _CALLS:
        (called, *_) = jaxprs_in_params(equation.params)
        if is_jax(called.debug_info.func_filename or ""):
            return site, site._replace(operation=called.debug_info.func_name)
    return site, None


def _results(op: Operation) -> list[Array]:
    if op.name in ARRAY_RULES:
        return ARRAY_RULES[op.name](op)
    rule = RULES.get(op.name, _unknown)
    each = (dataclasses.replace(op, output=output) for output in range(len(op.avals)))
    return [Array(op.avals[one.output], functools.partial(rule, one), op.site) for one in each]


async def _unknown(op: Operation, at: Position) -> Node:
    raise Refusal.at(op.site, "a kernel has no such operation", "Write it with simpler ones")


def refuse_effects(jaxpr: Any, outer: Site | None = None) -> None:
    """Nothing asks for an effect's results, so it would be dropped."""
    for equation in jaxpr.eqns:
        if equation.effects:
            own, inner = _sites(equation, outer)
            for called in jaxprs_in_params(equation.params):
                refuse_effects(called, inner)
            raise Refusal.at(own, "a kernel cannot call the host, or have any effect", "Remove it")
