"""Putting a program's nodes in order, each in the outermost loop that it can run in."""

import collections
from collections.abc import Iterable, Iterator

from jaxenvs.fused.program import Loop, Node, Program

Item = Node | Loop


def schedule(program: Program) -> dict[Loop | None, list[Item]]:
    """The statements of each loop, and under None those outside all. Unused nodes are left out."""
    blocks: dict[Loop | None, list[Item]] = collections.defaultdict(list)
    seen: set[Item] = set()
    stack: list[tuple[Item | None, Iterator[Item]]] = [(None, iter(program.roots))]
    while stack:
        item, needs = stack[-1]
        if (needed := next((one for one in needs if one not in seen), None)) is not None:
            seen.add(needed)
            stack.append((needed, iter(_needs(needed))))
            continue
        stack.pop()
        if item is not None:
            blocks[item.parent if isinstance(item, Loop) else item.loop].append(item)
    return blocks


def _needs(item: Item) -> Iterable[Item]:
    if isinstance(item, Loop):
        test = [item.go_on] if item.go_on else []  # First, so that the last turn does no more.
        return [*test, *item.first.values(), *item.effects, *item.following.values()]
    return [item.value.loop] if item.op in ("final", "stacked") else item.args
