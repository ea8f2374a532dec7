"""A host batch's spilled infos, as JSON text in the rows whose `Info` carries their id.

Data keeps its types, and needs no pickle. Any other object is stored as a pickle and a repr, and
the pickle is loaded only when the reader asks, since loading one can run code.
"""

import base64
import collections
import json
import pickle
import warnings
from typing import Any, Literal

import cloudpickle
import jax
import numpy as np

from jaxenvs.core.backend import Spill
from jaxenvs.core.errors import EnvWarning
from jaxenvs.core.info import Info, spill_ids_of
from jaxenvs.core.vec_env import VecEnv, layers

from .episodes import HostTransition

Objects = Literal["pickle", "repr", "none"]  # What a stored object is read as.
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def spilled_columns(
    envs: VecEnv, traj: HostTransition, is_recorded: np.ndarray
) -> tuple[np.ndarray, np.ndarray, str]:
    """The spills of a chunk's resets and of its steps as text `[T, N]`, and any warning.

    Args:
        envs: the batch that ran the chunk.
        traj: the chunk.
        is_recorded: for each row, whether the recording has a start of an episode before it.
    """
    kept: dict[tuple[int, int, int], list[Spill]] = collections.defaultdict(list)
    for spill in layers(envs)[-1].spills():  # type: ignore[attr-defined]
        kept[spill.env, spill.id, spill.step].append(spill)
    lost: list[int] = []

    def column(info: Info, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        texts, ids = np.full(rows.shape, "", object), spill_ids_of(info)
        for time, env in np.argwhere(rows & (ids != 0)).tolist() if ids is not None else ():
            spills = kept.get((env, ids[time, env], steps[time, env]))
            if spills and is_recorded[time, env]:
                pairs = [(list(one.path), one.value()) for one in spills]
                texts[time, env] = json.dumps(_encode(pairs))
            else:
                lost.append(env)
        return texts

    resets = column(traj.reset_info, traj.valid & traj.first, np.zeros_like(traj.episode_length))
    steps = column(traj.info, traj.valid, traj.episode_length)
    warning = ""
    if lost:
        warning = (
            f"The spilled infos of {len(lost)} steps, such as one of env {lost[0]}, match no "
            "recorded step and were left out: the batch has dropped them, or the recording began "
            "in their episode. Add chunks sooner, or give the keys columns with info_spec=."
        )
    return resets, steps, warning


def loads(text: str, objects: Objects) -> Any:
    """One row's spills, as pairs of a path and a value."""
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
