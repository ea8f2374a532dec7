"""The parent's part in infos: their template, codes for strings, and a store for misfits."""

import collections
import copy
import functools
import operator
import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxenvs.core.backend import Spill
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, Ragged, Text, padding, spill_ids_of, strings

from .events import Place
from .info_writing import MOST_DEPTH, Form, Path, form_of

MOST_SPILLS = 10_000
MOST_SPILLED_BYTES = 2**26
MOST_STRINGS = 2**14  # Distinct ones for each key. A code must stay readable, so none is forgotten.
MOST_CHARACTERS = 2**22
MOST_WARNINGS = 64
_LARGEST_ID = 2**31 - 1


def declared_forms(info_spec: Any, path: Path = ()) -> Iterator[tuple[Path, Form]]:
    """The forms of the examples in `info_spec`. One that no column could hold is refused."""
    name = "info_spec" + "".join(f"[{key!r}]" for key in path)
    if len(path) >= MOST_DEPTH:
        raise UsageError(f"{name} nests dicts more than {MOST_DEPTH} deep. Flatten it.")
    if not isinstance(info_spec, Mapping) or not all(isinstance(key, str) for key in info_spec):
        raise UsageError(
            f"{name} must be a dict from strings to example values, such as "
            f"{{'score': 0.0}}, not {info_spec!r}."
        )
    for key, value in info_spec.items():
        form = form_of(value)
        if form.kind == "object":
            raise UsageError(
                f"{name}[{key!r}] is {value!r}. Give an example value: a number, an array of "
                "the largest shape, a string, or a dict of those."
            )
        yield (*path, key), form
        if form.kind == "dict":
            yield from declared_forms(value, (*path, key))


def template_of(forms: Iterable[tuple[Path, Form]], *, can_spill: bool = False) -> Info:
    """The template for all these forms. Where two cannot share a key, the earlier has it."""
    by_key: dict[str, list[tuple[Path, Form]]] = {}
    for path, form in forms:
        by_key.setdefault(path[0], []).append((path[1:], form))
    columns = {key: _column(found) for key, found in by_key.items()}
    return padding.template(columns, can_spill=can_spill)


def _column(found: list[tuple[Path, Form]]) -> Any:
    own = [form for path, form in found if not path]
    if not own or own[0].kind == "dict":
        return template_of((path, form) for path, form in found if path)
    if own[0].kind == "text":
        return Text(jax.ShapeDtypeStruct((), np.int32))
    arrays = [form for form in own if form.kind == "array"]
    # An empty list fits any rank, so it sets none if another value can.
    rank = len(next((form for form in arrays if form != form_of([])), own[0]).shape)
    arrays = [form for form in arrays if len(form.shape) == rank]
    shape = tuple(map(max, zip(*(form.shape for form in arrays), strict=True)))
    values = jax.ShapeDtypeStruct(shape, padding.join_dtypes(_held(one.dtype) for one in arrays))
    # Any array may yet come shorter, so each keeps its true shape.
    return Ragged(values, jax.ShapeDtypeStruct((rank,), np.int32)) if rank else values


