"""Compiled loops over any `VecEnv`."""
