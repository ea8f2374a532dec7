"""Saying what cannot go into a kernel, and where the user wrote it."""

import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxenvs.core.errors import UsageError

_JAX, _JAXENVS = (
    f"{root}{os.sep}" for root in (Path(jax.__file__).parent, Path(__file__).parents[2])
)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "stdlib"))


class Site(NamedTuple):
    """An operation's name, and JAX's traceback of it."""

    operation: str
    calls: Any = None

    def line(self) -> str:
        """The user's line, in brackets after a space. With no traceback, the current one."""
        if self.calls is None:
            return _line((f.filename, f.lineno) for f in reversed(traceback.extract_stack()))
        return _line((frame.file_name, frame.line_num) for frame in self.calls.frames)


def is_jax(path: str) -> bool:
    """Whether a file is part of JAX."""
    return path.startswith(_JAX)


def _line(frames: Iterable[tuple[str, int | None]]) -> str:
    # A line inside flax or the like helps only if the user's own files are installed too.
    outside = [(path, line) for path, line in frames if not path.startswith((_JAX, _JAXENVS))]
    own = [(path, line) for path, line in outside if not path.startswith(_INSTALLED)]
    return "".join(f" ({path}, line {line})" for path, line in (own or outside)[:1])


class Refusal(UsageError):
    """Something that `fused=True` cannot serve."""

    @classmethod
    def at(cls, site: Site, why: str, remedy: str = "") -> "Refusal":
        """The error for an operation. `why` follows its name."""
        remedy = f"{remedy}, or leave out" if remedy else "Leave out"
        return cls(
            f"fused=True cannot run {site.operation}{site.line()}: {why}. {remedy} fused=True."
        )


class MixesEnvs(Refusal):
    """One env's result depends on another's state."""
