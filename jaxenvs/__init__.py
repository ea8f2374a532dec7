"""A JAX-native runtime for reinforcement-learning environments."""

import pkgutil

# In a source checkout, `jaxenvs.adapters` lives in a folder of its own.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"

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
from jaxenvs.core.info_stacking import stack_infos
from jaxenvs.core.keys import rekey
from jaxenvs.core.spaces import contains, sample
from jaxenvs.core.spec import Spec
from jaxenvs.core.take import take
from jaxenvs.core.timestep import TimeStep, Transition, VecTimeStep
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.loops.policies import random_policy
from jaxenvs.loops.rollout import rollout
from jaxenvs.registry.ids import make, register, registered_ids
from jaxenvs.registry.make_vec import make_vec

__all__ = [
    "Env",
    "EnvError",
    "EnvWarning",
    "Error",
    "Fault",
    "FaultError",
    "GoalEnv",
    "Info",
    "MissingExtraError",
    "Spec",
    "TimeStep",
    "Transition",
    "UsageError",
    "VecEnv",
    "VecTimeStep",
    "contains",
    "make",
    "make_vec",
    "random_policy",
    "register",
    "registered_ids",
    "rekey",
    "rollout",
    "sample",
    "stack_infos",
    "static",
    "take",
    "when",
]
