"""Which of its arguments a JAX function reads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxenvs.core.trees import PyTree, flatten


def inputs_read(fn: Callable[..., Any], *args: PyTree) -> tuple[PyTree, ...]:
    """For each leaf of `args`, whether the results may depend on it. Nothing is computed."""
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    return flatten(args)[1].unflatten(_read(jaxpr, [True] * len(jaxpr.outvars)))


def _read(jaxpr: Any, wanted: Sequence[bool]) -> list[bool]:
    def marked(variables: Sequence[Any], flags: Sequence[bool]) -> set[int]:
        return {id(variable) for variable, flag in zip(variables, flags, strict=True) if flag}

    used = marked(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        results = [id(variable) in used for variable in equation.outvars]
        flags = [any(results)] * len(equation.invars)
        if equation.primitive.name == "jit":
            flags = _read(equation.params["jaxpr"].jaxpr, results)
        used |= marked(equation.invars, flags)
    return [id(variable) in used for variable in jaxpr.invars]
