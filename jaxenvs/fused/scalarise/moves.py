"""Operations that only move elements about. They leave nothing in the kernel."""

import itertools
import math

from jaxenvs.fused.program import INT32, Node
from jaxenvs.fused.scalarise import indices
from jaxenvs.fused.scalarise.arrays import Array, Operation
from jaxenvs.fused.scalarise.indices import Index, Position


async def broadcast(array: Array, position: Position) -> Node:
    """An element of a scalar, or of an array that may have axes of size 1."""
    pairs = zip(position, array.shape, strict=False)
    return await array.at(Index(0) if size == 1 else index for index, size in pairs)


async def _broadcast_in_dim(op: Operation, at: Position) -> Node:
    return await broadcast(op.inputs[0], tuple(at[d] for d in op.params["broadcast_dimensions"]))


async def _reshape(op: Operation, at: Position) -> Node:
    def strides(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]

    (array,), order = op.inputs[:1], op.params["dimensions"] or range(len(op.inputs[0].shape))
    kept, offset = dict(zip(strides(op.shape), at, strict=True)), indices.flat(at, op.shape)
    found, shape = {}, tuple(array.shape[axis] for axis in order)
    for axis, (size, stride) in zip(order, strides(shape), strict=True):
        if (size, stride) in kept:
            found[axis] = kept[size, stride]
        else:
            found[axis] = op.graph.divmod(op.graph.divmod(offset, stride)[0], size)[1]
    return await array.at(indices.inserted((), found))


async def _squeeze(op: Operation, at: Position) -> Node:
    return await op.inputs[0].at(
        indices.inserted(at, {axis: Index(0) for axis in op.params["dimensions"]})
    )


async def _transpose(op: Operation, at: Position) -> Node:
    return await op.inputs[0].at(
        indices.inserted((), dict(zip(op.params["permutation"], at, strict=True)))
    )


async def _slice(op: Operation, at: Position) -> Node:
    steps = zip(at, op.params["start_indices"], op.params["strides"] or (1,) * len(at), strict=True)
    return await op.inputs[0].at(index.times(stride).plus(start) for index, start, stride in steps)


async def _rev(op: Operation, at: Position) -> Node:
    flipped = {d: at[d].times(-1).plus(op.shape[d] - 1) for d in op.params["dimensions"]}
    return await op.inputs[0].at(indices.replaced(at, flipped))


async def _tile(op: Operation, at: Position) -> Node:
    axes = zip(at, op.inputs[0].shape, strict=True)
    return await op.inputs[0].at(i if i.most < n else op.graph.divmod(i, n)[1] for i, n in axes)


async def _split(op: Operation, at: Position) -> Node:
    axis, start = op.params["axis"], sum(op.params["sizes"][: op.output])
    return await op.inputs[0].at(indices.replaced(at, {axis: at[axis].plus(start)}))


async def _unstack(op: Operation, at: Position) -> Node:
    return await op.inputs[0].at(indices.inserted(at, {op.params["axis"]: Index(op.output)}))


async def _stack(op: Operation, at: Position) -> Node:
    index, rest = at[op.params["axis"]], indices.without(at, [op.params["axis"]])
    entries = [await part.at(rest) for part in op.inputs[index.least : index.most + 1]]
    return op.graph.choose(index.plus(-index.least), entries)


async def _concatenate(op: Operation, at: Position) -> Node:
    axis, graph, result = op.params["dimension"], op.graph, None
    starts = itertools.accumulate((part.shape[axis] for part in op.inputs), initial=0)
    for part, start in zip(op.inputs, starts, strict=False):
        size, inside = part.shape[axis], at[axis].plus(-start)
        if size and inside.most >= 0 and inside.least < size:
            if inside.least < 0 or inside.most >= size:
                inside = graph.clamp(graph.index(inside), size)
            node = await part.at(indices.replaced(at, {axis: inside}))
            result = graph.select(graph.compare("ge", at[axis], start), node, result or node)
    assert result is not None
    return result


async def _pad(op: Operation, at: Position) -> Node:
    (array, padding), graph, inner = op.inputs, op.graph, []
    is_real = graph.true if all(array.shape) else graph.false
    for index, size, (low, _, gap) in zip(
        at, array.shape, op.params["padding_config"], strict=True
    ):
        index = index.plus(-low)
        if gap:
            index, rest = graph.divmod(index, gap + 1)
            is_real = graph.apply("and", is_real, graph.compare("eq", rest, 0))
        if size and (index.least < 0 or index.most >= size):
            is_real = graph.apply("and", is_real, graph.within(graph.index(index), size))
            index = graph.clamp(graph.index(index), size)
        inner.append(index)
    if is_real is graph.false:
        return await padding.at()
    return graph.select(is_real, await array.at(inner), await padding.at())


async def _iota(op: Operation, at: Position) -> Node:
    return op.graph.convert(op.graph.index(at[op.params["dimension"]]), op.dtype)


async def _empty(op: Operation, at: Position) -> Node:
    return op.graph.convert(op.graph.constant(0, INT32), op.dtype)


RULES = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "slice": _slice,
    "rev": _rev,
    "tile": _tile,
    "split": _split,
    "unstack": _unstack,
    "stack": _stack,
    "concatenate": _concatenate,
    "pad": _pad,
    "iota": _iota,
    "empty": _empty,
}
