"""Random keys and bits, from JAX's own Threefry functions. A key is its two words in a uint64."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry_prng_impl as jax_threefry

from jaxenvs.fused.program import UINT32, UINT64, Node
from jaxenvs.fused.scalarise import indices
from jaxenvs.fused.scalarise.arrays import Array, Operation, scalar_dtype
from jaxenvs.fused.scalarise.graph import Graph
from jaxenvs.fused.scalarise.indices import Index, Position
from jaxenvs.fused.scalarise.moves import broadcast
from jaxenvs.numerics import placement, threefry


def _word(graph: Graph, wide: Node, which: int) -> Node:
    if wide.op == "join_words":
        return wide.args[which]
    if wide.op == "select":
        return graph.select(wide.args[0], *(_word(graph, arm, which) for arm in wide.args[1:]))
    shift = graph.constant(32, UINT64)
    return graph.convert(graph.apply("shift_right_logical", wide, shift) if which else wide, UINT32)


async def _wrap(op: Operation, at: Position) -> Node:
    return op.graph.node(
        "join_words", op.dtype, *[await op.inputs[0].at((*at, Index(word))) for word in range(2)]
    )


async def _unwrap(op: Operation, at: Position) -> Node:
    scalar_dtype(op.inputs[0].aval, op.site)
    key = await op.inputs[0].at(at[:-1])
    return op.graph.choose(at[-1], [_word(op.graph, key, which) for which in range(2)])


async def _counter(op: Operation, at: Position) -> Node:
    """The high and the low word of each element's number."""
    number = indices.flat(at, op.shape)
    if number.most < 2**32:
        return op.graph.index(number if op.output else Index(0), UINT32)
    return _word(op.graph, op.graph.index(number, UINT64), 1 - op.output)


async def _encrypt(op: Operation, at: Position) -> Node:
    words = [await broadcast(array, at) for array in op.inputs]
    return _word(op.graph, op.graph.node("threefry", UINT64, *words), op.output)


def _for_each_key(fn: Callable[..., jax.Array], gives_keys: bool = True) -> Any:
    def rule(op: Operation) -> list[Array]:
        def expanded(*arrays: jax.Array) -> jax.Array:
            arrays, rank = tuple(jnp.broadcast_arrays(*arrays)), max(x.ndim for x in arrays)
            words = [jax.random.key_data(x) if threefry.is_key(x) else x for x in arrays]
            result = placement.vmap_over(lambda *args: fn(op.params, *args), rank)(*words)
            return jax.random.wrap_key_data(result, impl="threefry2x32") if gives_keys else result

        for aval in (op.inputs[0].aval, *op.avals):
            scalar_dtype(aval, op.site)
        return op.expand(expanded, *op.inputs)

    return rule


RULES = {
    "random_wrap": _wrap,
    "random_unwrap": _unwrap,
    "iota_2x32_shape": _counter,
    "threefry2x32": _encrypt,
}
ARRAY_RULES = {
    "random_seed": _for_each_key(lambda _, seed: jax_threefry.seed(seed)),
    "random_fold_in": _for_each_key(lambda _, key, data: jax_threefry.fold_in(key, data)),
    "random_split": _for_each_key(lambda params, key: jax_threefry.split(key, params["shape"])),
    "random_bits": _for_each_key(
        lambda params, key: jax_threefry.random_bits(key, params["bit_width"], params["shape"]),
        gives_keys=False,
    ),
}
