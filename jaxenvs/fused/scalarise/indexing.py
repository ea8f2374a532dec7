"""Lookups and indexed updates, with XLA's rules for indices that are out of range."""

from jax.lax import GatherScatterMode

from jaxenvs.fused.program import Node
from jaxenvs.fused.scalarise import indices
from jaxenvs.fused.scalarise.arrays import Array, Operation
from jaxenvs.fused.scalarise.graph import Graph, as_index
from jaxenvs.fused.scalarise.indices import Index, Position
from jaxenvs.fused.scalarise.refusals import Refusal

_COMBINED_BY = {f"scatter-{name}": name for name in ("add", "sub", "mul", "min", "max")}


def _shifted(index: Index, start: Index) -> Index:
    return index.plus(start if start.terms else start.offset)


async def _dynamic_slice(op: Operation, at: Position) -> Node:
    array, *starts = op.inputs
    position = [
        _shifted(index, op.graph.clamp(await start.at(), whole - size + 1))
        for index, start, whole, size in zip(at, starts, array.shape, op.shape, strict=True)
    ]
    return await array.at(position)


def _in_window(graph: Graph, index: Index, start: Index, size: int) -> tuple[Node, Index]:
    """Whether `index` is among the `size` from `start`, and the nearest place among them."""
    inside = _shifted(index, start.times(-1))
    if inside.least >= 0 and inside.most < size:
        return graph.true, inside
    if size == 1:
        return graph.compare("eq", inside, 0), Index(0)
    return graph.within(graph.index(inside), size), graph.clamp(graph.index(inside), size)


async def _dynamic_update_slice(op: Operation, at: Position) -> Node:
    (array, update, *starts), graph = op.inputs, op.graph
    is_hit, position = graph.true if all(update.shape) else graph.false, []
    for index, start, whole, size in zip(at, starts, array.shape, update.shape, strict=True):
        first = graph.clamp(await start.at(), whole - size + 1)
        is_inside, inside = _in_window(graph, index, first, max(size, 1))
        is_hit = graph.apply("and", is_hit, is_inside)
        position.append(inside)
    if is_hit is graph.false:
        return await array.at(at)
    return graph.select(is_hit, await update.at(position), await array.at(at))


async def _gather(op: Operation, at: Position) -> Node:
    (array, starts), axes, graph = op.inputs, op.params["dimension_numbers"], op.graph
    batch = indices.without(at, axes.offset_dims)
    pairs = zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True)
    single = {axis: Index(0) for axis in axes.collapsed_slice_dims}
    single |= {axis: batch[of_starts] for axis, of_starts in pairs}
    position = list(indices.inserted([at[axis] for axis in axes.offset_dims], single))
    is_inside = graph.true
    for component, axis in enumerate(axes.start_index_map):
        start = await starts.at((*batch, Index(component)))
        choices = array.shape[axis] - op.params["slice_sizes"][axis] + 1
        is_inside = graph.apply("and", is_inside, graph.within(start, choices))
        position[axis] = _shifted(position[axis], graph.clamp(start, choices))
    node = await array.at(position)
    if op.params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return node
    fill = op.params["fill_value"]
    if op.dtype != op.avals[0].dtype:  # A key, which has both words filled.
        fill = 2**64 - 1
    return graph.select(is_inside, node, graph.constant(fill, op.dtype))


async def _scatter(op: Operation, at: Position) -> Node:
    (array, starts, updates), axes, graph = op.inputs, op.params["dimension_numbers"], op.graph
    if op.name == "scatter" and op.params["update_jaxpr"] is not None:
        raise Refusal.at(op.site, "a kernel has set, add, subtract, multiply, min and max alone")
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    window = [axis for axis in range(len(at)) if axis not in single]
    of_update = dict(zip(window, axes.update_window_dims, strict=True))
    pairs = zip(axes.scatter_indices_batching_dims, axes.operand_batching_dims, strict=True)
    matched = {of_starts: at[axis] for of_starts, axis in pairs}
    matched |= await _own_rows(op, at, starts, matched)
    free = [axis for axis in range(len(starts.shape) - 1) if axis not in matched]
    node = await array.at(at)
    any_batch = indices.inserted([Index(0)] * len(free), matched)
    for batch in indices.over(any_batch, starts.shape, free) if all(updates.shape) else ():
        is_hit, inside = graph.true, {}
        for axis in (axis for axis in range(len(at)) if axis not in axes.operand_batching_dims):
            size, first = updates.shape[of_update[axis]] if axis in window else 1, Index(0)
            if axis in axes.scatter_dims_to_operand_dims:
                start = await starts.at(
                    (*batch, Index(axes.scatter_dims_to_operand_dims.index(axis)))
                )
                first = graph.clamp(start, array.shape[axis] - size + 1)
                if op.params["mode"] != GatherScatterMode.CLIP:
                    fits = graph.within(start, array.shape[axis] - size + 1)
                    is_hit = graph.apply("and", is_hit, fits)
            is_inside, inside[axis] = _in_window(graph, at[axis], first, size)
            is_hit = graph.apply("and", is_hit, is_inside)
        if is_hit is not graph.false:
            new = await updates.at(
                indices.inserted(batch, {of_update[a]: inside[a] for a in window})
            )
            if op.name in _COMBINED_BY:
                new = graph.apply(_COMBINED_BY[op.name], node, new)
            node = graph.select(is_hit, new, node)
    return node


async def _own_rows(
    op: Operation, at: Position, starts: Array, matched: dict[int, Index]
) -> dict[int, Index]:
    """In `x.at[jnp.arange(num_envs), ...]`, only an env's own update can reach its row."""
    axes = op.params["dimension_numbers"]
    for component, axis in enumerate(axes.scatter_dims_to_operand_dims):
        is_row = at[axis].terms and at[axis].is_fixed and axis in axes.inserted_window_dims
        could_be = is_row and not matched and starts.shape[:-1] == (op.shape[axis],)
        if could_be and as_index(await starts.at((at[axis], Index(component)))) == at[axis]:
            return {0: at[axis]}
    return {}


RULES = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    **dict.fromkeys(["scatter", *_COMBINED_BY], _scatter),
}
