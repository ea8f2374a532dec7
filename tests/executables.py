"""Freeing compiled programs before they use up the process's memory maps.

XLA maps memory for each program that it loads, and crashes once Linux allows no more than its
65,530 maps.
"""

import gc
from pathlib import Path

import jax

_MAPS = Path("/proc/self/maps")


def free():
    jax.clear_caches()
    gc.collect()  # A batch and its compiled functions refer to each other.


def free_if_many():
    """Until then, tests share what JAX has traced and compiled."""
    if not _MAPS.exists() or _MAPS.read_bytes().count(b"\n") > 10_000:
        free()
