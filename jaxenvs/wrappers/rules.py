"""What keeps a time step whole once a wrapper has changed its endings, infos or masks."""

from typing import Any

import jax

from jaxenvs.core import faults, trees
from jaxenvs.core.faults import Fault
from jaxenvs.core.info import padding
from jaxenvs.core.timestep import VecTimeStep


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


def settle_infos(ts: VecTimeStep, moved: jax.Array) -> VecTimeStep:
    """Give both infos the same columns, and keep each to the rows that it is about."""
    like = padding.unite([trees.without_axes(info, 1) for info in (ts.info, ts.reset_info)])
    return ts.replace(
        info=trees.zero_unless(moved, padding.pad(ts.info, like)),
        reset_info=trees.zero_unless(ts.first, padding.pad(ts.reset_info, like)),
    )


def settle_masks(ts: VecTimeStep, shown: jax.Array | None, moved: jax.Array) -> VecTimeStep:
    """A paused env keeps the mask that it was last shown."""
    mask = ts.action_mask if shown is None else trees.where(moved, ts.action_mask, shown)
    after = trees.where(ts.valid, ts.next_action_mask, mask)
    return ts.replace(action_mask=mask, next_action_mask=after)
