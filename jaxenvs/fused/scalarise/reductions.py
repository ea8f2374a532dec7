"""Operations along an axis: sums and the like, matrix products, and sorting."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxenvs.fused.program import Node
from jaxenvs.fused.scalarise import control, indices
from jaxenvs.fused.scalarise.arrays import Array, Operation
from jaxenvs.fused.scalarise.elementwise import total_order
from jaxenvs.fused.scalarise.indices import Index, Position

_STEPS = {
    "sum": "add",
    "prod": "mul",
    **{name: name for name in ("max", "min", "and", "or", "xor")},
}
_LONGEST_UNROLLED = 8  # Of a product's sums. A longer one is a loop, which keeps a kernel short.


def _identity(step: str, dtype: np.dtype[Any]) -> Any:
    if step in ("max", "min"):
        ends = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
        ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else ends
        return ends[step == "min"]
    return {"mul": 1, "and": -1}.get(step, 0)


async def _along(op: Operation, at: Position, axes: Sequence[int]) -> list[Node]:
    (array,), anywhere = op.inputs, indices.inserted(at, {axis: Index(0) for axis in axes})
    op.graph.check_room(math.prod(array.shape[axis] for axis in axes), op.site)
    return [await array.at(one) for one in indices.over(anywhere, array.shape, sorted(axes))]


async def _reduce(op: Operation, at: Position) -> Node:
    step = _STEPS[op.name.removeprefix("reduce_")]
    nodes = await _along(op, at, op.params["axes"])
    nodes = nodes or [op.graph.constant(_identity(step, op.dtype), op.dtype)]
    while len(nodes) > 1:  # In pairs, which rounds less and lets a GPU overlap them.
        pairs = zip(nodes[::2], nodes[1::2], strict=False)
        nodes = [op.graph.apply(step, *pair) for pair in pairs] + nodes[len(nodes) // 2 * 2 :]
    return nodes[0]


async def _arg_extreme(op: Operation, at: Position) -> Node:
    """The first of the largest or the smallest, or the first NaN."""
    graph, (best, *others) = op.graph, await _along(op, at, op.params["axes"])
    found = graph.constant(0, op.dtype)
    for index, node in enumerate(others, 1):
        stays = graph.apply("ge" if op.name == "argmax" else "le", best, node)
        if best.dtype.kind == "f":
            stays = graph.apply("or", stays, graph.apply("ne", best, best))
        best = graph.select(stays, best, node)
        found = graph.select(stays, found, graph.constant(index, op.dtype))
    return found


def _cumulative(op: Operation) -> list[Array]:
    axis, back = op.params["axis"], 1 if op.params["reverse"] else -1

    async def element(at: Position) -> Node:
        if at[axis].terms:  # Over the envs.
            along = indices.over(at, op.shape, [axis])
            return op.graph.choose(at[axis], [await result.at(one) for one in along])
        node, before = await op.inputs[0].at(at), at[axis].plus(back)
        if not 0 <= before.offset < op.shape[axis]:
            return node
        so_far = await result.at(indices.replaced(at, {axis: before}))
        return op.graph.apply(_STEPS[op.name.removeprefix("cum")], so_far, node)

    result = op.graph.tabled(op.avals[0], element, op.site, [axis])
    return [result]


def _dot_general(op: Operation) -> list[Array]:
    """A long sum is one loop for all the results, so a layer's inputs are worked out once."""
    (summed, batched), graph = op.params["dimension_numbers"], op.graph
    sizes = [op.inputs[0].shape[axis] for axis in summed[0]]
    count = math.prod(sizes)
    loop = control.counted(op.scope.loop, count)
    loop.is_sum = True

    async def term(at: Position, offset: Index) -> Node:
        inner: list[Index] = []
        for size in reversed(sizes):
            offset, index = graph.divmod(offset, size)
            inner.insert(0, index)
        factors, rest = [], iter(at[len(batched[0]) :])
        for array, own_summed, own_batched in zip(op.inputs, summed, batched, strict=True):
            given = dict(zip((*own_summed, *own_batched), (*inner, *at), strict=False))
            position = [given[d] if d in given else next(rest) for d in range(len(array.shape))]
            factors.append(graph.convert(await array.at(position), op.dtype))
        return graph.apply("mul", *factors)

    async def unrolled(at: Position) -> Node:
        terms = [await term(at, Index(offset)) for offset in range(count)]
        add = functools.partial(graph.apply, "add")
        return functools.reduce(add, terms or [graph.constant(0, op.dtype)])

    async def looped(at: Position) -> Node:
        total = control.carry(loop, graph.constant(0, op.dtype))
        loop.following[total] = graph.apply("add", total, await term(at, control.turn(loop)))
        return control.final(total)

    if count <= _LONGEST_UNROLLED:
        return [Array(op.avals[0], unrolled, op.site)]
    return [graph.tabled(op.avals[0], looped, op.site)]


def _in_order(keys: Sequence[jax.Array], arrays: Sequence[jax.Array], axis: int) -> list[jax.Array]:
    """A stable sort with no moves: each element's place is the count of those before it."""
    places = jnp.arange(keys[0].shape[axis])
    is_before = places[None, :] < places[:, None]
    for key in reversed([jnp.moveaxis(key, axis, -1) for key in keys]):
        other, own = key[..., None, :], key[..., :, None]
        is_before = (other < own) | ((other == own) & is_before)
    order = (is_before.sum(-1)[..., None, :] == places[:, None]).argmax(-1)
    order = jnp.moveaxis(order, -1, axis)
    return [jnp.take_along_axis(array, order, axis, mode="clip") for array in arrays]


def _sort(op: Operation) -> list[Array]:
    def canonical(key: jax.Array) -> jax.Array:
        if jnp.issubdtype(key.dtype, jnp.floating):
            key = jnp.where(key != key, jnp.nan, jnp.where(key == 0, 0, key))
        return total_order(key)

    def sort(*arrays: jax.Array) -> list[jax.Array]:
        keys = [canonical(key) for key in arrays[: op.params["num_keys"]]]
        return _in_order(keys, arrays, op.params["dimension"])

    return op.expand(sort, *op.inputs)


def _top_k(op: Operation) -> list[Array]:
    def top(x: jax.Array) -> list[jax.Array]:
        axis = op.params["axis"]
        arrays = x, lax.broadcasted_iota(op.avals[1].dtype, x.shape, axis)
        whole = _in_order([~total_order(x)], arrays, axis)
        return [lax.slice_in_dim(array, 0, op.params["k"], axis=axis) for array in whole]

    return op.expand(top, *op.inputs)


RULES = {
    **{f"reduce_{name}": _reduce for name in _STEPS},
    **dict.fromkeys(["argmax", "argmin"], _arg_extreme),
}
ARRAY_RULES = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin"], _cumulative),
    "dot_general": _dot_general,
    "sort": _sort,
    "top_k": _top_k,
}
