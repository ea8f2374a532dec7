from .muting import log_paths, parts_of, preserved, silence  # noqa: F401
