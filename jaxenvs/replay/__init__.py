"""Replay for any batch, inside `jit`. `jaxenvs.her` stores its rows in the same ring."""

from jaxenvs.replay.buffer import Buffer
from jaxenvs.replay.frame_ring import ReplayState
from jaxenvs.replay.sampling import Sample
from jaxenvs.replay.steps import Steps, as_steps

__all__ = ["Buffer", "ReplayState", "Sample", "Steps", "as_steps"]
