"""The native envs, one a file."""
