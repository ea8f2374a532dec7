"""What one thread does: pure scalar operations in nested loops. Scalarise writes it for emit."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value. `op` is one of JAX's elementwise primitives, or one of these.

    - `constant`: `value`.
    - `env`, `turn`, `position`: an int from 0 to below `value`. It is the thread's env, a loop's
      counter, or the argument.
    - `index`: `value`, which is a sum of multiples of those three kinds.
    - `on_gpu`: whether the kernel is compiled for one.
    - `load`: from the input numbered `value`, at an offset.
    - `store`: to the output numbered `value`, at an offset, the second argument, if the third.
    - `select`, `bitcast`, `join_words`, which makes a key, and `threefry`, which gives two words.
    - `table` of the arguments, and `lookup` in one.
    - `carried`: a variable of `loop`, as a turn starts. `final` is the variable `value` after it.
    - `stacked`: the table that the node `value`, a `push`, fills, with an entry for each turn.
    - `go_on`: leave `loop` unless the argument is true.

    Attributes:
        loop: the innermost one in which it changes, or None.
    """

    op: str
    dtype: np.dtype[Any]
    args: tuple[Node, ...] = ()
    value: Any = None
    loop: Loop | None = None


@dataclasses.dataclass(eq=False, repr=False)
class Loop:
    """It has a `turn`, which counts up to its limit, or a `go_on`."""

    parent: Loop | None
    turn: Node | None = None
    go_on: Node | None = None
    is_sum: bool = False  # Of a matrix product.
    first: dict[Node, Node] = dataclasses.field(default_factory=dict)  # By `carried` node.
    following: dict[Node, Node] = dataclasses.field(default_factory=dict)
    effects: list[Node] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.depth: int = 1 + (self.parent.depth if self.parent else 0)


class Buffer(NamedTuple):
    """An array in memory, for one run. A key is one uint64."""

    dtype: np.dtype[Any]
    size: int


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    """Running the `roots` fills the outputs."""

    num_envs: int
    inputs: list[Buffer]
    outputs: list[Buffer]
    roots: list[Node | Loop]
