"""Spilled info values as JSON text, with their types kept.

Data needs no pickle. Any other object is stored as a pickle and a repr, and the pickle is loaded
only when the reader asks, since loading one can run code.
"""

import base64
import json
import pickle
import warnings
from typing import Any, Literal

import cloudpickle
import jax
import numpy as np

from jaxenvs.core.errors import EnvWarning

Objects = Literal["pickle", "repr", "none"]  # What a stored object is read as.
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def dumps(value: object) -> str:
    """`value` as ASCII text."""
    try:
        return json.dumps(_encode(value))
    except RecursionError:  # It contains itself.
        return json.dumps(_encode_object(value))


def loads(text: str, objects: Objects) -> Any:
    """The value that `dumps` was given."""
    return _decode(json.loads(text), objects)


def _encode(value: Any) -> object:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [_encode(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if kind is bytes:
        return {"bytes": _to_text(value)}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is np.ndarray or isinstance(value, np.generic | jax.Array):
        array = np.asarray(value)
        if array.dtype.kind in "biufcSUmM" and array.dtype == np.dtype(array.dtype.str):
            tag = "scalar" if isinstance(value, np.generic) else "array"
            return {tag: [array.dtype.str, array.shape, _to_text(array.tobytes())]}
    return _encode_object(value)


def _encode_object(value: object) -> dict[str, list[str | None]]:
    try:
        pickled = _to_text(cloudpickle.dumps(value))
    except Exception:  # An object's own pickling can raise anything.
        pickled = None
    return {"object": [repr(value), pickled]}


def _decode(item: object, objects: Objects) -> Any:
    if not isinstance(item, dict):
        return item
    ((tag, body),) = item.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](_decode(part, objects) for part in body)
    if tag == "dict":
        return {_decode(key, objects): _decode(part, objects) for key, part in body}
    if tag == "bytes":
        return base64.b64decode(body)
    if tag == "complex":
        return complex(*body)
    if tag in ("array", "scalar"):
        dtype, shape, data = body
        array = np.ndarray(shape, dtype, bytearray(base64.b64decode(data)))
        return array[()] if tag == "scalar" else array
    description, pickled = body
    if objects == "none":
        return None
    if objects == "pickle" and pickled is not None:
        return pickle.loads(base64.b64decode(pickled))
    remedy = "If you trust the dataset, pass allow_pickle=True."
    warnings.warn(
        "An info holds a Python object, which is given as its repr. "
        + ("It could not be pickled." if pickled is None else remedy),
        EnvWarning,
        stacklevel=2,
    )
    return description


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
