"""What a wrapper may change in a time step, and the form that each change must have."""

import dataclasses
from typing import Any

import jax
from gymnasium import Space
from jaxtyping import PyTree

from jaxenvs.core import conform, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import VecTimeStep

# Any other field needs work from the batch as well: an ending needs a reset, and an info a column.
_CHANGEABLE = ("obs", "next_obs", "obs_mask", "reward")


def between(old: VecTimeStep, new: object, space: Space[Any], where: str) -> dict[str, PyTree]:
    """The fields that a wrapper replaced, in their right dtypes. It serves one row, or many."""
    if not isinstance(new, VecTimeStep):
        raise UsageError(f"{where} must return (memory, ts), with ts from ts.replace(...).")
    changes = {
        field.name: getattr(new, field.name)
        for field in dataclasses.fields(new)
        if not trees.is_same(getattr(new, field.name), getattr(old, field.name))
    }
    if others := sorted(changes.keys() - _CHANGEABLE):
        raise UsageError(
            f"{where} changes {others}, but may change only {list(_CHANGEABLE)}. Endings, "
            "totals and infos come from the env: change them there. To end episodes from a "
            "wrapper, override step."
        )
    if ("obs" in changes) != ("next_obs" in changes):
        raise UsageError(f"{where} changes one of obs and next_obs. Change both alike.")
    for name in ("obs", "next_obs"):
        # Even an unchanged one, since the wrapper may have changed its space alone.
        obs = as_obs(getattr(new, name), space, f"After {where}, {name}", old.valid.shape)
        changes |= {name: obs} if name in changes else {}
    if new.obs_mask is not None and not trees.same_shapes(new.obs_mask, obs):
        raise UsageError(
            f"{where} reshapes padded observations, but not their obs_mask. Change the mask alike."
        )
    if "reward" in changes:
        changes["reward"] = as_reward(new.reward, old.reward, where)
    return changes


def as_obs(obs: PyTree, space: Space[Any], path: str, axes: tuple[int, ...] = ()) -> PyTree:
    """`obs` in the dtypes of the wrapper's space, but for casts that the runner must check."""
    return conform.to_space(obs, space, path, axes, "Give the wrapper a space that fits.")


def as_reward(reward: object, like: jax.Array, where: str) -> jax.Array:
    """`reward` with the shape and dtype of the one that it replaces."""
    remedy = f"It must be a scalar: write {where} for one env."
    return conform.to_layout(reward, like, "reward", owner="the batch", remedy=remedy)
