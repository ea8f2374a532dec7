from .probe_env import counts_in  # noqa: F401
