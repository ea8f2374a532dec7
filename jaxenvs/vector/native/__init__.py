"""The native backend: `vmap`, reset strategies and sharding."""

from jaxenvs.vector.native.backend import NativeState, Origin, Slot

__all__ = ["NativeState", "Origin", "Slot"]  # Pickled states of release 0.1 name them here.
