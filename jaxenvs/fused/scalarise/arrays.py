"""An array as a rule for its elements, each of which is worked out when it is first asked for.

A thread asks for its own env's results, and so only for what those need. Nothing has to know which
axis runs over the envs. Rules are coroutines, since their chains outgrow Python's call stack.
"""

from __future__ import annotations

import dataclasses
import math
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxenvs.core.trees import is_traced
from jaxenvs.fused.program import UINT64, Buffer, Loop, Node
from jaxenvs.fused.scalarise import indices
from jaxenvs.fused.scalarise.graph import Graph
from jaxenvs.fused.scalarise.indices import Index, Position
from jaxenvs.fused.scalarise.refusals import Refusal, Site
from jaxenvs.numerics.threefry import is_key

MOST_ELEMENTS = 200_000  # That a thread works out in a step, copies included.

Rule = Callable[[Position], Coroutine[Any, Any, Node]]


@dataclasses.dataclass(eq=False, repr=False)
class Array:
    """`aval` has its shape and JAX's dtype."""

    aval: Any
    rule: Rule
    site: Site
    known: dict[Position, Node] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return scalar_dtype(self.aval, self.site)

    @types.coroutine
    def at(self, position: Iterable[Index] = ()) -> Generator[Any, Node, Node]:
        """An element, to be awaited."""
        position = tuple(position)
        return self.known.get(position) or (yield self, position)


_DTYPES: dict[Any, np.dtype[Any]] = {
    **{dtype: dtype for dtype in map(np.dtype, ["?", "f4", "f8", *np.typecodes["AllInteger"]])},
    jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype: UINT64,
}


def scalar_dtype(aval: Any, site: Site) -> np.dtype[Any]:
    """The dtype of an array's elements in a kernel."""
    if (dtype := _DTYPES.get(aval.dtype)) is None:
        remedy = "Use bools, ints, float32, float64 and Threefry keys"
        raise Refusal.at(site, f"a kernel has no {aval.dtype}", remedy)
    return dtype


class Builder(Graph):
    """A program in the making: its nodes, the arrays that it reads, and the rules under way."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[int, tuple[Any, Buffer]] = {}  # By the array's `id`.
        self._later: list[tuple[Callable[[], Coroutine[Any, Any, Any]], Site]] = []
        self._asked = 0

    def memory(self, value: Any, aval: Any, site: Site) -> Array:
        """An array from outside the kernel."""

        async def load(position: Position) -> Node:
            offset = indices.flat(position, aval.shape)
            if not (offset.terms or is_traced(value) or is_key(value)):
                return self.constant(np.asarray(value).flat[offset.offset], array.dtype)
            self.inputs.setdefault(id(value), (value, Buffer(array.dtype, math.prod(aval.shape))))
            number = list(self.inputs).index(id(value))
            return self.node("load", array.dtype, self.index(offset), value=number)

        array = Array(aval, load, site)
        return array

    def tabled(self, aval: Any, rule: Rule, site: Site, axes: Sequence[int] | None = None) -> Array:
        """An array whose rule needs fixed indices on these axes, or on all."""

        async def element(position: Position) -> Node:
            asked = range(len(position)) if axes is None else axes
            moving = [axis for axis in asked if not position[axis].is_fixed]
            if not moving:
                return await rule(position)
            sizes = [aval.shape[axis] for axis in moving]
            self.check_room(math.prod(sizes), site)
            entries = [await array.at(one) for one in indices.over(position, aval.shape, moving)]
            return self.choose(indices.flat([position[axis] for axis in moving], sizes), entries)

        array = Array(aval, element, site)
        return array

    def later(self, job: Callable[[], Coroutine[Any, Any, Any]], site: Site) -> None:
        """Do `job` once the rules under way have ended, since it may need their results."""
        self._later.append((job, site))

    def compute(self, array: Array, position: Position) -> Node:
        """An element, with all that it depends on."""

        async def element() -> Node:
            return await array.at(position)

        node = self._run(element(), array.site)
        while self._later:
            job, site = self._later.pop()
            self._run(job(), site)
        return node

    def _run(self, job: Coroutine[Any, Any, Any], site: Site) -> Any:
        stack: list[tuple[Coroutine[Any, Any, Any], Site, dict[Any, Node], Any]]
        stack, node = [(job, site, {}, None)], None
        while stack:
            job, site, known, position = stack[-1]
            try:
                array, wanted = job.send(node)
            except StopIteration as end:
                node = known[position] = end.value
                stack.pop()
                continue
            for index in wanted:
                index.origin = index.origin or site
            self._asked += 1
            self.check_room(0, site)
            stack.append((array.rule(wanted), array.site, array.known, wanted))
            node = None
        return node

    def check_room(self, elements: int, site: Site) -> None:
        """Refuse a step that has grown too large, or is about to."""
        if max(self._asked, elements) > MOST_ELEMENTS:
            why = f"with it, one env's step works out more than {MOST_ELEMENTS:,} values"
            raise Refusal.at(site, why, "Use smaller arrays")


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where a jaxpr runs."""

    builder: Builder
    call: Callable[[Scope, Any, Sequence[Array]], list[Array]]  # Inlines another.
    loop: Loop | None = None
    guards: tuple[Callable[[], Awaitable[Node]], ...] = ()  # Of the branches that it is in.
    site: Site | None = None  # Within JAX's own functions: the user's call of them.

    def inline(self, jaxpr: Any, args: Sequence[Array], **changes: Any) -> list[Array]:
        return self.call(dataclasses.replace(self, **changes), jaxpr, args)


@dataclasses.dataclass(frozen=True)
class Operation:
    """An equation of a jaxpr, for one of its results."""

    name: str
    inputs: Sequence[Array]
    params: dict[str, Any]
    avals: Sequence[Any]
    scope: Scope
    site: Site
    output: int = 0

    @property
    def graph(self) -> Builder:
        return self.scope.builder

    @property
    def shape(self) -> tuple[int, ...]:
        return self.avals[self.output].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return scalar_dtype(self.avals[self.output], self.site)

    def expand(self, fn: Callable[..., Any], *args: Array) -> list[Array]:
        """The results of a JAX function that stands for this operation."""
        shapes = (jax.ShapeDtypeStruct(arg.shape, arg.aval.dtype) for arg in args)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            traced = jax.make_jaxpr(fn)(*shapes)
        return self.scope.inline(traced, args, site=self.site)
