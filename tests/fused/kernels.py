"""Seeing the text of the kernels that a test builds."""

import contextlib
from unittest import mock

from jaxenvs.fused.launch import cpu

ARCHITECTURES = ("sm_80", "sm_90")


@contextlib.contextmanager
def sources():
    """A list that has, once the block ends, each kernel that was built in it."""
    texts = []
    with mock.patch.object(cpu, "launcher", wraps=cpu.launcher) as launcher:
        yield texts
    texts += [call.args[0] for call in launcher.call_args_list]
