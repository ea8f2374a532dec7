"""Compiled loops over any `VecEnv`. They import `jaxenvs.core` alone."""
