from .callback import Bridge  # noqa: F401
