"""A JAX-native runtime for reinforcement-learning environments."""

import pkgutil
import sys
import types

import lazy_loader

from jaxenvs import core, moved, vector  # noqa: F401

# In a source checkout, `jaxenvs.adapters` lives in a folder of its own.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"

# Names are imported on first use, so that a worker process can import this package without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# The rest goes with `moved.py`, which serves only packages that are already loaded.
_unloaded = {name: types.ModuleType(name) for name in ("jaxenvs.her", "jaxenvs.wrappers")}
sys.modules.update(_unloaded)
moved.keep_importable(__name__)
del sys.modules["jaxenvs.her"], sys.modules["jaxenvs.wrappers"]
