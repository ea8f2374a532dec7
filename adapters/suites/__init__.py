"""Envs of other JAX libraries, each as a `jaxenvs.Env`."""
