"""Keeping a probe env out of what the user records."""

import builtins
import contextlib
import functools
import io
import os
import stat
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium

from ..host.stepper import notify

_MOST_PARTS = 1_000
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType)


def parts_of(env: object) -> list[Any]:
    """An env, and the objects that its attributes lead to, nearest first."""
    parts, seen = [env], {id(env)}
    for part in parts:
        for value in attributes_of(part).values():
            is_part = attributes_of(value) or isinstance(value, io.IOBase)
            if is_part and id(value) not in seen and len(parts) < _MOST_PARTS:
                seen.add(id(value))
                parts.append(value)
    return parts


def attributes_of(value: object) -> dict[str, Any]:
    """An instance's own attributes. A class, a module or a function has none here."""
    has_own = type(value).__dictoffset__ and not issubclass(type(value), _SHARED)
    return getattr(value, "__dict__", {}) if has_own else {}


def _logs_of(env: object) -> list[Any]:
    """The files that an env holds open to write or append to, as `Monitor` does."""
    return [part for part in parts_of(env) if isinstance(part, io.IOBase) and _is_log(part)]


def _is_log(file: Any) -> bool:
    try:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        is_written = not file.readable() or "a" in getattr(file, "mode", "")
        return is_regular and is_written and isinstance(file.name, str | os.PathLike)
    except (AttributeError, OSError, ValueError):  # It is closed, or in memory.
        return False


def log_paths(env: object) -> tuple[str, ...]:
    """The paths of the files that an env holds open to write to, but for the standard streams."""
    return tuple(os.path.abspath(file.name) for file in _logs_of(env) if file.fileno() > 2)


def muter(env: object) -> Callable[[], Any]:
    """Switch an env's recorders off, and give a context in which its calls add to no log."""
    for part in parts_of(env):
        if isinstance(part, gymnasium.wrappers.RecordVideo):
            part.episode_trigger = part.step_trigger = None
        elif type(part).__module__ == "crafter.recorder" and hasattr(type(part), "_save"):
            part._save = lambda: None
    return functools.partial(_muted, _logs_of(env))


def silence(env: Any) -> Any:
    """The same env, muted for good."""
    muted = muter(env)
    if log_paths(env) or isinstance(env, gymnasium.Wrapper):
        for name in ("reset", "step", "close"):
            with contextlib.suppress(AttributeError):  # An old env has no `close`.
                setattr(env, name, muted()(getattr(env, name)))
    return env


@contextlib.contextmanager
def _muted(logs: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for file in logs:
            if not file.closed:
                stack.enter_context(_diverted(file))
        stack.enter_context(_without_appends())
        yield


@contextlib.contextmanager
def _diverted(file: Any) -> Iterator[None]:
    """Only for a while, since the real envs may share the file."""
    file.flush()
    with open(os.devnull, "r+b") as nowhere, open(os.dup(file.fileno()), "wb") as original:
        os.dup2(nowhere.fileno(), file.fileno(), inheritable=False)
        try:
            yield
        finally:
            if not file.closed:
                file.flush()
                os.dup2(original.fileno(), file.fileno(), inheritable=file.fileno() <= 2)


_patching = threading.RLock()


@contextlib.contextmanager
def _without_appends() -> Iterator[None]:
    """Drop what this thread appends to a file. One that is written whole may be needed.

    Only replacing `open` can do this. An audit hook cannot redirect a file, or be removed.
    """
    thread: int | None = threading.get_ident()
    written = []

    def watched(real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and isinstance(file, str | os.PathLike)
        if is_ours and "opener" not in kwargs:
            if "a" in mode and "+" not in mode:
                file = os.devnull
            elif {*mode} & {*"wxa"}:
                written.append(file)
        return real(file, mode, *args, **kwargs)

    with _patching:
        originals = builtins.open, io.open
        builtins.open, io.open = (functools.partial(watched, real) for real in originals)
        try:
            yield
        finally:
            builtins.open, io.open = originals
            thread = None  # A module that was imported meanwhile may have kept our `open`.
    for folder in {os.path.dirname(os.path.abspath(one)) for one in written if os.path.isfile(one)}:
        notify(
            f"The probe env that make_vec plays, to learn the infos, wrote files in {folder}. "
            "To play none, pass probe_steps=0, and name the infos in info_spec."
        )


@contextlib.contextmanager
def preserved(paths: Iterable[str]) -> Iterator[None]:
    """Undo it if the block empties these files, as opening a `Monitor`'s again does."""
    contents = {path: path.read_bytes() for path in map(Path, paths) if path.is_file()}
    try:
        yield
    finally:
        for path, content in contents.items():
            if path.is_file() and not path.read_bytes().startswith(content):
                path.write_bytes(content)
