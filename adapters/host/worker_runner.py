from .worker_process import WorkerLostError  # noqa: F401
