"""Envs that run outside XLA: the callback bridge, the info schema and the worker pool.

Workers load the modules in `worker.LIGHT_MODULES`, so those import neither JAX nor `jaxenvs`.
"""
