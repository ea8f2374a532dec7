from .callback import _keep_thread_state as keep_thread_state  # noqa: F401
