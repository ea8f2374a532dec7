"""Running a kernel's text on the CPU, env after env. It shows the meaning, not the speed."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxenvs.core.errors import Error, UsageError
from jaxenvs.fused.emit import KERNEL_NAME


def launcher(source: str, threads: int) -> Callable[[Any, Sequence[Any]], None]:
    """A function of XLA's context and the kernel's buffers."""
    kernel = _compile(source)

    def launch(context: Any, buffers: Sequence[Any]) -> None:
        kernel(*(ctypes.c_void_p(np.asarray(buffer).ctypes.data) for buffer in buffers))

    return launch


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> Any:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        raise UsageError(
            f"On a CPU, fused=True needs a C compiler, and there is no {compiler[0]!r}. Install "
            "gcc or clang, name one in the variable CC, or leave out fused=True."
        )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [*compiler, "-O1", "-shared", "-fPIC", "-xc", "-", "-lm", "-o", str(library)]
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        if done.returncode:
            raise Error(f"{compiler[0]} did not compile a fused kernel:\n{done.stderr[:2000]}")
        return ctypes.CDLL(str(library))[KERNEL_NAME]
