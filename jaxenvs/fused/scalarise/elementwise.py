"""Operations on each element alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxenvs.fused.emit.operations import OPERATIONS, has_operation
from jaxenvs.fused.program import Node
from jaxenvs.fused.scalarise.arrays import Array, Operation
from jaxenvs.fused.scalarise.graph import Graph
from jaxenvs.fused.scalarise.indices import Position
from jaxenvs.fused.scalarise.moves import broadcast
from jaxenvs.fused.scalarise.refusals import Refusal
from jaxenvs.numerics.multiply import top_word

# Giles 2010, "Approximating the erfinv function": the middle and the tails, highest power first.
_MIDDLE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
           -0.00125372503, -0.00417768164, 0.246640727, 1.50140941)  # fmt: skip
_TAILS = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
          -0.0076224613, 0.00943887047, 1.00167406, 2.83297682)  # fmt: skip


async def _plain(op: Operation, at: Position) -> Node:
    args = [await broadcast(array, at) for array in op.inputs]
    name = op.name
    if name == "round" and op.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        name = "round_to_even"
    if name in ("pow", "mul"):  # An int exponent, or a product with `out_dtype`.
        args = [op.graph.convert(arg, op.dtype) for arg in args]
    if name == "mul" and op.dtype.kind == "f":
        for array, one, other in zip(op.inputs, args, args[::-1], strict=True):
            # To XLA even a NaN times a false flag is 0, unless the flags have been moved or spread.
            is_fresh = array.site.operation.startswith(one.op) and array.shape == op.shape
            if is_fresh and one.op == "convert_element_type" and one.args[0].dtype == bool:
                return op.graph.select(one.args[0], other, op.graph.constant(0, op.dtype))
    if not has_operation(name, args[0].dtype):
        raise Refusal.at(op.site, f"a kernel does not have it for {args[0].dtype}")
    return op.graph.apply(name, *args, dtype=op.dtype)


async def _convert(op: Operation, at: Position) -> Node:
    return op.graph.convert(await op.inputs[0].at(at), op.dtype)


async def _bitcast(op: Operation, at: Position) -> Node:
    if op.inputs[0].dtype.itemsize != op.dtype.itemsize:
        raise Refusal.at(op.site, "a kernel cannot change the width of the elements in this way")
    return op.graph.node("bitcast", op.dtype, await op.inputs[0].at(at))


async def _select_n(op: Operation, at: Position) -> Node:
    which, cases, graph = await broadcast(op.inputs[0], at), op.inputs[1:], op.graph
    if which.dtype == bool and which.op != "constant":
        return graph.select(which, await cases[-1].at(at), await cases[0].at(at))
    index = graph.clamp(which, len(cases))
    entries = [await case.at(at) for case in cases[index.least : index.most + 1]]
    return graph.choose(index.plus(-index.least), entries)


async def _integer_pow(op: Operation, at: Position) -> Node:
    one, exponent = op.graph.constant(1, op.dtype), op.params["y"]
    power = _power(op.graph, await op.inputs[0].at(at), abs(exponent)) if exponent else one
    return op.graph.apply("div", one, power) if exponent < 0 else power


def _power(graph: Graph, base: Node, exponent: int) -> Node:
    if exponent == 1:
        return base
    even = _power(graph, graph.apply("mul", base, base), exponent // 2)
    return graph.apply("mul", base, even) if exponent % 2 else even


def _erf_inv(x: jax.Array) -> jax.Array:
    w = -jnp.log1p(-x * x) if x.dtype == jnp.float32 else -jnp.log((1 - x) * (1 + x))
    is_middle = w < 5
    near, total = jnp.where(is_middle, w - 2.5, jnp.sqrt(jnp.minimum(w, 16)) - 3), jnp.zeros_like(x)
    for middle, tails in zip(_MIDDLE, _TAILS, strict=True):
        total = total * near + jnp.where(is_middle, middle, tails).astype(x.dtype)
    y = total * abs(x)
    for _ in range(5 * (x.dtype == jnp.float64)):  # Newton's method on the logarithm of the tail.
        tail = lax.erfc(y)
        excess = jnp.where(y < 0.5, abs(x) - lax.erf(y), tail * jnp.log(tail / (1 - abs(x))))
        y += excess * jnp.exp(y * y) * (jnp.pi**0.5 / 2)
    return jnp.where(abs(x) == 1, jnp.inf, y) * jnp.sign(x)


def total_order(x: jax.Array) -> jax.Array:
    """Ints that compare as XLA sorts `x`: from -NaN through -0 and 0 to NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _mulhi(op: Operation) -> list[Array]:
    if op.dtype != jnp.uint32:
        raise Refusal.at(op.site, f"a kernel does not have it for {op.dtype}")
    return op.expand(top_word, *op.inputs)


def _written_as(fn: Any) -> Any:
    return lambda op: op.expand(fn, *op.inputs)


RULES = {
    **dict.fromkeys(OPERATIONS, _plain),
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "select_n": _select_n,
    "integer_pow": _integer_pow,
}
ARRAY_RULES = {
    "mulhi": _mulhi,
    "erf_inv": _written_as(_erf_inv),
    "add_any": _written_as(lax.add),
    "square": _written_as(lambda x: x * x),
    "one_minus_square": _written_as(lambda x: (1 - x) * (1 + x)),
    "clamp": _written_as(lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "logistic": _written_as(lambda x: 1 / (1 + jnp.exp(-x))),
    "rsqrt": _written_as(lambda x: 1 / jnp.sqrt(x)),
    "lt_to": _written_as(lambda a, b: total_order(a) < total_order(b)),
    "le_to": _written_as(lambda a, b: total_order(a) <= total_order(b)),
}
