"""State that all copies of an env in a process share: in their class, or in its module.

Each worker has a copy of its own, so with such state the results depend on where the envs run.
"""

import pickle
import random
import sys
from typing import Any

import numpy as np

from ..host.stepping import notify
from .sources import core_of

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def snapshot(env: Any) -> dict[str, bytes]:
    """The generators and counters there, by name."""
    cls = type(core_of(env))
    found = {f"{cls.__name__}.{name}": value for name, value in vars(cls).items()}
    counters = {name: value for name, value in found.items() if type(value) is int}
    # A class that came by cloudpickle has its globals in its methods alone.
    methods = (getattr(cls, name, None) for name in ("reset", "step"))
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    for names in (module, *(getattr(method, "__globals__", {}) for method in methods)):
        found |= names
    generators = {name: value for name, value in found.items() if type(value) in _GENERATORS}
    return {name: pickle.dumps(value) for name, value in (counters | generators).items()}


def warn_of_changes(env: Any, before: dict[str, bytes]) -> None:
    """Say so if playing the env has moved any."""
    if moved := [name for name, value in snapshot(env).items() if before.get(name, value) != value]:
        notify(
            f"Its copies share {' and '.join(moved)}, which playing changes. So the key does not "
            "decide the results, and they depend on workers=. Keep such state in the instance, "
            "and draw from self.np_random."
        )
