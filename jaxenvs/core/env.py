"""`Env`: what an author writes."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import struct
from gymnasium import Space

from jaxenvs.core.errors import EnvError, UsageError, suggest
from jaxenvs.core.timestep import TimeStep


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare an `Env` field that sets a shape or a space, and so is never traced."""
    return struct.field(pytree_node=False, default=default)


class Env(struct.PyTreeNode):
    """One environment: a frozen pytree of parameters, with pure `reset` and `step`.

    Annotated class attributes are its fields, and may be traced unless they are `static`. Write
    no batching, autoreset, time limit or info padding: `make_vec` adds those.
    """

    @property
    def observation_space(self) -> Space[Any]:
        """A Gymnasium space, read once from concrete values."""
        raise _undefined(self, "an observation_space property")

    @property
    def action_space(self) -> Space[Any]:
        """A Gymnasium space, read once from concrete values."""
        raise _undefined(self, "an action_space property")

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        """Start an episode. A stochastic env keeps a key, split from this one, in its state."""
        raise _undefined(self, "reset(self, key)")

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        """Apply one action."""
        raise _undefined(self, "step(self, state, action)")

    def render(self, state: Any) -> np.ndarray:
        """Optional: draw a concrete state as a uint8 RGB image `[height, width, 3]`."""
        raise _undefined(self, "render(self, state)")


def _undefined(env: Env, what: str) -> EnvError:
    return EnvError(f"{type(env).__name__} does not define {what}. Add it to the class.")


def check_field_names(cls: type, names: Any) -> None:
    """Refuse a keyword that is no field of the env class."""
    known = [field.name for field in dataclasses.fields(cls)]
    for name in names:
        if name not in known:
            raise UsageError(
                f"{cls.__name__} has no field {name!r}.{suggest(name, known)} Its fields: {known}."
            )


def static_field_names(env: Env) -> set[str]:
    """The fields declared with `static`."""
    return {f.name for f in dataclasses.fields(env) if not f.metadata.get("pytree_node", True)}
