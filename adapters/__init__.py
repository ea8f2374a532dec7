"""Bridges to other libraries. Each is imported, with its library, on first use."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .from_brax import from_brax
    from .from_crafter import make_crafter
    from .from_gymnax import from_gymnax
    from .from_jumanji import from_jumanji
    from .from_minari import from_minari, read_info_columns, read_info_dicts
    from .to_gymnasium import to_gymnasium
    from .to_gymnasium_vector import to_gymnasium_vector
    from .to_minari import MinariWriter
    from .to_sb3 import to_sb3

__all__ = [
    "MinariWriter",
    "from_brax",
    "from_gymnax",
    "from_jumanji",
    "from_minari",
    "make_crafter",
    "read_info_columns",
    "read_info_dicts",
    "to_gymnasium",
    "to_gymnasium_vector",
    "to_sb3",
]
# Every other name lives in the module of that name.
_MODULES = {
    "MinariWriter": "to_minari",
    "make_crafter": "from_crafter",
    "read_info_columns": "from_minari",
    "read_info_dicts": "from_minari",
}


class _Adapters(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"jaxenvs.adapters has no {name!r}. It has {', '.join(__all__)}.")
        return getattr(importlib.import_module(f".{_MODULES.get(name, name)}", __name__), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `to_sb3` would otherwise hide the function `to_sb3`.
        if name not in __all__ or not isinstance(value, ModuleType):
            super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        # A factory that names this module goes to workers, and cloudpickle knows only plain ones.
        return importlib.import_module, (self.__name__,)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Adapters
