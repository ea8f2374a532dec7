"""One space for several that differ, as those of a batch's tasks or of an env's agents."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from jaxenvs.core import spaces


def cover(each: Sequence[Space[Any]]) -> Space[Any]:
    """The smallest space that holds the values of all, padded with zeros."""

    def cover_leaves(*leaves: Any) -> Space[Any]:
        if all(leaf == leaves[0] for leaf in leaves):
            return leaves[0]
        lows, highs = _bounds_table(leaves)
        low, high = lows.min(axis=0), highs.max(axis=0)
        if all(isinstance(leaf, Discrete) for leaf in leaves):
            return Discrete(int(high - low + 1), start=int(low))
        return Box(np.asarray(low), np.asarray(high), dtype=lows.dtype)

    return spaces.map_leaves(cover_leaves, *each)


def stack(each: Sequence[Space[Any]], choice: np.ndarray) -> Space[Any]:
    """A space with the axes of `choice` in front, where each row has the bounds of one of these."""

    def stack_leaves(*leaves: Any) -> Space[Any]:
        low, high = (bound[choice] for bound in _bounds_table(leaves))
        if isinstance(leaves[0], Box):
            return Box(low, high, dtype=low.dtype)
        if isinstance(leaves[0], MultiBinary) and low.size:
            return MultiBinary(low.shape)
        return MultiDiscrete(high.astype(int) - low + 1, start=low)

    return spaces.map_leaves(stack_leaves, *each)


def widths(each: Sequence[Space[Any]]) -> np.ndarray | None:
    """If all are `Discrete`: for each, whether it has a j-th value."""
    sizes = [space.n for space in each if isinstance(space, Discrete)]
    return np.arange(max(sizes)) < np.asarray(sizes)[:, None] if len(sizes) == len(each) else None


def _bounds_table(leaves: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Low and high bounds with a row for each space, zero where it is padded."""
    shape = map(max, zip(*(leaf.shape for leaf in leaves), strict=True))
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*(leaf.dtype for leaf in leaves)))
    table = np.zeros((2, len(leaves), *shape), dtype)
    for row, leaf in enumerate(leaves):
        for side, bound in enumerate(spaces.bounds(leaf)):
            region: Any = (side, row, *map(slice, leaf.shape))
            table[region] = bound
    return table[0], table[1]
