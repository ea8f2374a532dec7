from .sources import access  # noqa: F401
