"""From a batch's traced step to the program of one thread, which has one env."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jaxenvs.fused.program import INT32, Buffer, Loop, Node, Program
from jaxenvs.fused.scalarise import control, equations, indices
from jaxenvs.fused.scalarise.arrays import Array, Builder, Scope
from jaxenvs.fused.scalarise.indices import Index, Position
from jaxenvs.fused.scalarise.refusals import MixesEnvs, Refusal, Site

MOST_NUMBERS = 4096  # That one env carries from step to step, or stores in one.
MOST_ARRAYS = 500  # CUDA passes 4 kB of arguments to a kernel.


class Scan(NamedTuple):
    """A loop over a step, whose arguments are the carry and a row of each of `xs`."""

    step: ClosedJaxpr
    carry: Sequence[Any]
    xs: Sequence[Any]
    length: int
    num_envs: int
    has_rows: Sequence[bool]  # For each array of the carry: its first axis runs over the envs.
    names: Sequence[str]  # Of the step's results, for messages.


class Scalarised(NamedTuple):
    """A program and the arrays that it reads. It writes the results that are not None."""

    program: Program
    inputs: list[Any]
    results: list[jax.ShapeDtypeStruct | None]  # None for an empty one, or an unchanged carry.


def to_program(scan: Scan) -> Scalarised:
    """The program of a scan, in which each env must depend on no other."""
    equations.refuse_effects(scan.step.jaxpr)
    # Any axis of the right size might be the envs'. Threads share out the first that works.
    axes: list[list[Any]] = [
        [axis for axis, size in enumerate(aval.shape) if size == scan.num_envs] or [None]
        for aval in scan.step.out_avals
    ]
    errors: dict[int, MixesEnvs] = {}
    while True:
        attempt = _Attempt(scan)
        try:
            return attempt.build([options[0] for options in axes])
        except MixesEnvs as error:
            errors.setdefault(attempt.result, error)
            del axes[attempt.result][0]
            if not axes[attempt.result]:
                raise errors[attempt.result] from None


class _Attempt:
    def __init__(self, scan: Scan) -> None:
        self._scan, self._graph = scan, Builder()
        self._env = Node("env", INT32, (), scan.num_envs)
        self._loop = control.counted(None, scan.length)
        self._outputs: list[Buffer] = []
        self.result = 0  # The one being worked out.

    def build(self, axes: Sequence[int | None]) -> Scalarised:
        scan, graph, loop, count = self._scan, self._graph, self._loop, len(self._scan.carry)
        scope, avals = Scope(graph, equations.inline, loop), scan.step.in_avals
        firsts = [
            graph.memory(value, aval, Site(name))
            for value, aval, name in zip(scan.carry, avals, scan.names, strict=False)
        ]
        site = Site("the key")
        xs = [
            control.row(graph.memory(x, jax.typeof(x), site), control.turn(loop), aval, site)
            for x, aval in zip(scan.xs, avals[count:], strict=True)
        ]
        held, finals, ys = control.run_body(
            scope, loop, firsts, lambda held: scope.inline(scan.step, [*held, *xs])
        )
        for array, final, first, has_rows in zip(held, finals, firsts, scan.has_rows, strict=True):
            if has_rows and final is not first:
                array.rule = functools.partial(self._own_row, array.rule)
        written = {
            which: array
            for which, array in enumerate([*finals, *ys])
            if (which >= count or array is not firsts[which]) and 0 not in array.shape
        }
        self._check_size(written, axes, count)

        stores: list[Node] = []
        results: list[jax.ShapeDtypeStruct | None] = [None] * len(axes)
        for self.result, array in written.items():
            steps = () if self.result < count else (scan.length,)
            results[self.result] = jax.ShapeDtypeStruct((*steps, *array.shape), array.aval.dtype)
            own = self._stores(array, axes[self.result], loop if steps else None)
            (loop.effects if steps else stores).extend(own)

        arrays, buffers = [[pair[i] for pair in graph.inputs.values()] for i in range(2)]
        if len(buffers) + len(self._outputs) > MOST_ARRAYS:
            why = f"a kernel takes at most {MOST_ARRAYS} arrays, in and out"
            raise Refusal.at(
                Site("this state"), why, "Join small arrays, or store fewer with keep="
            )
        program = Program(scan.num_envs, buffers, self._outputs, [loop, *stores])
        return Scalarised(program, arrays, results)

    async def _own_row(self, rule: Any, at: Position) -> Node:
        if at[0] != Index.of(self._env):
            why = "it mixes the rows of different envs, and each has a thread of its own"
            remedy = "Treat each row alone, as jax.vmap does"
            raise MixesEnvs.at(at[0].origin or Site("this step"), why, remedy)
        return await rule(at)

    def _check_size(self, written: dict[int, Array], axes: Sequence[Any], count: int) -> None:
        for verb, part in (("carry", range(count)), ("store", range(count, len(axes)))):
            sizes = {
                which: math.prod(n for a, n in enumerate(written[which].shape) if a != axes[which])
                for which in part
                if which in written
            }
            if (total := sum(sizes.values())) > MOST_NUMBERS:
                largest = max(sizes, key=sizes.__getitem__)
                why = (
                    f"each env would {verb} {total:,} numbers in a step, {sizes[largest]:,} of "
                    f"them in {self._scan.names[largest]}, and the most is {MOST_NUMBERS:,}"
                )
                raise Refusal.at(Site("a state this large"), why)

    def _stores(self, array: Array, axis: int | None, loop: Loop | None) -> list[Node]:
        graph, size, stores = self._graph, math.prod(array.shape), []
        self._outputs.append(Buffer(array.dtype, size * (self._scan.length if loop else 1)))
        # Every thread works out a result that has no axis of envs, and the first one writes it.
        writes = graph.compare("eq", Index.of(self._env), 0) if axis is None else graph.true
        others = [one for one in range(len(array.shape)) if one != axis]
        for at in indices.over([Index.of(self._env)] * len(array.shape), array.shape, others):
            offset = indices.flat(at, array.shape)
            offset = control.turn(loop).times(size).plus(offset) if loop else offset
            args = graph.index(offset), graph.compute(array, at), writes
            stores.append(Node("store", array.dtype, args, len(self._outputs) - 1, loop))
        return stores
