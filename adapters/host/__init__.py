"""Envs that run outside XLA: the callback bridge, the info schema and the worker pool.

It knows no env library. Workers load `shipping.LIGHT_MODULES`, so those import neither JAX nor
`jaxenvs`.
"""
