"""Positions in arrays, kept as sums so that one can see which env's row they are in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxenvs.fused.program import Node
from jaxenvs.fused.scalarise.refusals import Site


class _Sum(NamedTuple):
    offset: int
    terms: tuple[tuple[Node, int], ...] = ()  # An `env`, `turn` or `position`, and its factor.


class Index(_Sum):
    """A position along one axis."""

    origin: Site | None = None  # The operation that chose it, to blame if it is another env's row.

    @classmethod
    def of(cls, node: Node) -> Index:
        """An `env`, a `turn` or a `position`."""
        return cls(0, ((node, 1),) if node.value > 1 else ())

    def plus(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + int(other), self.terms) if other else self
        factors = dict(self.terms)
        for node, factor in other.terms:
            factors[node] = factors.get(node, 0) + factor
        return Index(self.offset + other.offset, tuple(t for t in factors.items() if t[1]))

    def times(self, factor: int) -> Index:
        if (factor := int(factor)) == 1:
            return self
        terms = tuple((node, own * factor) for node, own in self.terms if factor)
        return Index(self.offset * factor, terms)

    @property
    def least(self) -> int:
        return self.offset + sum(min(factor, 0) * (node.value - 1) for node, factor in self.terms)

    @property
    def most(self) -> int:
        return self.offset + sum(max(factor, 0) * (node.value - 1) for node, factor in self.terms)

    @property
    def is_fixed(self) -> bool:
        """Whether it stays the same for as long as a thread runs."""
        return all(node.op == "env" for node, _ in self.terms)


Position = tuple[Index, ...]


def flat(position: Sequence[Index], shape: Sequence[int]) -> Index:
    """The position in row-major order."""
    total = Index(0)
    for index, size in zip(position, shape, strict=True):
        total = total.times(size).plus(index)
    return total


def over(
    position: Sequence[Index], shape: Sequence[int], axes: Sequence[int]
) -> Iterator[Position]:
    """`position` with each combination of indices on these axes, in row-major order."""
    for values in itertools.product(*(range(shape[axis]) for axis in axes)):
        yield replaced(position, dict(zip(axes, map(Index, values), strict=True)))


def replaced(position: Sequence[Index], changes: dict[int, Index]) -> Position:
    """`position`, with other indices on some axes."""
    return tuple(changes.get(axis, index) for axis, index in enumerate(position))


def inserted(position: Sequence[Index], extra: dict[int, Index]) -> Position:
    """`position` with more axes, which are numbered as in the result."""
    rest = iter(position)
    rank = len(position) + len(extra)
    return tuple(extra[axis] if axis in extra else next(rest) for axis in range(rank))


def without(position: Sequence[Index], axes: Sequence[int]) -> Position:
    """`position`, less some axes."""
    return tuple(index for axis, index in enumerate(position) if axis not in axes)
