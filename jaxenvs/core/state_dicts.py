"""Checkpoint format 3: nested dicts of NumPy arrays, which any serialiser can hold.

Beside the arrays, named by their paths, lie `format_version` and `settings`: JSON text that says
what they belong to. Format 2 had other fields: see `old_formats`. Format 1 was the raw pytree.
"""

import enum
import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from jaxenvs.core import VERSION, trees
from jaxenvs.core.conform import as_array
from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import describe, with_axes
from jaxenvs.numerics import jaxprs
from jaxenvs.numerics.threefry import is_key

StateDict: TypeAlias = dict[str, Any]
Settings: TypeAlias = dict[str, str]  # Words for each value, by a name that a message can use.

FORMAT_VERSION = 3
_SETTINGS_BLOCK = 4096  # Padded to this, so that Orbax finds the shape it expects.
_MOST_DIFFERENCES = 4


def in_words(tree: PyTree) -> str:
    """A tree's numbers and strings as a setting: a few as they are, and many by a checksum."""
    words: list[str] = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        words += [f"{key.key}:" for key in path[-1:] if isinstance(key, jax.tree_util.DictKey)]
        if isinstance(leaf, enum.Enum):
            words.append(leaf.name)
            continue
        array = np.asarray(as_array(jax.random.key_data(leaf) if is_key(leaf) else leaf))
        if array.dtype.kind in "SU":
            words += map(str, array.flat)
        elif array.dtype.kind in "iu" and np.abs(array.astype(float)).max(initial=0) >= 1e7:
            words += (
                map(str, array.flat)
                if array.size <= 8
                else [_checksum(array.astype("<i8").tobytes())]
            )
        elif array.dtype != object:
            with np.errstate(over="ignore"):  # As float32, so that 1, 1.0 and x64's 1.0 are equal.
                numbers = array.real.astype("<f4").ravel() + np.float32(0)
            words += (
                map("{:.7g}".format, numbers) if numbers.size <= 8 else [_checksum(numbers.data)]
            )
    text = ", ".join(words) or "None"
    return text if len(words) <= 8 else _checksum(text.encode())


def function_setting(name: str, fn: Callable[..., PyTree], *examples: PyTree) -> Settings:
    """What a function computes, with the arrays that it reads.

    Another JAX or device may trace it differently. The name says which did, so then it is skipped.
    """
    with jax.set_mesh(None):
        traced = jax.make_jaxpr(lambda *args: fn(*args))(*with_axes(examples))
    where = f"JAX {jax.__version__}, jaxenvs {VERSION}, {jax.default_backend()}"
    return {f"{name} ({where})": f"a function with the checksum {jaxprs.checksum(traced, ()):08x}"}


def _checksum(data: bytes | memoryview) -> str:
    return f"values with the checksum {zlib.crc32(data):08x}"


def check_concrete(tree: PyTree, method: str) -> None:
    """Refuse a call under a transformation."""
    advice = " and vmap: it takes the stacked states of vmapped runs as they are"
    trees.check_concrete(tree, method, advice)


def write(kind: str, settings: Settings, tree: Mapping[str, PyTree]) -> StateDict:
    """The state dict of concrete, unsharded arrays. JAX's are copied, so they can be donated."""
    arrays = {
        path: leaf
        if isinstance(leaf, np.ndarray)
        else np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in _by_path(tree).items()
        if leaf.size  # Orbax refuses an empty array.
    }
    text = json.dumps({"kind": kind, **settings})
    text += " " * (-len(text) % _SETTINGS_BLOCK)
    return {
        "format_version": np.array(FORMAT_VERSION, np.int32),
        "settings": np.array(bytearray(text, "ascii"), np.uint8),
        **traverse_util.unflatten_dict(arrays),
    }


def version_of(saved: Mapping[str, Any]) -> int:
    """The format of a state dict."""
    return np.asarray(saved["format_version"]).tolist()


