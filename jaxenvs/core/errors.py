"""The errors and warnings that jaxenvs raises, and helpers that word them."""

import difflib
import importlib
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class Error(Exception):
    """The base class of every jaxenvs error."""


class UsageError(Error, ValueError, TypeError):
    """An argument or a call that cannot work. Catch it as a `ValueError` or a `TypeError` too."""


class EnvError(Error):
    """An env breaks the contract, or a host env raised, died or hung."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""


class FaultError(Error):
    """Some envs met bad actions or gave non-finite values.

    Attributes:
        faults: each env's `Fault` flags.
        result: what `rollout` or `evaluate` would have returned, or None.
    """

    def __init__(self, message: str, faults: Any = None, result: Any = None) -> None:
        super().__init__(message)
        self.faults = faults
        self.result = result


class EnvWarning(UserWarning):
    """The run goes on, but something needs attention."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choices, with a leading space, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=2)
    if not near:
        return ""
    return f" Did you mean {' or '.join(repr(by_lower_case[match]) for match in near)}?"


def whole_number(name: str, value: Any, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """`value` as an int, or an error that names the argument."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= value <= maximum:
        raise UsageError(f"{name} must be an int from {minimum} to {maximum:,}, not {value!r}.")
    return int(value)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Install the extra jaxenvs[{extra}]: in a clone, pip install '.[{extra}]'."
        ) from error
