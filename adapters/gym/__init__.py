"""Gymnasium envs, and envs with Gym's old API, as a host backend.

Workers load `building.LIGHT_MODULES`, so those import neither JAX nor `jaxenvs`.
"""
