"""The native envs, one a file. Each imports `jaxenvs.core` alone."""
