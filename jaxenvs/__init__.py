"""A JAX-native runtime for reinforcement-learning environments."""

import pkgutil

import lazy_loader

# In a source checkout, `jaxenvs.adapters` lives in a folder of its own.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.3.0.dev0"

# Names are imported on first use, so that a worker process can import this package without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
