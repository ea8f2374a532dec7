"""Speed trick: keep Python's state for XLA's threads between callbacks.

A thread that Python did not start gets a new state, with a freshly mapped stack, whenever it takes
the GIL, and loses it on letting go. That costs more than all the rest of an empty callback.
"""

import ctypes
import threading

_this_thread = threading.local()


def keep_thread_state() -> None:
    """Call it in a callback. The state, a few kilobytes, then lasts as long as the process."""
    if not hasattr(_this_thread, "is_kept"):
        _this_thread.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()  # Never released, so the state's count stays above 0.
