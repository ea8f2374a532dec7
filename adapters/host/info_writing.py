"""Writing info dicts into their columns. What does not fit is handed back, never altered."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .writing import as_numbers, cast_exactly

Path = tuple[Any, ...]


class Form(NamedTuple):
    """What a value needs of a column. Only an "array" has a shape and a dtype.

    No column holds an "object", a "tangle" (a dict too deep or too large to take apart) or one of
    "many strings" (more than a key has codes for).
    """

    kind: Literal["dict", "text", "array", "object", "tangle", "many strings"]
    shape: tuple[int, ...] = ()
    dtype: str = ""


# Takes the row, the path, the value, and its form; or None for a string that has a text column.
Handler = Callable[[int, Path, Any, Form | None], None]

MOST_DEPTH = 16  # Of dicts within dicts.
_MOST_VALUES = 4_096  # That are looked at in one info, or spilled apart from one dict.


def form_of(value: Any) -> Form:
    """What kind of column would hold `value`."""
    if isinstance(value, Mapping):
        return Form("dict")
    if isinstance(value, str):
        return Form("text")
    array = as_numbers(value)
    if array is None:
        return Form("object")
    # NumPy calls an empty list float64, which must not turn a column of ints into floats.
    is_untyped = not array.size and not isinstance(value, np.ndarray)
    return Form("array", array.shape, "bool" if is_untyped else array.dtype.name)


def forms_in(info: Mapping[Any, Any]) -> Iterator[tuple[Path, Form]]:
    """The values that a column could hold, the shallowest first, so a dict before its items."""
    room = _MOST_VALUES
    waiting: collections.deque[tuple[Path, tuple[Any, ...]]] = collections.deque([((), (info,))])
    while waiting and room:
        path, dicts = waiting.popleft()
        for key, value in itertools.islice(dicts[-1].items(), room):
            room -= 1
            form = form_of(value)
            if not isinstance(key, str) or form.kind == "object":
                continue
            if form.kind == "dict":
                is_cycle = any(value is outer for outer in dicts)
                if is_cycle or len(dicts) == MOST_DEPTH or len(value) > _MOST_VALUES:
                    continue
                waiting.append(((*path, key), (*dicts, value)))
            yield (*path, key), form


def _leaves(path: Path, value: Any) -> list[tuple[Path, Any]] | None:
    """The values inside nested dicts. None if they are too many or too deep, as in a cycle."""
    leaves, waiting, room = [], [(path, value)], _MOST_VALUES
    while waiting:
        path, value = waiting.pop()
        if not isinstance(value, Mapping) or not value:
            leaves.append((path, value))
        elif len(path) >= MOST_DEPTH or (room := room - len(value)) < 0:
            return None
        else:
            waiting += reversed([((*path, key), item) for key, item in value.items()])
    return leaves


class _Scalars:
    def __init__(self, column: np.ndarray) -> None:
        self._column = column
        # Speed trick: the commonest values skip NumPy, through a memoryview.
        self._quick: tuple[type, ...] = ()
        if column.dtype.kind == "b":
            self._quick, self._low, self._high = (bool,), 0.0, 1.0
        elif column.dtype.kind in "iu":
            limits = np.iinfo(column.dtype)
            self._quick, self._low, self._high = (int, np.int64), limits.min, limits.max
        elif column.dtype.char in "fd":
            most = float(np.finfo(column.dtype).max)
            self._quick, self._low, self._high = (float, np.float64), -most, most
        self._cells: Any = column.data

    def write(self, row: int, value: Any) -> bool:
        if type(value) in self._quick and self._low <= value <= self._high:
            self._cells[row] = value
            return True
        array = as_numbers(value)
        cast = None if array is None or array.ndim else cast_exactly(array, self._column.dtype)
        if cast is not None:
            self._column[row] = cast
        return cast is not None

    def clear(self, row: int) -> None:
        self._column[row] = 0


class _Arrays:
    def __init__(self, column: np.ndarray, shapes: np.ndarray) -> None:
        self._column, self._shapes, self._room = column, shapes, column.shape[1:]

    def write(self, row: int, value: Any) -> bool:
        array = as_numbers(value)
        if isinstance(value, list | tuple) and not value:  # It fits any rank.
            array = np.zeros((0,) * len(self._room), bool)
        if array is None or array.ndim != len(self._room):
            return False
        cast = cast_exactly(array, self._column.dtype)
        if cast is None:
            return False
        if cast.shape == self._room:
            self._column[row] = cast
        elif all(size <= room for size, room in zip(cast.shape, self._room, strict=True)):
            self._column[row] = 0
            self._column[row][tuple(map(slice, cast.shape))] = cast
        else:
            return False
        self._shapes[row] = cast.shape
        return True

    def clear(self, row: int) -> None:
        self._column[row] = self._shapes[row] = 0


class _Texts:
    """Only the parent process can give a string its code, so that writes it."""

    def __init__(self, column: np.ndarray, path: Path, hand_over: Handler) -> None:
        self._column, self._path, self._hand_over = column, path, hand_over

    def write(self, row: int, value: Any) -> bool:
        if isinstance(value, str):
            self._hand_over(row, self._path, value, None)
        return isinstance(value, str)

    def clear(self, row: int) -> None:
        self._column[row] = 0


class InfoWriter:
    """Fills the columns of one dict.

    Args:
        columns: of the whole info. Each `Column` is a plain tuple, since its module needs JAX.
        hand_over: is given each value that is not written.
        path: of this dict in the info.
    """

    def __init__(self, columns: list[tuple[Any, ...]], hand_over: Handler, path: Path = ()) -> None:
        self._hand_over, self._path = hand_over, path
        self._masks: dict[str, np.ndarray] = {}
        self._writers: dict[str, Any] = {}
        for place, kind, values, mask, shapes in columns:
            if place[:-1] != path:
                continue
            key = place[-1]
            self._masks[key] = mask
            if kind == "dict":
                self._writers[key] = InfoWriter(columns, hand_over, place)
            elif kind == "text":
                self._writers[key] = _Texts(values, place, hand_over)
            else:
                self._writers[key] = (
                    _Arrays(values, shapes) if kind == "ragged" else _Scalars(values)
                )
        self.has_columns = bool(self._writers)
        self._present: dict[int, list[str]] = {}  # Masks seldom change, so most writes skip them.

    def write(self, row: int, info: Any) -> bool:
        """Make `info` the row's content, if it is a dict. A value of None counts as absent."""
        if type(info) is not dict and not isinstance(info, Mapping):
            return False
        present = []
        for key, value in info.items():
            writer = self._writers.get(key)
            if writer is not None and writer.write(row, value):
                present.append(key)
            else:
                self._spill(row, (*self._path, key), value)
        if present != (before := self._present.get(row)):
            self._present[row], found = present, set(present)
            for key in self._masks if before is None else found.symmetric_difference(before):
                self._masks[key][row] = key in found
                if key not in found:
                    self._writers[key].clear(row)
        return True

    def _spill(self, row: int, path: Path, value: Any) -> None:
        leaves = _leaves(path, value)
        if leaves is None:
            self._hand_over(row, path, value, Form("tangle"))
        for place, leaf in leaves or ():
            if leaf is not None:
                is_named = all(isinstance(key, str) for key in place)
                self._hand_over(row, place, leaf, form_of(leaf) if is_named else Form("object"))

    def clear(self, row: int) -> None:
        """Mark every key of the row as absent."""
        self.write(row, {})