def _held(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.kind in "fc" and dtype.itemsize > (8 if dtype.kind == "f" else 16):  # Long doubles.
        dtype = np.dtype(float if dtype.kind == "f" else complex)
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


class Spills:
    """The latest values that fitted no column.

    Args:
        name: the env's.
        announced: paths that the user has been told of, and so need no warning.

    Attributes:
        notices: warnings that are yet to be given.
    """

    def __init__(self, name: str, announced: Collection[Path] = ()) -> None:
        self._name, self._announced = name, announced
        self._kept: collections.deque[Spill] = collections.deque()
        self._bytes, self._has_dropped = 0, False
        self._last_ids: dict[int, int] = {}  # By row.
        self._last_dropped: dict[int, int] = {}
        self._warned: set[str] = set()
        self._codes: dict[Path, dict[str, int]] = {}
        self._characters: collections.Counter[Path] = collections.Counter()
        self.notices: list[str] = []

    def write_text(self, info: Info, place: Place, path: Path, text: str) -> None:
        """Put a string's code in its column, or else spill the string."""
        code = self._code(path, text)
        parent = functools.reduce(operator.getitem, path[:-1], info)
        parent[path[-1]][place[0]] = code or 0
        parent.mask[path[-1]][place[0]] = code is not None
        if code is None:
            self.add(info, place, path, pickle.dumps(text), Form("many strings"))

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

    def add(self, info: Info, place: Place, path: Path, pickled: bytes, form: Form) -> None:
        """Keep one value of a row of `info`, mark that row, and drop the oldest past the bounds."""
        key, row, ids = "/".join(path), place[0], spill_ids_of(info)
        if not ids[row]:  # The stepper clears it with each new info.
            ids[row] = self._last_ids[row] = self._last_ids.get(row, 0) % _LARGEST_ID + 1
        self._kept.append(Spill(*place, int(ids[row]), path, pickled))
        self._bytes += len(pickled)
        if key not in self._warned and len(self._warned) < MOST_WARNINGS and self._is_news(path):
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
            dropped = self._kept.popleft()
            self._bytes -= len(dropped.pickled)
            self._last_dropped[dropped.env] = dropped.id
            if not self._has_dropped:
                self._has_dropped = True
                self.notices.append(
                    f"The oldest spilled infos of {self._name} are being dropped: spilled_infos() "
                    f"keeps the latest {MOST_SPILLS:,} values, up to {MOST_SPILLED_BYTES >> 20} "
                    "MiB. Declare their keys in info_spec, or copy them out more often."
                )

    def _is_news(self, path: Path) -> bool:
        return not any(path[: len(known)] == known for known in self._announced)

    def read(self, rows: np.ndarray) -> list[Spill]:
        """The values, oldest first, with each row's index in the whole batch."""
        return [
            # The rest of a step's values must not pass for all of them.
            one._replace(
                env=int(rows[one.env]), id=one.id * (one.id != self._last_dropped.get(one.env))
            )
            for one in self._kept.copy()
        ]

    def take(self, new_rows: dict[int, int]) -> "Spills":
        """A store with the values of these rows, renumbered. It repeats no warning."""
        smaller = copy.copy(self)
        kept = (spill for spill in self._kept if spill.env in new_rows)
        smaller._kept = collections.deque(spill._replace(env=new_rows[spill.env]) for spill in kept)
        smaller._bytes = sum(len(spill.pickled) for spill in smaller._kept)
        smaller._last_ids, smaller._last_dropped = (
            {new: ids[old] for old, new in new_rows.items() if old in ids}
            for ids in (self._last_ids, self._last_dropped)
        )
        return smaller


def _remedy(path: Path, form: Form) -> str:
    if form.kind == "object":
        return (
            "No info_spec can hold it: columns take numbers, arrays and strings, under string "
            "keys. Convert it in a wrapper."
        )
    if form.kind == "tangle":
        return (
            f"It holds itself, thousands of values, or dicts more than {MOST_DEPTH} deep, so it "
            "is kept whole, or as its repr if it cannot be pickled. Trim it in a wrapper."
        )
    if form.kind == "many strings":
        return (
            f"No info_spec can hold it: a key takes {MOST_STRINGS:,} distinct strings, of "
            f"{MOST_CHARACTERS:,} characters in all, each with a code of its own."
        )
    example = {"text": "''", "dict": "{}"}.get(form.kind) or _example(form.shape, form.dtype)
    for key in reversed(path):
        example = f"{{{key!r}: {example}}}"
    advice = f"To give it a column, pass info_spec={example} to make_vec."
    if form.kind == "array" and np.dtype(form.dtype).itemsize >= 8:
        advice += " A value past 32 bits also needs jax_enable_x64."
    return advice


def _example(shape: tuple[int, ...], dtype: str) -> str:
    if shape:
        return f"np.zeros({shape}, np.{dtype})"
    return {"bool": "False", "int64": "0", "float64": "0.0"}.get(dtype, f"np.{dtype}(0)")
