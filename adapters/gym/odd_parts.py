"""Splitting an observation space into what arrays can hold, and what goes to the infos."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Split(NamedTuple):
    """A space's two sides."""

    arrays: Any  # None if nothing is left.
    odd: dict[tuple[str, ...], tuple[str, bool]]  # By path: the space's class, and if it is text.


def split(space: Any, path: tuple[str, ...] = ()) -> Split:
    """A Dict loses its odd keys. A Tuple gets an empty Box instead, so that no index moves."""
    if isinstance(space, _ARRAYS):
        return Split(space, {})
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        is_text = getattr(getattr(space, "dtype", None), "kind", "") == "U"
        return Split(None, {path: (type(space).__name__, is_text)})
    items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    parts = {key: split(part, (*path, str(key))) for key, part in items}
    odd = {where: what for part in parts.values() for where, what in part.odd.items()}
    if not odd:
        return Split(space, {})
    kept: dict[Any, Any] = {
        key: part.arrays for key, part in parts.items() if part.arrays is not None
    }
    if not kept:
        return Split(None, odd)
    if isinstance(space, spaces.Dict):
        return Split(spaces.Dict(list(kept.items())), odd)
    return Split(
        spaces.Tuple(kept.get(key, spaces.Box(0, 0, (0,), np.uint8)) for key in parts), odd
    )


def notice(odd: dict[tuple[str, ...], tuple[str, bool]]) -> str:
    """What the user is told, once."""
    names = ", ".join(f"{'/'.join(path)!r} ({kind})" for path, (kind, _) in odd.items())
    return (
        f"No array can hold these parts of its observations, so ts.obs lacks them: {names}. They "
        "are under the same keys in ts.info and ts.reset_info, where to_list() reads strings, or "
        "else in envs.spilled_infos()."
    )
