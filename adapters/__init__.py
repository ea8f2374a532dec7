"""Bridges to other libraries. Each is imported, with its library, on first use."""

import pkgutil
from typing import TYPE_CHECKING

from jaxenvs import moved

if TYPE_CHECKING:
    from .datasets.reader import from_minari, read_info_columns, read_info_dicts
    from .datasets.writer import MinariWriter
    from .exports.gymnasium_env import to_gymnasium
    from .exports.gymnasium_vector import to_gymnasium_vector
    from .exports.pettingzoo import to_pettingzoo
    from .exports.sb3 import to_sb3
    from .gym.crafter_env import make_crafter
    from .host.backend import CallbackBackend
    from .host.protocol import HostEnvs, HostResults
    from .suites.brax import from_brax
    from .suites.gymnax import from_gymnax
    from .suites.jaxmarl import from_jaxmarl
    from .suites.jumanji import from_jumanji
    from .suites.navix import from_navix
    from .suites.pgx import from_pgx
    from .suites.xminigrid import from_xminigrid

_MODULES = {
    "CallbackBackend": "host.backend",
    "HostEnvs": "host.protocol",
    "HostResults": "host.protocol",
    "MinariWriter": "datasets.writer",
    "from_brax": "suites.brax",
    "from_gymnax": "suites.gymnax",
    "from_jaxmarl": "suites.jaxmarl",
    "from_jumanji": "suites.jumanji",
    "from_minari": "datasets.reader",
    "from_navix": "suites.navix",
    "from_pgx": "suites.pgx",
    "from_xminigrid": "suites.xminigrid",
    "make_crafter": "gym.crafter_env",
    "read_info_columns": "datasets.reader",
    "read_info_dicts": "datasets.reader",
    "to_gymnasium": "exports.gymnasium_env",
    "to_gymnasium_vector": "exports.gymnasium_vector",
    "to_pettingzoo": "exports.pettingzoo",
    "to_sb3": "exports.sb3",
}
__all__ = [
    "CallbackBackend",
    "HostEnvs",
    "HostResults",
    "MinariWriter",
    "from_brax",
    "from_gymnax",
    "from_jaxmarl",
    "from_jumanji",
    "from_minari",
    "from_navix",
    "from_pgx",
    "from_xminigrid",
    "make_crafter",
    "read_info_columns",
    "read_info_dicts",
    "to_gymnasium",
    "to_gymnasium_vector",
    "to_pettingzoo",
    "to_sb3",
]

if not TYPE_CHECKING:  # A checker would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"jaxenvs.adapters has no {name!r}. It has {', '.join(__all__)}.")
        return pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")

    def __dir__() -> list[str]:
        return __all__


moved.keep_importable(__name__)
