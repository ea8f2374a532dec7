"""Envs that run outside XLA: the callback bridge, the info schema and the worker pool."""
