"""Write docs/api.md from the docstrings. `make docs` runs this."""

import dataclasses
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

MODULES = [
    "jaxenvs",
    "jaxenvs.wrappers",
    "jaxenvs.her",
    "jaxenvs.adapters",
    "jaxenvs.envs.classic",
    "jaxenvs.envs.toy_text",
    "jaxenvs.envs.goal",
]
MADE_FOR_YOU = ("BufferState", "Evaluation", "Info")  # Their constructors are private.


def signature(obj: Any) -> str:
    """The parameters and their defaults, without annotations."""
    if isinstance(obj, property) or obj.__name__ in MADE_FOR_YOU:
        return ""
    if inspect.isclass(obj) and issubclass(obj, BaseException | int):
        return ""
    parameters = inspect.signature(obj).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace(repr(dataclasses.MISSING), "...")


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The documented methods and properties that a class introduces."""
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    public_bases = [base for base in cls.__mro__[1:] if not base.__name__.startswith("_")]
    for name in dir(cls):
        member = getattr(cls, name)
        is_ours = getattr(getattr(member, "fget", member), "__module__", "") or ""
        is_new = name not in fields and not any(hasattr(base, name) for base in public_bases)
        is_public = not name.startswith(("_", "tree_")) and is_ours.startswith("jaxenvs")
        if (
            is_public
            and is_new
            and isinstance(member, property | FunctionType | MethodType)
            and member.__doc__
        ):
            yield name, member


def entries() -> Iterator[tuple[str, str, Any]]:
    """Each public module, name and object."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            obj = getattr(module, name)
            if not inspect.ismodule(obj):
                yield module.__name__, name, obj
            for attribute, member in members(obj) if inspect.isclass(obj) else ():
                yield module.__name__, f"{name}.{attribute}", member


def as_markdown(docstring: str) -> str:
    """Sections become lists, and examples become code blocks."""
    blocks = []
    for block in docstring.split("\n\n"):
        heading, _, body = block.partition("\n")
        if block.startswith(">>>"):
            blocks.append(f"```pycon\n{block}\n```")
        elif heading in ("Args:", "Attributes:", "Raises:", "Returns:"):
            items = body.replace("\n        ", " ").splitlines()
            pairs = (item.strip().partition(": ") for item in items)
            listing = "\n".join(f"- `{name}`: {text}" for name, _, text in pairs)
            blocks.append(
                f"{heading} {body.strip()}" if heading == "Returns:" else f"{heading}\n\n{listing}"
            )
        else:
            blocks.append(block)
    return "\n\n".join(blocks)


def reference() -> str:
    """The whole page."""
    parts = [
        "# API reference",
        "Built from the docstrings by `make docs`. Whatever is not listed here is private. "
        "A default shown as `...` is given in the text below it.",
    ]
    for module, name, obj in entries():
        if f"## `{module}`" not in parts:
            parts.append(f"## `{module}`")
        parts.append(f"{'####' if '.' in name else '###'} `{name}{signature(obj)}`")
        parts.append(as_markdown(inspect.cleandoc(obj.__doc__)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference())
