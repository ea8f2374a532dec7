"""What a wrapper may change in a time step, and what keeps the time step whole afterwards."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import PyTree

from jaxenvs.core import conform, faults, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.info import Info, columns_of, padding, spill_ids_of
from jaxenvs.core.info.stacking import from_dict
from jaxenvs.core.timestep import VecTimeStep

ENDINGS, INFOS = ("terminated", "truncated", "episode_done"), ("info", "reset_info")
MASKS = ("action_mask", "next_action_mask")
_CHANGEABLE = ("obs", "next_obs", "obs_mask", "reward", *ENDINGS, *INFOS, *MASKS)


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
            f"{where} changes {others}, but may change only {list(_CHANGEABLE)}. The batch keeps "
            "the totals and the other flags itself."
        )
    for pair in (("obs", "next_obs"), MASKS):
        if len(changes.keys() & pair) == 1:
            raise UsageError(f"{where} changes one of {' and '.join(pair)}. Change both alike.")
    for name in ("obs", "next_obs"):
        # Even an unchanged one, since the wrapper may have changed its space alone.
        obs = as_obs(getattr(new, name), space, f"After {where}, {name}", old.reward.shape)
        changes |= {name: obs} if name in changes else {}
    if new.obs_mask is not None and not trees.same_shapes(new.obs_mask, obs):
        raise UsageError(
            f"{where} reshapes padded observations, but not their obs_mask. Change the mask alike."
        )
    if "reward" in changes:
        changes["reward"] = as_reward(new.reward, old.reward, where)
    for name in changes.keys() & ENDINGS:
        changes[name] = as_flag(changes[name], old.valid, name, where)
    for name in changes.keys() & INFOS:
        changes[name] = _as_info(changes[name], getattr(old, name), f"After {where}, {name}")
    if changes.get("action_mask") is not None or changes.get("next_action_mask") is not None:
        like = jax.ShapeDtypeStruct(conform.as_array(new.action_mask).shape, bool)
        for name in MASKS:
            path = f"After {where}, {name}"
            changes[name] = conform.to_layout(changes[name], like, path, owner="a mask")
    return changes


def _as_info(given: object, old: Info, path: str) -> Info:
    """From a dict such as `{**ts.info, "key": value}`. What it only passes on stays as it was."""
    if isinstance(given, Info) or not isinstance(given, Mapping):
        return from_dict(given, path)
    kept = [key for key in old if trees.is_same(given.get(key), old[key])]
    new = from_dict({key: value for key, value in given.items() if key not in kept}, path)
    columns = {key: columns_of(old)[key] for key in kept} | dict(columns_of(new))
    mask = {key: old.mask[key] for key in kept} | dict(new.mask)
    return Info(columns, mask, jnp.asarray(False), spill_ids_of(old))


def as_flag(flag: object, like: jax.Array, name: str, where: str) -> jax.Array:
    """A bool with the shape of the one that it replaces."""
    remedy = f"It must be one bool: write {where} for one env."
    return conform.to_layout(flag, like, name, owner="the batch", remedy=remedy)


def as_obs(obs: PyTree, space: Space[Any], path: str, axes: tuple[int, ...] = ()) -> PyTree:
    """`obs` in the dtypes of the wrapper's space, but for casts that the runner must check."""
    return conform.to_space(obs, space, path, axes, "Give the wrapper a space that fits.")


def as_reward(reward: object, like: jax.Array, where: str) -> jax.Array:
    """`reward` with the shape and dtype of the one that it replaces."""
    remedy = f"It must be a scalar: write {where} for one env."
    return conform.to_layout(reward, like, "reward", owner="the batch", remedy=remedy)


def settle_endings(old: VecTimeStep, new: VecTimeStep) -> tuple[VecTimeStep, jax.Array, jax.Array]:
    """Also gives the faults, and the rows whose episodes the batch has yet to end."""
    terminated, truncated = new.terminated & old.valid, new.truncated & old.valid
    ends_game = new.episode_done & old.valid & ~old.episode_done
    truncated |= ends_game & ~old.done & ~terminated
    is_cleared = old.done & ~(terminated | truncated)  # Too late: the env has been reset.
    terminated, truncated = trees.where(
        is_cleared, (old.terminated, old.truncated), (terminated, truncated)
    )
    added = ((terminated | truncated) & ~old.done) | ends_game
    new = new.replace(terminated=terminated, truncated=truncated, episode_done=old.episode_done)
    return new, faults.flag(Fault.IGNORED_ENDING, is_cleared), added


def settle_agents(old: VecTimeStep, new: Any, finished: jax.Array | None) -> VecTimeStep:
    """With several agents, a change of `terminated` holds for each that was still playing."""
    if finished is None:
        return new
    by_wrapper = new.terminated[:, None] & ~finished
    ended = trees.where(new.terminated != old.terminated, by_wrapper, new.agent_terminated)
    return new.replace(agent_terminated=ended, next_acting=new.next_acting & ~ended)


def settle_infos(ts: VecTimeStep, updated: jax.Array) -> VecTimeStep:
    """Give both infos the same columns, and keep each to the rows that it is about."""
    like = padding.unite([trees.without_axes(info, 1) for info in (ts.info, ts.reset_info)])
    return ts.replace(
        info=trees.zero_unless(updated, padding.pad(ts.info, like)),
        reset_info=trees.zero_unless(ts.first, padding.pad(ts.reset_info, like)),
    )


def settle_masks(ts: VecTimeStep, shown: jax.Array | None, updated: jax.Array) -> VecTimeStep:
    """A paused env keeps the mask that it was last shown."""
    mask = ts.action_mask if shown is None else trees.where(updated, ts.action_mask, shown)
    after = trees.where(ts.valid, ts.next_action_mask, mask)
    return ts.replace(action_mask=mask, next_action_mask=after)
