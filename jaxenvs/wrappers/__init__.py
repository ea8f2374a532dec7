"""Wrappers round a `VecEnv`. Each serves native, host, mixed and sharded batches alike."""

from jaxenvs.wrappers.actions import ClipAction, RescaleAction, StickyAction
from jaxenvs.wrappers.flatten import FlattenObservation
from jaxenvs.wrappers.frame_stack import FrameStack
from jaxenvs.wrappers.moments import Moments, Statistics, statistics
from jaxenvs.wrappers.normalize import NormalizeObservation, NormalizeReward
from jaxenvs.wrappers.transform import TransformObservation, TransformReward
from jaxenvs.wrappers.wrapper import Wrapper

__all__ = [
    "ClipAction",
    "FlattenObservation",
    "FrameStack",
    "Moments",
    "NormalizeObservation",
    "NormalizeReward",
    "RescaleAction",
    "Statistics",
    "StickyAction",
    "TransformObservation",
    "TransformReward",
    "Wrapper",
    "statistics",
]
