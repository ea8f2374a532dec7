"""Making a suite's env from the keywords that came with its id."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from jaxenvs.core.errors import UsageError, suggest

Made = TypeVar("Made")


def keywords_of(kind: type) -> set[str]:
    """Those that a class names, and those of the bases that its `**kwargs` can reach."""
    names: set[str] = set()
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            found = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names |= {p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            if all(p.kind != p.VAR_KEYWORD for p in found):
                break
    return names


def field_names(params: Any) -> set[str]:
    """Of a dataclass."""
    return {field.name for field in dataclasses.fields(params)}


def check_keywords(env_id: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that nothing would read."""
    for name in given:
        if name not in known:
            raise UsageError(
                f"{env_id} has no keyword {name!r}.{suggest(name, known)} "
                f"Its keywords: {sorted(known)}."
            )


def construct(env_id: str, make: Callable[..., Made], keywords: Mapping[str, Any]) -> Made:
    """`make(**keywords)`, or an error in our words if the suite refuses them."""
    try:
        return make(**keywords)
    except UsageError:
        raise
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        refusal = error
    if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(refusal)):
        # A class may pass others on to an env inside it, so these need not be all.
        known = _keywords_of_default(make) - {unknown[1]}
        raise UsageError(
            f"{env_id} has no keyword {unknown[1]!r}.{suggest(unknown[1], known)} Its class "
            f"names {sorted(known)}."
        ) from None
    given = f" with {', '.join(keywords)}" if keywords else ""
    raise UsageError(f"Its suite cannot make {env_id}{given}: {refusal!r}") from refusal


def _keywords_of_default(make: Callable[..., object]) -> set[str]:
    """Most suites show an id's class only by making one."""
    try:
        return keywords_of(type(make()))
    except TypeError:  # Some keywords are required.
        return set()


def needs_download(env_id: str, remedy: str) -> UsageError:
    """The refusal of an id whose suite would fetch files."""
    return UsageError(f"{env_id} needs files that its suite downloads, which no id does. {remedy}")
