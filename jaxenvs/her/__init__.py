"""Hindsight experience replay (Andrychowicz et al. 2017), inside `jit`."""

from jaxenvs.her.buffer import Buffer
from jaxenvs.her.relabeling import relabel
from jaxenvs.replay.ring import BufferState

__all__ = ["Buffer", "BufferState", "relabel"]
