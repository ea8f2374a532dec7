from .probe_env import ProbeEnv as SpareEnv  # noqa: F401
