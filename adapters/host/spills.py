"""The parent's part in infos: codes for strings, and a bounded store for what does not fit."""

import collections
import pickle
from typing import Any

import numpy as np

from jaxenvs.core import strings
from jaxenvs.core.backend import SpilledInfo
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info

from .info_writing import Form, Path

MOST_SPILLS = 10_000
MOST_SPILLED_BYTES = 2**26
MOST_STRINGS = 2**14  # Distinct ones for each key. A code must stay readable, so none is forgotten.
MOST_CHARACTERS = 2**22
MOST_WARNINGS = 64

_Place = tuple[int, int, int]  # Row, episode and step.


class Spills:
    """The latest values that fitted no column.

    Attributes:
        notices: warnings that are yet to be given.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._kept: collections.deque[tuple[int, int, int, str, bytes]] = collections.deque()
        self._bytes, self._has_dropped = 0, False
        self._resets = self._since_reset = 0  # The second counts values.
        self._warned: set[str] = set()
        self._codes: dict[Path, dict[str, int]] = {}
        self._characters: collections.Counter[Path] = collections.Counter()
        self.notices: list[str] = []

    def write_text(self, info: Info, place: _Place, path: Path, text: str) -> None:
        """Put a string's code in its column, or else spill the string."""
        code = self._code(path, text)
        for key in path[:-1]:
            info = info[key]
        info[path[-1]][place[0]] = code or 0
        info.mask[path[-1]][place[0]] = code is not None
        if code is None:
            self.add(place, path, pickle.dumps(text), ("many strings",))

    def _code(self, path: Path, text: str) -> int | None:
        codes = self._codes.setdefault(path, {})
        if text not in codes:
            if len(codes) >= MOST_STRINGS or self._characters[path] + len(text) > MOST_CHARACTERS:
                return None
            try:
                codes[text] = strings.encode(text)
            except UsageError:  # Another string has its code.
                return None
            self._characters[path] += len(text)
        return codes[text]

    def add(self, place: _Place, path: Path, pickled: bytes, form: Form) -> None:
        """Keep one value, and drop the oldest past the bounds."""
        key = "/".join(path)
        self._kept.append((*place, key, pickled))
        self._bytes += len(pickled)
        self._since_reset += 1
        if key not in self._warned and len(self._warned) < MOST_WARNINGS:
            self._warned.add(key)
            is_last = len(self._warned) == MOST_WARNINGS
            self.notices.append(
                f"The info {key!r} of {self._name} does not fit the batch's columns, so it waits "
                f"in envs.spilled_infos(). {_remedy(path, form)}"
                + (" Further keys will spill with no warning." if is_last else "")
            )
        while len(self._kept) > MOST_SPILLS or (
            self._bytes > MOST_SPILLED_BYTES and len(self._kept) > 1
        ):
            self._bytes -= len(self._kept.popleft()[-1])
            if not self._has_dropped:
                self._has_dropped = True
                self.notices.append(
                    f"The oldest spilled infos of {self._name} are being dropped: spilled_infos() "
                    f"keeps the latest {MOST_SPILLS:,} values, up to {MOST_SPILLED_BYTES >> 20} "
                    "MiB. Declare their keys in info_spec, or copy them out more often."
                )

    def read(self, rows: np.ndarray) -> list[SpilledInfo]:
        """Copies of the values, oldest first, with each row's index in the whole batch."""
        return [
            SpilledInfo(int(rows[row]), episode, step, key, _unpickle(pickled))
            for row, episode, step, key, pickled in self._kept.copy()
        ]

    def note_reset(self) -> None:
        """Mark the point from which episodes count from 0 again."""
        self._resets, self._since_reset = self._resets + 1, 0

    def latest_run(self, rows: np.ndarray) -> tuple[int, list[SpilledInfo]]:
        """The count of resets, and what `read` gives for the time since the last."""
        return self._resets, self.read(rows)[-self._since_reset :] if self._since_reset else []

    def take(self, new_rows: dict[int, int]) -> "Spills":
        """A store with the values of these rows, renumbered. It repeats no warning."""
        heir = Spills(self._name)
        heir._kept.extend((new_rows[x[0]], *x[1:]) for x in self._kept if x[0] in new_rows)
        latest = list(self._kept)[max(len(self._kept) - self._since_reset, 0) :]
        heir._since_reset = sum(spill[0] in new_rows for spill in latest)
        heir._bytes = sum(len(spill[-1]) for spill in heir._kept)
        heir._warned, heir._has_dropped = self._warned, self._has_dropped
        heir._codes, heir._characters = self._codes, self._characters
        return heir


def _unpickle(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:  # One such value must not hide the others.
        return f"<a value that could not be unpickled: {error!r}>"


def _remedy(path: Path, form: Form) -> str:
    if form == ("object",):
        return (
            "No info_spec can hold it: columns take numbers, arrays and strings, under string "
            "keys. Convert it in a wrapper."
        )
    if form == ("many strings",):
        return (
            f"No info_spec can hold it: a key takes {MOST_STRINGS:,} distinct strings, of "
            f"{MOST_CHARACTERS:,} characters in all, each with a code of its own."
        )
    example = {"text": "''", "dict": "{}"}.get(form[0]) or _example(*form[1:])
    for key in reversed(path):
        example = f"{{{key!r}: {example}}}"
    advice = f"To give it a column, pass info_spec={example} to make_vec."
    if form[0] == "array" and np.dtype(form[2]).itemsize >= 8:
        advice += " A value past 32 bits also needs jax_enable_x64."
    return advice


def _example(shape: tuple[int, ...], dtype: str) -> str:
    if shape:
        return f"np.zeros({shape}, np.{dtype})"
    return {"bool": "False", "int64": "0", "float64": "0.0"}.get(dtype, f"np.{dtype}(0)")
