"""A JAX-native runtime for reinforcement-learning environments."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# In a source checkout, `jaxenvs.adapters` lives in a folder of its own.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"

from jaxenvs import her, moved, numerics, replay, wrappers
from jaxenvs.check import check_env
from jaxenvs.core.backend import Task
from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.env import Env, static
from jaxenvs.core.errors import (
    EnvError,
    EnvWarning,
    Error,
    FaultError,
    MissingExtraError,
    UsageError,
)
from jaxenvs.core.faults import Fault
from jaxenvs.core.goal import GoalEnv
from jaxenvs.core.info import Info, when
from jaxenvs.core.info.stacking import stack_infos
from jaxenvs.core.keys import rekey
from jaxenvs.core.multi_agent import MultiAgentEnv
from jaxenvs.core.snapshot import Snapshot
from jaxenvs.core.spaces import contains, sample
from jaxenvs.core.spec import Spec
from jaxenvs.core.timestep import TimeStep, Transition, VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.loops.evaluate import evaluate
from jaxenvs.loops.evaluation import Evaluation
from jaxenvs.loops.policies import random_policy
from jaxenvs.loops.rollout import rollout
from jaxenvs.registry.backends import register_backend
from jaxenvs.registry.ids import make, register, registered_ids
from jaxenvs.registry.make_vec import make_vec
from jaxenvs.render.video import save_video
from jaxenvs.vector.take import take

__all__ = [
    "Capabilities",
    "Env",
    "EnvError",
    "EnvWarning",
    "Error",
    "Evaluation",
    "Fault",
    "FaultError",
    "GoalEnv",
    "Info",
    "MissingExtraError",
    "MultiAgentEnv",
    "Snapshot",
    "Spec",
    "Task",
    "TimeStep",
    "Transition",
    "UsageError",
    "VecEnv",
    "VecTimeStep",
    "check_env",
    "contains",
    "evaluate",
    "her",
    "make",
    "make_vec",
    "numerics",
    "random_policy",
    "register",
    "register_backend",
    "registered_ids",
    "rekey",
    "replay",
    "rollout",
    "sample",
    "save_video",
    "stack_infos",
    "static",
    "take",
    "when",
    "wrappers",
]

moved.keep_importable(__name__)

if not TYPE_CHECKING:  # A checker would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> object:
        if name != "adapters":
            raise AttributeError(f"module 'jaxenvs' has no attribute {name!r}")
        return importlib.import_module("jaxenvs.adapters")
