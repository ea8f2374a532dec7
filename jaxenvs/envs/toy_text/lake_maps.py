"""FrozenLake's maps: the two standard ones, and reading a user's."""

import functools
from typing import Any

import numpy as np

from jaxenvs.core.errors import UsageError

Map = tuple[str, ...]

_MAPS: dict[str, Map] = {
    "4x4": ("SFFF", "FHFH", "FFFH", "HFFG"),
    "8x8": (
        "SFFFFFFF",
        "FFFFFFFF",
        "FFFHFFFF",
        "FFFFFHFF",
        "FFFHFFFF",
        "FHHFFFHF",
        "FHFFHFHF",
        "FFFHFFFG",
    ),
}


def named(name: object) -> Map:
    """A standard map."""
    if not isinstance(name, str) or name not in _MAPS:
        raise UsageError(
            f"FrozenLake's map_name is {name!r}, not one of {list(_MAPS)}. For another map pass "
            "desc=, such as Gymnasium's frozen_lake.generate_random_map(size, seed=0)."
        )
    return _MAPS[name]


def read(desc: Any) -> Map:
    """A checked, hashable map, from rows of text, of bytes or of single letters."""

    def text(row: Any) -> str:
        if isinstance(row, bytes):
            return row.decode("latin-1")
        return str(row) if isinstance(row, str) else "".join(map(text, row))

    try:
        rows = () if isinstance(desc, str | bytes) else tuple(map(text, desc))
    except TypeError:
        rows = ()
    letters = set("".join(rows))
    if not letters:
        problem = "is no list of rows"
    elif len(set(map(len, rows))) > 1:
        problem = f"has rows of different lengths, {sorted(set(map(len, rows)))}"
    elif unknown := sorted(letters - set("SFHG")):
        problem = f"holds {unknown}"
    elif "S" not in letters:
        problem = "has no start"
    else:
        return rows
    raise UsageError(
        f"FrozenLake's desc {problem}. Give rows of S (a start), F (frozen), H (a hole) and "
        "G (a goal), such as ['SF', 'HG']."
    )


@functools.lru_cache(maxsize=32)
def tiles(rows: Map) -> np.ndarray:
    """Each tile's letter as its code, uint8 `[rows, columns]`."""
    return np.frombuffer("".join(rows).encode(), np.uint8).reshape(len(rows), -1)
