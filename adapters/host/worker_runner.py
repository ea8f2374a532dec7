from .runners import WorkerLostError  # noqa: F401
