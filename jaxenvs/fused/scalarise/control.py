"""Branches and loops. A loop gets a variable for each element of its carry that is asked for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxenvs.fused.program import BOOL, INT32, Loop, Node
from jaxenvs.fused.scalarise.arrays import Array, Operation, Scope
from jaxenvs.fused.scalarise.indices import Index, Position
from jaxenvs.fused.scalarise.refusals import Site


def counted(parent: Loop | None, turns: int) -> Loop:
    """A loop with a fixed number of turns."""
    loop = Loop(parent)
    loop.turn = Node("turn", INT32, (), turns, loop)
    return loop


def turn(loop: Loop) -> Index:
    assert loop.turn is not None
    return Index.of(loop.turn)


def carry(loop: Loop, first: Node) -> Node:
    """A new variable of a loop."""
    variable = Node("carried", first.dtype, loop=loop)
    loop.first[variable] = first
    return variable


def final(variable: Node) -> Node:
    """A variable's value after its loop."""
    assert variable.loop is not None
    return Node("final", variable.dtype, (), variable, variable.loop.parent)


def run_body(
    scope: Scope, loop: Loop, firsts: Sequence[Array], body: Callable[[list[Array]], list[Array]]
) -> tuple[list[Array], list[Array], list[Array]]:
    """The carry as a turn starts, the carry after the loop, and the body's further results.

    A part of the carry that the body passes on as it is comes back as its entry in `firsts`.
    """
    graph = scope.builder

    async def variable(which: int, at: Position) -> Node:
        async def follow() -> None:
            loop.following[node] = await results[which].at(at)

        node = carry(loop, await firsts[which].at(at))
        graph.later(follow, firsts[which].site)
        return node

    async def last(which: int, at: Position) -> Node:
        if loop.turn is None or not loop.turn.value:
            return final(await current[which].at(at))
        # There is a turn to set it, so its first value need not be read.
        node = carry(loop, graph.constant(0, firsts[which].dtype))
        loop.following[node] = await results[which].at(at)
        return final(node)

    def arrays(rule: Any) -> list[Array]:
        return [
            graph.tabled(first.aval, functools.partial(rule, which), first.site)
            for which, first in enumerate(firsts)
        ]

    current, finals = arrays(variable), arrays(last)
    results = body(current)
    for which, first in enumerate(firsts):
        if results[which] is current[which]:
            current[which].rule, finals[which] = functools.partial(_element, first), first
    return current, finals, results[len(firsts) :]


async def _element(array: Array, at: Position) -> Node:
    return await array.at(at)


def row(array: Array, index: Index, aval: Any, site: Site) -> Array:
    """`array[index]`."""
    return Array(aval, lambda at: _element(array, (index, *at)), site)


def _scan(op: Operation) -> list[Array]:
    body, length, graph = op.params["jaxpr"], op.params["length"], op.graph
    # JAX's releases differ in how they count these parts, but only the stacked ones gain an axis.
    num_xs = sum(len(a.shape) > b.ndim for a, b in zip(op.inputs, body.in_avals, strict=True))
    num_carry = sum(a.ndim == b.ndim for a, b in zip(op.avals, body.out_avals, strict=True))
    end = len(op.inputs) - num_xs
    consts, firsts = op.inputs[: end - num_carry], op.inputs[end - num_carry : end]
    loop = counted(op.scope.loop, length)
    now = turn(loop).times(-1).plus(length - 1) if op.params["reverse"] else turn(loop)
    stacked = zip(op.inputs[end:], body.in_avals[end:], strict=True)
    xs = [row(x, now, aval, op.site) for x, aval in stacked]
    _, finals, ys = run_body(
        op.scope, loop, firsts, lambda held: op.scope.inline(body, [*consts, *held, *xs], loop=loop)
    )

    def stack(y: Array, aval: Any) -> Array:
        tables: dict[Position, Node] = {}

        async def element(at: Position) -> Node:
            if at[1:] not in tables:
                push = Node("push", y.dtype, (graph.index(now), await y.at(at[1:])), length, loop)
                loop.effects.append(push)
                tables[at[1:]] = Node("stacked", y.dtype, (), push, loop.parent)
            return graph.lookup(tables[at[1:]], at[0])

        return graph.tabled(aval, element, op.site, range(1, aval.ndim))

    return [*(finals if length else firsts), *map(stack, ys, op.avals[num_carry:])]


def _while(op: Operation) -> list[Array]:
    """Under `vmap` the condition is an array, and each of its elements has a loop of its own."""
    test, body, graph = op.params["cond_jaxpr"], op.params["body_jaxpr"], op.graph
    tested, start = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]

    @functools.cache
    def finals(lane: Position) -> list[Array]:
        loop = Loop(op.scope.loop)

        def run(jaxpr: Any, consts: Sequence[Array], held: list[Array]) -> list[Array]:
            return op.scope.inline(jaxpr, [*consts, *held], loop=loop)

        async def decide() -> None:
            goes_on = await run(test, op.inputs[:tested], held)[0].at(lane)
            for guard in op.scope.guards:  # In a branch that is not taken, it might never end.
                goes_on = graph.apply("and", await guard(), goes_on)
            loop.go_on = Node("go_on", BOOL, (goes_on,), loop=loop)

        one_turn = functools.partial(run, body, op.inputs[tested:start])
        held, ends, _ = run_body(op.scope, loop, op.inputs[start:], one_turn)
        graph.later(decide, op.site)
        return ends

    async def element(which: int, at: Position) -> Node:
        return await finals(at[: test.out_avals[0].ndim])[which].at(at)

    rules = (functools.partial(element, which) for which in range(len(op.avals)))
    return [graph.tabled(aval, rule, op.site) for aval, rule in zip(op.avals, rules, strict=True)]


def _cond(op: Operation) -> list[Array]:
    """Every branch that can be taken is worked out, as under `vmap`."""
    (which, *args), branches, graph = op.inputs, op.params["branches"], op.graph

    async def taken() -> Index:
        return graph.clamp(await which.at(), len(branches))

    @functools.cache
    def results(branch: int) -> list[Array]:
        async def is_taken() -> Node:
            return graph.compare("eq", await taken(), branch)

        return op.scope.inline(branches[branch], args, guards=(*op.scope.guards, is_taken))

    async def element(output: int, at: Position) -> Node:
        node, index = await which.at(), await taken()
        if node.op == "select" and node.args[0].op == "on_gpu":  # Other platforms do not count.
            options = [await results(int(arm.value))[output].at(at) for arm in node.args[1:]]
            return graph.select(node.args[0], *options)
        entries = [await results(b)[output].at(at) for b in range(index.least, index.most + 1)]
        return graph.choose(index.plus(-index.least), entries)

    return [Array(a, functools.partial(element, i), op.site) for i, a in enumerate(op.avals)]


async def _platform_index(op: Operation, at: Position) -> Node:
    def branch(*names: str) -> Node:
        fits = [own is None or any(name in own for name in names) for own in op.params["platforms"]]
        return op.graph.constant(fits.index(True) if any(fits) else 0, op.dtype)

    return op.graph.select(op.graph.node("on_gpu", BOOL), branch("cuda", "gpu"), branch("cpu"))


RULES = {"platform_index": _platform_index}
ARRAY_RULES = {"scan": _scan, "while": _while, "cond": _cond}