def read_settings(saved: object, kind: str) -> Settings:
    """The settings of a state dict that this release can read."""
    if not isinstance(saved, Mapping) or not {"format_version", "settings"} <= saved.keys():
        found = f" with the keys {list(saved)}" if isinstance(saved, Mapping) else ""
        raise UsageError(
            f"load_state_dict takes what state_dict gave, not a {type(saved).__name__}{found}. "
            "If you saved it inside a larger dict, pass that entry. A raw state needs no loading: "
            "restore it into a fresh one, and use it as it is."
        )
    check_concrete(saved, "load_state_dict")
    if (version := version_of(saved)) not in (2, FORMAT_VERSION):
        raise UsageError(
            f"The checkpoint has format version {version}, and this jaxenvs reads 2 to "
            f"{FORMAT_VERSION}. If it is newer, upgrade jaxenvs."
        )
    try:
        settings = json.loads(np.asarray(saved["settings"], np.uint8).tobytes())
    except (TypeError, ValueError):
        raise UsageError("The checkpoint's settings are damaged. Load another copy.") from None
    if settings["kind"] != kind:
        raise UsageError(f"This is the checkpoint of a {settings['kind']}, not of a {kind}.")
    return settings


def check_settings(saved: Settings, own: Settings, owner: str, remedy: str) -> None:
    """Refuse if a setting that both sides have differs."""
    differences = [
        f"{name} was {saved[name]}, and is now {value}"
        for name, value in own.items()
        if saved.get(name, value) != value
    ]
    _refuse(differences, owner, remedy)


def read(
    saved: StateDict, like: Mapping[str, PyTree], owner: str, remedy: str
) -> tuple[PyTree, tuple[int, ...]]:
    """The saved arrays, not copied, in the tree of `like`, and any leading axes that they add."""
    found = traverse_util.flatten_dict({name: saved[name] for name in like if name in saved})
    found = {path: np.asarray(leaf) for path, leaf in found.items()}
    leaves = _by_path(like)
    stored = {
        path: jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        for path, leaf in leaves.items()
        if leaf.size
    }
    extra = (found[path].shape[: -stored[path].ndim or None] for path in stored if path in found)
    axes = min(extra, key=len, default=())
    forms = jax.tree.map(describe, (found, with_axes(stored, *axes)))
    differences = [
        f"{'.'.join(path)} was {forms[0].get(path, 'absent')}, "
        f"and is now {forms[1].get(path, 'absent')}"
        for path in stored | found
        if forms[0].get(path) != forms[1].get(path)
    ]
    _refuse(differences, owner, remedy)

    def restore(path: tuple[str, ...], leaf: Any) -> Any:
        if not leaf.size:
            return jax.numpy.zeros(axes + leaf.shape, leaf.dtype)
        return (
            jax.random.wrap_key_data(found[path], dtype=leaf.dtype) if is_key(leaf) else found[path]
        )

    return jax.tree.unflatten(jax.tree.structure(like), map(restore, leaves, leaves.values())), axes


def _refuse(differences: list[str], owner: str, remedy: str) -> None:
    if differences:
        more = len(differences) - _MOST_DIFFERENCES
        listing = "; ".join(differences[:_MOST_DIFFERENCES] + [f"and {more} more"] * (more > 0))
        raise UsageError(f"The checkpoint does not match {owner}: {listing}. {remedy}")


def _by_path(tree: PyTree) -> dict[tuple[str, ...], Any]:
    return {names_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def names_of(path: Sequence[object]) -> tuple[str, ...]:
    """The keys under which a state dict holds what a pytree has at `path`."""
    return tuple(map(_name, path))


def _name(key: object) -> str:
    """A step of a path. Orbax joins them with dots into file names, so users' keys are escaped."""
    name = jax.tree_util.keystr((key,), simple=True)
    return re.sub(r"[^\w-]", lambda match: f"%{ord(match[0]):x}%", name, flags=re.ASCII) or "%"
