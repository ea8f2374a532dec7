"""`Spec`: how a batch was made, in a form that can be saved beside a checkpoint."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.error import Error as GymnasiumError

from jaxenvs.core.errors import UsageError, suggest
from jaxenvs.core.trees import is_traced
from jaxenvs.numerics.threefry import is_key

FORMAT_VERSION = 1
_FIELDS = ("format_version", "ids", "num_envs", "backends", "env_kwargs", "options")


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """The arguments of `make_vec`. `make_vec(spec, **overrides)` builds the batch again.

    Attributes:
        ids: each entry: an id with its version, or the `EnvSpec`, `Env` or factory in its place.
        num_envs: the copies of each entry.
        backends: the backend that each entry resolved to.
        env_kwargs: the keywords for each entry's env.
        options: the options of `make_vec` that were given.

    Examples:
        >>> import jaxenvs
        >>> text = jaxenvs.make_vec("Pendulum-v1", 2, g=9.0).spec.to_json()
        >>> Spec.from_json(text).env_kwargs
        ({'g': 9.0},)
    """

    ids: tuple[Any, ...]
    num_envs: tuple[int, ...]
    backends: tuple[str, ...]
    env_kwargs: tuple[Mapping[str, Any], ...]
    options: Mapping[str, Any]

    def to_json(self) -> str:
        """The spec as JSON text. What JSON cannot hold is refused by name."""
        document = {
            "format_version": FORMAT_VERSION,
            "ids": [encode_entry(entry) for entry in self.ids],
            "num_envs": list(self.num_envs),
            "backends": list(self.backends),
            "env_kwargs": [_encode(kwargs, "") for kwargs in self.env_kwargs],
            "options": _encode(self.options, ""),
        }
        return json.dumps(document, indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Spec":
        """Read what `to_json` wrote, in this release or an earlier one.

        Args:
            text: the JSON itself, not a path.
        """
        try:
            text = text.removeprefix("\ufeff") if isinstance(text, str) else text
            document = json.loads(text, object_pairs_hook=_decode)
        except UsageError:
            raise
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"The spec is not valid JSON ({error}). Pass the text that to_json wrote."
            ) from error
        _check_document(document)
        entries = {name: tuple(document[name]) for name in _FIELDS[1:5]}
        return cls(**entries, options=document["options"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and _same(vars(self), vars(other))


def encode_entry(entry: object) -> object:
    """One of a spec's `ids` as JSON can hold it, or an error that says why it cannot."""
    if isinstance(entry, str):
        return entry
    reason = ""
    if isinstance(entry, EnvSpec):
        try:
            return {"$env_spec": _encode(_fields_of(entry), "")}
        except UsageError as error:
            reason = f" {str(error).partition(', which')[0]}."
    raise UsageError(
        f"This batch was made from {entry!r}, which JSON cannot hold.{reason} Register the env "
        "under an id, and make the batch from that."
    )


def entry_point_name(creator: Any) -> Any:
    """A class or function as "module:name", if that would find it. Anything else as it is."""
    module, name = getattr(creator, "__module__", ""), getattr(creator, "__name__", "")
    is_found = callable(creator) and getattr(sys.modules.get(module), name, None) is creator
    return f"{module}:{name}" if is_found else creator


def _fields_of(spec: EnvSpec) -> dict[str, Any]:
    """`EnvSpec.to_json` would refuse a class and an array, and turn a tuple into a list."""
    fields = {one.name: getattr(spec, one.name) for one in dataclasses.fields(spec) if one.init}
    fields |= {name: entry_point_name(fields[name]) for name in fields if "entry_point" in name}
    return fields | {"additional_wrappers": [vars(one) for one in spec.additional_wrappers]}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, EnvSpec) and isinstance(b, EnvSpec):
        return _same(_fields_of(a), _fields_of(b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or bool(np.array_equal(a, b))


def _encode(value: Any, name: str) -> object:
    """Tuples, arrays and infinities get a tag, so that they come back as they were."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array) and not is_traced(value)
    if is_array and not is_key(value) and value.dtype.kind in "biuf":
        values = _encode(np.ravel(value).tolist(), name)
        return {"$array": values, "dtype": str(value.dtype), "shape": list(value.shape)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [_encode(item, name) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping) and all(isinstance(k, str) and k[:1] != "$" for k in value):
        return {k: _encode(v, f"{name}[{k!r}]" if name else k) for k, v in value.items()}
    raise UsageError(
        f"The option {name} is a {type(value).__name__}, which JSON cannot hold. Save the spec "
        "of a batch made without it, and pass it again: make_vec(spec, option=...)."
    )


def _decode(pairs: list[tuple[str, Any]]) -> object:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{max(names, key=names.count)!r} is given twice")
    if not any(name.startswith("$") for name in fields):
        return fields
    try:
        return _untag(fields)
    except (TypeError, ValueError, OverflowError, GymnasiumError) as error:
        raise UsageError(f"The spec's value {fields} cannot be read: {error}.") from None


def _untag(fields: dict[str, Any]) -> object:
    if fields.keys() == {"$float"}:
        return float(fields["$float"])
    if fields.keys() == {"$tuple"} and isinstance(fields["$tuple"], list):
        return tuple(fields["$tuple"])
    if fields.keys() == {"$env_spec"}:
        given = dict(fields["$env_spec"])
        wrappers = tuple(WrapperSpec(**one) for one in given.pop("additional_wrappers", ()))
        return EnvSpec(**given, additional_wrappers=wrappers)
    if fields.keys() != {"$array", "dtype", "shape"}:
        raise ValueError("it must be $float, or a $tuple list, or $array with dtype and shape")
    values, dtype = fields["$array"], np.dtype(fields["dtype"])
    kinds = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float)}.get(dtype.kind, ())
    if not all(type(value) in kinds for value in values):
        raise ValueError(f"{dtype} cannot hold all its values. Correct them, or the dtype")
    return np.array(values, dtype).reshape(fields["shape"])[()]


def _check_document(document: Any) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError("This is no jaxenvs spec: it needs a whole number as its format_version.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"The spec has format version {version}, and this jaxenvs reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxenvs."
        )
    for name in document:
        if name not in _FIELDS:
            raise UsageError(f"The spec has an unknown field {name!r}.{suggest(name, _FIELDS)}")
    for name, kind in zip(_FIELDS[1:5], (str, int, str, dict), strict=True):
        items = document.get(name)
        kinds = (kind, EnvSpec) if name == "ids" else (kind,)
        is_list = isinstance(items, list) and all(type(item) in kinds for item in items)
        if not is_list or len(items) != len(document["ids"]):
            raise UsageError(
                f"The spec's {name!r} must be a list with one {kind.__name__} for each id, "
                f"not {items!r}."
            )
    if not isinstance(document.get("options"), dict):
        raise UsageError("The spec's 'options' must be an object, such as {}.")
