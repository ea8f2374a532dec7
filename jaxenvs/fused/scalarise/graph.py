"""Making nodes. Equal ones are shared, and what is known of flags and indices is worked out."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxenvs.fused.program import BOOL, INT32, INT64, Loop, Node
from jaxenvs.fused.scalarise.indices import Index

_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_LONGEST_CHAIN = 8  # Selects stay in registers, but a table is read in one step.


class Graph:
    """The nodes of one program."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self.true, self.false = self.constant(True, BOOL), self.constant(False, BOOL)

    def node(self, op: str, dtype: np.dtype[Any], *args: Node, value: Any = None) -> Node:
        """The node as given, in the innermost loop of its arguments."""
        key = op, dtype, args, value.tobytes() if op == "constant" else value
        if key not in self._nodes:
            loop = max((arg.loop for arg in args if arg.loop), key=_depth, default=None)
            self._nodes[key] = Node(op, dtype, args, value, loop)
        return self._nodes[key]

    def constant(self, value: Any, dtype: np.dtype[Any]) -> Node:
        return self.node("constant", dtype, value=np.asarray(value).astype(dtype)[()])

    def apply(self, op: str, *args: Node, dtype: np.dtype[Any] | None = None) -> Node:
        """An elementwise operation. By default it gives a flag or its first argument's dtype."""
        if dtype is None:
            dtype = BOOL if op in _COMPARISONS else args[0].dtype
        if op == "is_finite" and args[0].op == "convert_element_type":
            return self.true if args[0].args[0].dtype.kind != "f" else self.node(op, dtype, *args)
        known = self._on_flags(op, args) if dtype == args[0].dtype == BOOL else None
        return known or self._on_indices(op, args, dtype) or self.node(op, dtype, *args)

    def _on_flags(self, op: str, args: Sequence[Node]) -> Node | None:
        if op == "not" and args[0].op == "constant":
            return self.constant(not args[0].value, BOOL)
        if op in ("and", "or"):
            for one, other in (args, args[::-1]):
                if one.op == "constant":
                    return other if bool(one.value) == (op == "and") else one
        return None

    def _on_indices(self, op: str, args: Sequence[Node], dtype: np.dtype[Any]) -> Node | None:
        indices = [index for index in map(as_index, args) if index is not None]
        if len(indices) != len(args):
            return None
        first, last = indices[0], indices[-1]
        gap = first.plus(last.times(-1))
        if op in _COMPARISONS:
            gaps = gap.least, gap.most, min(max(0, gap.least), gap.most)
            verdicts = {_COMPARISONS[op](one, 0) for one in gaps}
            return self.constant(verdicts.pop(), BOOL) if len(verdicts) == 1 else None
        if op in ("min", "max") and (gap.least >= 0 or gap.most <= 0):
            return args[(gap.least >= 0) == (op == "min")]
        result = {"convert_element_type": first, "add": first.plus(last), "sub": gap}.get(op)
        if op == "mul" and not (first.terms and last.terms):
            result = first.times(last.offset) if first.terms else last.times(first.offset)
        return self.index(result, dtype) if result is not None and _fits(result, dtype) else None

    def convert(self, node: Node, dtype: np.dtype[Any]) -> Node:
        if node.dtype == dtype:
            return node
        if node.op == "constant" and node.dtype == BOOL:
            return self.constant(node.value, dtype)
        return self.apply("convert_element_type", node, dtype=dtype)

    def select(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        if condition is self.true or if_true is if_false:
            return if_true
        if condition is self.false:
            return if_false
        return self.node("select", if_true.dtype, condition, if_true, if_false)

    def choose(self, index: Index, entries: Sequence[Node]) -> Node:
        """`entries[index]`."""
        if not index.terms or len(set(entries)) == 1:
            return entries[index.least]
        if len(entries) > _LONGEST_CHAIN:
            return self.lookup(self.node("table", entries[0].dtype, *entries), index)
        result = entries[0]
        for at, entry in enumerate(entries[1:], 1):
            result = self.select(self.compare("eq", index, at), entry, result)
        return result

    def lookup(self, table: Node, index: Index) -> Node:
        return self.node("lookup", table.dtype, table, self.index(index))

    def index(self, index: Index, dtype: np.dtype[Any] | None = None) -> Node:
        """An index as a number."""
        if dtype is None:
            dtype = INT32 if _fits(index, INT32) else INT64
        if not index.terms:
            return self.constant(index.offset, dtype)
        return self.node("index", dtype, *(node for node, _ in index.terms), value=index)

    def compare(self, op: str, index: Index, bound: int) -> Node:
        node = self.index(index, None if abs(bound) < 2**31 else INT64)
        return self.apply(op, node, self.constant(bound, node.dtype))

    def within(self, node: Node, size: int) -> Node:
        """Whether an integer is from 0 to below `size`."""
        low, high = self._bounds(node, size)
        return self.apply("and", self.apply("ge", node, low), self.apply("le", node, high))

    def clamp(self, node: Node, size: int) -> Index:
        """The nearest index below `size` to an integer or a flag."""
        node = self.convert(node, INT32) if node.dtype == BOOL else node
        low, high = self._bounds(node, size)
        return self._position(self.apply("min", self.apply("max", node, low), high), size)

    def _bounds(self, node: Node, size: int) -> tuple[Node, Node]:
        most = min(size - 1, np.iinfo(node.dtype).max)
        return self.constant(0, node.dtype), self.constant(most, node.dtype)

    def _position(self, node: Node, size: int) -> Index:
        if (index := as_index(node)) is not None:
            return Index(*index)
        return Index.of(self.node("position", INT32 if size < 2**31 else INT64, node, value=size))

    def divmod(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Division happens at run time only for terms that neither divide nor stay small."""
        whole = tuple((node, f // divisor) for node, f in index.terms if f % divisor == 0)
        rest = Index(index.offset, tuple(term for term in index.terms if term[1] % divisor))
        quotient = Index(rest.least // divisor, whole)
        rest = rest.plus(-quotient.offset * divisor)
        if rest.most < divisor:
            return quotient, rest
        node = self.index(rest)
        parts = (self.apply(op, node, self.constant(divisor, node.dtype)) for op in ("div", "rem"))
        more, rest = map(self._position, parts, (rest.most // divisor + 1, divisor))
        return quotient.plus(more), rest


def as_index(node: Node) -> Index | None:
    """What is known of an integer's value, if anything."""
    if node.op == "constant" and node.dtype.kind in "iu":
        return Index(int(node.value))
    return node.value if node.op == "index" else None


def _fits(index: Index, dtype: np.dtype[Any]) -> bool:
    if dtype.kind not in "iu":
        return False
    limits = np.iinfo(dtype)
    return max(limits.min, -(2**61)) <= index.least and index.most <= min(limits.max, 2**61)


def _depth(loop: Loop) -> int:
    return loop.depth
