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
from jaxenvs.core.info import Info, Ragged, Text, columns_of, strings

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


def to_columns(info: Info, prefix: str = "") -> Columns:
    """The columns of an `Info` of NumPy arrays. Strings are arrays of objects."""
    columns: Columns = {}
    for key, column in columns_of(info).items():
        name = escape(key)
        columns[f"{prefix}_{name}"] = np.asarray(info.mask[key])
        name = prefix + name
        if isinstance(column, Info):
            columns |= to_columns(column, f"{name}/")
        elif isinstance(column, Text):
            columns[name] = _to_strings(column.values, key)
        else:
            values, shapes = _numbers(column, info.shape)
            columns[name] = values
            if shapes is not None:
                columns[name + SHAPE] = shapes
    return columns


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


def _numbers(column: Any, lead: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
    values, shapes = (
        (column.values, column.shapes) if isinstance(column, Ragged) else (column, None)
    )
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
    columns = dict(_flatten(episode.infos or {}, ""))
    for name, column in list(columns.items()):
        if column.shape[:1] not in ((rows,), (rows - 1,)):
            del columns[name]
            if left_out is not None:
                left_out.add(name)
        elif len(column) < rows:  # Some collectors store no info for the reset.
            blank = np.zeros((1, *column.shape[1:]), column.dtype)
            if column.dtype == object:
                blank[...] = ""
            columns[name] = np.concatenate([blank, column])
            columns.setdefault(mask_name(name), np.arange(rows) > 0)
    return columns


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


def from_columns(columns: Columns, rows: int, *, coded: bool = True) -> Info:
    """The `Info` that these columns hold. A column with no mask is present in every row.

    Unless `coded`, strings stay objects: JAX cannot hold them, but there may be any number.
    """
    own: Columns = {}
    nested: dict[str, Columns] = {}
    for name, column in columns.items():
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
    values: dict[str, Any] = {}
    mask = {}
    for name in {**own, **nested, **masks}:
        key = _unescape(name) if name in masks else name
        mask[key] = masks.get(name, np.ones(rows, bool))
        if name not in own:
            values[key] = from_columns(nested.get(name, {}), rows, coded=coded)
        elif coded and own[name].dtype == object:
            values[key] = Text(np.vectorize(strings.encode, otypes=[np.int32])(own[name]))
        else:
            values[key] = Ragged(own[name], shapes[name]) if name in shapes else own[name]
    return Info(values, mask, np.zeros(rows, bool))


def schema(columns: Columns, lead: int = 1) -> dict[str, str]:
    """Each column's dtype and the shape of one row, as words."""
    return {
        name: "str" if column.dtype == object else f"{column.dtype}{list(column.shape[lead:])}"
        for name, column in sorted(columns.items())
    }


def difference(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Words for the first column in which two schemas differ."""
    names = sorted(old.keys() | new.keys(), key=lambda name: (name.startswith("_"), name))
    name = next(name for name in names if old.get(name) != new.get(name))
    return f"{name!r} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
