from .probe_env import shared_state as snapshot, warn_of_changes  # noqa: F401, I001  # fmt: skip
