"""The native backend: `vmap`, reset strategies and sharding."""
