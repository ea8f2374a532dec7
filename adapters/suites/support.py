"""What the adapters of other JAX suites share."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from flax import struct
from gymnasium.spaces import Box, Dict, Space
from jaxtyping import Array, Int32, PRNGKeyArray

from jaxenvs.core.env import Env
from jaxenvs.core.errors import EnvWarning, whole_number
from jaxenvs.core.time_limit import with_limit

NEVER = 2**31 - 1  # A time limit that no episode reaches.


class KeyedState(struct.PyTreeNode):
    """The state of a suite whose step takes a key: its own, this episode's key, and the steps."""

    suite: Any
    key: PRNGKeyArray
    steps: Int32[Array, ""]

    @classmethod
    def start(cls, suite: object, reset_key: PRNGKeyArray) -> Self:
        """The suite's reset gets the key itself, for its own starts. No split reaches NEVER."""
        return cls(suite, jax.random.fold_in(reset_key, NEVER), jnp.int32(0))

    @property
    def step_key(self) -> PRNGKeyArray:
        """Not split off, so that it costs nothing in an env whose steps draw nothing."""
        return jax.random.fold_in(self.key, self.steps)

    def then(self, suite: object) -> Self:
        """One step later."""
        return self.replace(suite=suite, steps=self.steps + 1)


def limited(env: Env, limit: int | None) -> Env:
    """`env` under the kind of limit that `max_episode_steps` can replace."""
    return env if limit is None else with_limit(env, whole_number("The env's time limit", limit))


def box(low: npt.ArrayLike, high: npt.ArrayLike, shape: int | Iterable[int], dtype: Any) -> Box:
    """A `Box`, from bounds of any dtype that broadcast to `shape`. They may be infinite."""
    dtype, shape = np.dtype(dtype), (shape,) if isinstance(shape, int) else tuple(shape)

    def bound(value: npt.ArrayLike) -> np.ndarray:
        value = np.broadcast_to(np.asarray(value, np.float64), shape)
        if dtype.kind == "b":
            return np.clip(value, 0, 1).astype(dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            inside = np.where((value > limits.min) & (value < limits.max), value, 0).astype(dtype)
            ends = dtype.type(limits.min), dtype.type(limits.max)
            return np.select([value <= limits.min, value >= limits.max], ends, inside)
        with np.errstate(over="ignore"):
            return value.astype(dtype)

    return Box(bound(low), bound(high), shape, dtype.type)


def unbounded(like: Any) -> Space[Any]:
    """The space of all values with these shapes and dtypes."""
    if isinstance(like, Mapping):
        return Dict([(key, unbounded(part)) for key, part in like.items()])
    return box(-np.inf, np.inf, like.shape, like.dtype)


def layers(env: object, link: str) -> list[Any]:
    """A wrapped env's layers, outermost first. Each holds the next in the attribute `link`."""
    found = [env]
    while link in vars(found[-1]):
        found.append(vars(found[-1])[link])
    return found


def without_wrappers(chain: list[Any], packages: Collection[str], *names: str) -> list[Any]:
    """The layers that stay when a suite's wrappers of these names are taken off."""
    kept = []
    for layer in chain:
        kind = type(layer)
        if any(is_instance(layer, package, *names) for package in packages):
            for method in ("reset", "step"):
                if package_of(owners(kind, method)[0]) not in packages:
                    warn_unused(kind, method, "Move what it adds into a wrapper of its own.")
            continue
        if layer is not chain[-1] and "autoreset" in kind.__name__.lower():
            warnings.warn(
                f"{kind.__name__} is kept. If it resets the env inside its step, each episode's "
                "last observation is lost. A batch resets envs itself, so leave it out.",
                EnvWarning,
                stacklevel=3,
            )
        kept.append(layer)
    return kept


def warn_unused(kind: type, method: str, remedy: str) -> None:
    """Say that a user's method is one that the adapter goes round."""
    warnings.warn(
        f"{kind.__name__}.{method} is never called, since a batch does the job of the method "
        f"that it overrides. {remedy}",
        EnvWarning,
        stacklevel=4,
    )


def owners(kind: type, method: str) -> list[type]:
    """The classes that define a method of `kind`, from the one that is called to the most basic."""
    return [base for base in kind.__mro__ if method in vars(base)]


def package_of(kind: type) -> str:
    """The top-level package that defines a class."""
    return kind.__module__.partition(".")[0]


def relink(chain: list[Any], link: str, edit: Callable[[Any], None] | None = None) -> Any:
    """Shallow copies of these layers, joined up, with `edit` applied to the innermost."""
    env = copy.copy(chain[-1])
    if edit is not None:
        edit(env)
    for layer in reversed(chain[:-1]):
        inner, env = env, copy.copy(layer)
        setattr(env, link, inner)
    return env


def is_instance(value: object, package: str, *names: str) -> bool:
    """Whether `value` is of one of a package's classes, without importing the package."""
    return any(
        kind.__name__ in names and package_of(kind) == package for kind in type(value).__mro__
    )
