"""Hindsight experience replay (Andrychowicz et al. 2017), inside `jit`."""

from jaxenvs.her.buffer import Buffer, BufferState
from jaxenvs.her.relabeling import relabel

__all__ = ["Buffer", "BufferState", "relabel"]
