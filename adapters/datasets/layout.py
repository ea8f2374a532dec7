"""How an `Info` lies in a Minari episode: as flat named columns, each with T+1 rows.

    k           the values of the key "k", zero where it is absent
    _k          where it is present
    k:shape     for a ragged key, each row's true shape
    d/k, d/_k   the key "k" of the nested dict "d". HDF5 reads these back nested; Arrow does not
    :name       what the runtime adds: see the constants below

Keys are percent-escaped where they could be mistaken for any of that.
"""

import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, strings
from jaxenvs.core.info.columns import Column, columns, from_columns

if TYPE_CHECKING:
    from minari import EpisodeData

FORMAT_VERSION = 1
METADATA_KEY = "jaxenvs"
SPILLED = ":spilled"  # Host info values that fitted no column, as text; "" where there are none.
TASK = ":task"  # In a mixed batch, the position of the episode's entry.
OBS_MASK = ":obs_mask"  # Followed by the path of the observation's leaf.
ACTION_MASK = ":action_mask"  # In a batch with masks, the actions that are legal on each row.
SHAPE = ":shape"

Columns = dict[str, np.ndarray]


def check_version(metadata: Mapping[str, Any]) -> None:
    """Refuse a dataset that a later release wrote in another layout."""
    version = metadata.get(METADATA_KEY, {}).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise UsageError(
            f"The dataset {metadata['dataset_id']} has format version {version}, and this "
            f"jaxenvs reads up to {FORMAT_VERSION}. Upgrade jaxenvs."
        )


def from_info(info: Info) -> Columns:
    """The stored columns of an `Info` of NumPy arrays. Strings are arrays of objects."""
    stored: Columns = {}
    for column in columns(info):
        name = "/".join(map(escape, column.path))
        stored[mask_name(name)] = np.asarray(column.mask)
        if column.kind == "text":
            stored[name] = _to_strings(column.values, column.path[-1])
        elif column.kind != "dict":
            stored[name], shapes = _numbers(column, info.shape)
            if shapes is not None:
                stored[name + SHAPE] = shapes
    return stored


def escape(key: str) -> str:
    """The name of a key's column."""
    special = r"[%/:\x00\ud800-\udfff]|^[_.]"
    return re.sub(special, lambda match: _percent(match[0]), key) or "%"


def _percent(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def _unescape(name: str) -> str:
    return "" if name == "%" else urllib.parse.unquote(name, errors="surrogatepass")


def _to_strings(codes: np.ndarray, key: str) -> np.ndarray:
    distinct, positions = np.unique(codes, return_inverse=True)
    texts = [strings.decode(code) for code in distinct.tolist()]
    for text in texts:
        if re.search(r"[\x00\ud800-\udfff]", text):
            raise UsageError(
                f"The info {key!r} is {text!r}, and Minari cannot store a NUL or a lone surrogate "
                "in a string. Escape it in the env."
            )
    return np.array(texts, object)[positions]


def _numbers(column: Column, lead: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
    values, shapes = column.values, column.shapes
    if values.dtype.type.__module__ != "numpy":  # Such as bfloat16, which float32 holds exactly.
        values = values.astype(np.float32)
    shape = values.shape[len(lead) :]
    if 0 in shape:  # Neither format holds an axis of size 0, so it is stored as ragged.
        if shapes is None:
            shapes = np.broadcast_to(np.int32(shape), (*lead, len(shape)))
        values = np.zeros(lead + tuple(max(size, 1) for size in shape), values.dtype)
    return values, shapes


def read_columns(episode: "EpisodeData", left_out: set[str] | None = None) -> Columns:
    """The columns of an episode, alike from either format, whoever wrote it.

    The names of infos that describe the whole episode, not its steps, are added to `left_out`.
    """
    rows = len(episode.rewards) + 1
    stored = dict(_flatten(episode.infos or {}, ""))
    for name, column in list(stored.items()):
        if column.shape[:1] not in ((rows,), (rows - 1,)):
            del stored[name]
            if left_out is not None:
                left_out.add(name)
        elif len(column) < rows:  # Some collectors store no info for the reset.
            blank = np.zeros((1, *column.shape[1:]), column.dtype)
            if column.dtype == object:
                blank[...] = ""
            stored[name] = np.concatenate([blank, column])
            stored.setdefault(mask_name(name), np.arange(rows) > 0)
    return stored


def mask_name(name: str) -> str:
    """The name of a column's mask."""
    parent, slash, last = name.rpartition("/")
    return f"{parent}{slash}_{last}"


def _flatten(infos: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, column in infos.items():
        if not isinstance(column, Mapping):
            column = _to_array(column)
            if column.ndim == 1 and column.size and all(isinstance(r, Mapping) for r in column):
                column = {key: [row[key] for row in column] for key in column[0]}  # As in Arrow.
        if isinstance(column, Mapping):
            yield from _flatten(column, f"{prefix}{name}/")
        elif column.dtype.kind in "OSU":
            texts = [_to_text(item) for item in column.flat]
            yield prefix + name, np.array(texts, object).reshape(column.shape)
        else:
            yield prefix + name, column


def _to_array(column: Any) -> np.ndarray:
    try:
        return np.asarray(column)
    except ValueError:  # Its rows differ in shape.
        return np.fromiter(column, object)


def _to_text(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return str(item.tolist() if isinstance(item, np.ndarray) else item)


def to_info(stored: Columns, rows: int, *, coded: bool = True) -> Info:
    """The `Info` that these columns hold. A column with no mask is present in every row.

    Unless `coded`, strings stay objects: JAX cannot hold them, but there may be any number.
    """
    return from_columns(_parse(stored, rows, coded, ()), np.zeros(rows, bool))


def _parse(stored: Columns, rows: int, coded: bool, parent: tuple[str, ...]) -> Iterator[Column]:
    own: Columns = {}
    nested: dict[str, Columns] = {}
    for name, column in stored.items():
        head, slash, rest = name.partition("/")
        if name.startswith(":"):
            continue
        if slash:
            nested.setdefault(head, {})[rest] = column
        else:
            own[name] = column

    def is_mask(name: str) -> bool:
        return name.startswith("_") and own[name].dtype == bool and own[name].ndim == 1

    masks = {name[1:]: own.pop(name) for name in list(own) if is_mask(name)}
    shapes = {name: own.pop(name + SHAPE) for name in masks if name in own and name + SHAPE in own}
    for name in {**own, **nested, **masks}:
        path = (*parent, _unescape(name) if name in masks else name)
        mask = masks.get(name, np.ones(rows, bool))
        if name not in own:
            yield Column(path, "dict", None, mask)
            yield from _parse(nested.get(name, {}), rows, coded, path)
        elif coded and own[name].dtype == object:
            codes = np.vectorize(strings.encode, otypes=[np.int32])(own[name])
            yield Column(path, "text", codes, mask)
        elif name in shapes:
            yield Column(path, "ragged", own[name], mask, shapes[name])
        else:
            yield Column(path, "array", own[name], mask)


def schema(stored: Columns, lead: int = 1) -> dict[str, str]:
    """Each column's dtype and the shape of one row, as text."""
    return {
        name: "str" if column.dtype == object else f"{column.dtype}{list(column.shape[lead:])}"
        for name, column in sorted(stored.items())
    }


def difference(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """The first column in which two schemas differ, for a message."""
    names = sorted(old.keys() | new.keys(), key=lambda name: (name.startswith("_"), name))
    name = next(name for name in names if old.get(name) != new.get(name))
    return f"{name!r} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
