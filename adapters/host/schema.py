"""The info template of a host batch, from `info_spec` and from the forms that a probe saw."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, Ragged, Text, padding

from .info_writing import MOST_DEPTH, Form, Path, form_of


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
        if form == ("object",):
            raise UsageError(
                f"{name}[{key!r}] is {value!r}. Give an example value: a number, an array of "
                "the largest shape, a string, or a dict of those."
            )
        yield (*path, key), form
        if form == ("dict",):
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
    if not own or own[0] == ("dict",):
        return template_of((path, form) for path, form in found if path)
    if own[0] == ("text",):
        return Text(jax.ShapeDtypeStruct((), np.int32))
    # An empty list fits any rank, so it sets none if another value can.
    rank = len(next((f for f in own if f[0] == "array" and f != form_of([])), own[0])[1])
    arrays = [form for form in own if form[0] == "array" and len(form[1]) == rank]
    shape = tuple(map(max, zip(*(form[1] for form in arrays), strict=True)))
    values = jax.ShapeDtypeStruct(shape, padding.join_dtypes(_held(f[2]) for f in arrays))
    # Any array may yet come shorter, so each keeps its true shape.
    return Ragged(values, jax.ShapeDtypeStruct((rank,), np.int32)) if rank else values


def _held(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.kind in "fc" and dtype.itemsize > (8 if dtype.kind == "f" else 16):  # Long doubles.
        dtype = np.dtype(float if dtype.kind == "f" else complex)
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))
