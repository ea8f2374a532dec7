"""Drawing a policy's noise for many steps at once: all that depends on its key and on no state."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxenvs.core import memory
from jaxenvs.lean import primitives
from jaxenvs.numerics import jaxprs
from jaxenvs.numerics.threefry import is_key

MOST_BYTES = 2**26  # That drawing ahead adds.
_SHORTEST_BLOCK = 32  # With larger arrays, copying a block's results costs more than is saved.

# These cost nothing in the kernel that reads them, and a product may round otherwise apart from it.
_LEFT_TO_THE_STEP = ("broadcast_in_dim", "mul")
_THREEFRY = "key<fry>"  # `rbg` keys draw other numbers under `vmap`.


class _Needs(enum.IntEnum):
    NOTHING, KEY, STATE = range(3)


@dataclasses.dataclass(eq=False, repr=False)
class _Value:
    aval: Any
    needs: _Needs = _Needs.NOTHING
    made_by: _Call | None = None
    constant: Any = None


@dataclasses.dataclass(eq=False, repr=False)
class _Call:
    equation: JaxprEqn
    scopes: source_info_util.NameStack
    inputs: list[_Value]
    outputs: list[_Value] = dataclasses.field(default_factory=list)
    needs: _Needs = _Needs.NOTHING


class Noise:
    """A step whose last argument is its key, in two parts.

    Attributes:
        block: the steps to draw for at one time. It divides their number, and is no
            more than `longest` unless nothing is drawn.
        rest: the step, with a row of each array that `draw` gives in place of the key.
    """

    def __init__(self, step: ClosedJaxpr, length: int, longest: int) -> None:
        self._calls: list[_Call] = []
        self._key = _Value(step.in_avals[-1], _Needs.KEY)
        carry = [_Value(aval, _Needs.STATE) for aval in step.in_avals[:-1]]
        results = self._inline(step, [*carry, self._key], source_info_util.new_name_stack())
        self._drawn = self._last_to_need_the_key(results)
        ahead = [value for call in self._calls_for(self._drawn) for value in call.outputs]
        sizes = [memory.size_of(value.aval) for value in ahead if value.needs]
        drawn = max(1, memory.size_of([value.aval for value in self._drawn]), *sizes)
        stored = memory.size_of(step.out_avals[len(carry) :])
        self.block = _choose_block(length, longest, drawn, stored)
        if not (ahead and self.block):
            self._drawn, self.block, self.rest = [self._key], self.block or length, step
            return
        given = [*carry, *self._drawn]

        def rest(*args: jax.Array) -> list[Any]:
            return self._evaluate(results, dict(zip(given, args, strict=True)), with_effects=True)

        self.rest = jax.make_jaxpr(rest)(*(value.aval for value in given))

    def draw(self, keys: jax.Array) -> list[jax.Array]:
        """The noise of a block of steps."""
        return jax.vmap(lambda key: self._evaluate(self._drawn, {self._key: key}))(keys)

    def _inline(self, closed: ClosedJaxpr, args: Sequence[_Value], scopes: Any) -> list[_Value]:
        held = dict(zip(closed.jaxpr.invars, args, strict=True))
        for var, constant in zip(closed.jaxpr.constvars, closed.consts, strict=True):
            held[var] = _Value(var.aval, constant=constant)

        def read(var: Any) -> _Value:
            return _Value(var.aval, constant=var.val) if isinstance(var, Literal) else held[var]

        for equation in closed.jaxpr.eqns:
            inputs, own = list(map(read, equation.invars)), scopes + equation.source_info.name_stack
            needs = max((value.needs for value in inputs), default=_Needs.NOTHING)
            if equation.effects or (needs == _Needs.KEY and not _is_plain(equation)):
                needs = _Needs.STATE
            has_key = any(value.needs == _Needs.KEY and is_key(value.aval) for value in inputs)
            if needs == _Needs.STATE and has_key and (body := primitives.body_of(equation)):
                outputs = self._inline(body, inputs, own)
            else:
                self._calls.append(call := _Call(equation, own, inputs, needs=needs))
                outputs = call.outputs = [_Value(var.aval, needs, call) for var in equation.outvars]
            held.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, closed.jaxpr.outvars))

    def _last_to_need_the_key(self, results: list[_Value]) -> list[_Value]:
        calls = self._calls_for(results, with_effects=True)
        stack = results + [v for call in calls if call.needs == _Needs.STATE for v in call.inputs]
        found: dict[_Value, None] = {}
        while stack:
            if (value := stack.pop()).needs != _Needs.KEY:
                continue
            if value.made_by and value.made_by.equation.primitive.name in _LEFT_TO_THE_STEP:
                stack += value.made_by.inputs
            else:
                found[value] = None
        return list(found)

    def _calls_for(
        self, wanted: Sequence[_Value], known: Collection[_Value] = (), with_effects: bool = False
    ) -> list[_Call]:
        missing, calls = {value for value in wanted if value not in known}, []
        for call in reversed(self._calls):
            if (with_effects and call.equation.effects) or not missing.isdisjoint(call.outputs):
                missing.update(value for value in call.inputs if value not in known)
                calls.append(call)
        return calls[::-1]

    def _evaluate(
        self, wanted: Sequence[_Value], known: dict[_Value, Any], with_effects: bool = False
    ) -> list[Any]:
        for call in self._calls_for(wanted, known, with_effects):
            args = [known.get(value, value.constant) for value in call.inputs]
            results = jaxprs.apply(call.equation, args, call.scopes)
            known.update(zip(call.outputs, results, strict=True))
        return [known.get(value, value.constant) for value in wanted]


def _choose_block(length: int, longest: int, drawn_bytes: int, stored_bytes: int) -> int:
    """0 if no block is worth it."""
    if length <= longest and length * drawn_bytes <= MOST_BYTES:
        return length if length > 1 else 0
    most = min(MOST_BYTES // (drawn_bytes + stored_bytes), longest, 2**16)
    blocks = range(most, _SHORTEST_BLOCK - 1, -1)
    return next((block for block in blocks if not length % block), 0)


def _is_plain(equation: JaxprEqn) -> bool:
    """Whether `vmap` is sure to leave its results as they are."""
    for inner in jaxprs.within([equation]):
        avals: list[Any] = [var.aval for var in (*inner.invars, *inner.outvars)]
        kinds = {str(aval.dtype) for aval in avals if is_key(aval)}
        if inner.primitive.name not in primitives.PLAIN or kinds - {_THREEFRY}:
            return False
    return True
