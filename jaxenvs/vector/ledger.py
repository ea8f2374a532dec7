"""Episode bookkeeping: from a backend's raw results to a `VecTimeStep`. Pure, for any backend."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxenvs.core import trees
from jaxenvs.core.backend import Outcome, View
from jaxenvs.core.faults import Fault
from jaxenvs.core.guards import all_finite, flag
from jaxenvs.core.timestep import VecTimeStep


class Ledger(struct.PyTreeNode):
    """What a batch remembers of each env's episode. Fields that it does not need are None."""

    first: jax.Array
    episode_return: jax.Array  # As last reported: final totals stay until the env next steps.
    episode_length: jax.Array
    faults: jax.Array  # Every flag since `reset`.
    stopped: Any  # Without autoreset: ended, and waiting for `reset_where`.
    mid_game: Any  # With episodic lives: `first` marks a new life, and the totals go on.

    @classmethod
    def blank(cls, count: int, *, autoreset: bool, has_lives: bool) -> "Ledger":
        """The ledger of envs that are about to be reset."""
        no, zero = jnp.zeros(count, bool), jnp.zeros(count, jnp.int32)
        return cls(
            first=no,
            episode_return=jnp.zeros(count, jnp.float32),
            episode_length=zero,
            faults=zero,
            stopped=None if autoreset else no,
            mid_game=no if has_lives else None,
        )

    def running(self, active: Any) -> Any:
        """The envs among `active` that can step."""
        return active if self.stopped is None else active & ~self.stopped

    def totals_so_far(self) -> tuple[jax.Array, jax.Array]:
        """The return and the length that the next step adds to."""
        is_new = self.first if self.mid_game is None else self.first & ~self.mid_game
        return trees.zero_unless(~is_new, (self.episode_return, self.episode_length))

    def restart(self, mask: jax.Array) -> "Ledger":
        """Open a new episode for the envs in `mask`."""
        cleared = trees.zero_unless(~mask, self)
        return cleared.replace(first=self.first | mask, faults=self.faults)


def record_reset(ledger: Ledger, view: View, mask: jax.Array) -> tuple[Ledger, VecTimeStep]:
    """Account for a reset of the envs in `mask`."""
    mask = mask if view.restarted is None else mask | view.restarted
    fault = flag(Fault.NONFINITE_OBS, mask & ~all_finite(view.obs))
    if view.restarted is not None:
        fault |= flag(Fault.RESTARTED, view.restarted)
    ledger = ledger.restart(mask).replace(faults=ledger.faults | fault)
    no = jnp.zeros_like(mask)
    return ledger, VecTimeStep(
        **_standing(ledger, view),
        next_obs=view.obs,
        reward=jnp.zeros(mask.shape, jnp.float32),
        terminated=no,
        truncated=no,
        info=trees.zero_unless(mask, view.reset_info),
        valid=no,
        episode_done=no,
        fault=fault,
    )


def record_step(
    ledger: Ledger, outcome: Outcome, active: jax.Array, bad_action: jax.Array
) -> tuple[Ledger, VecTimeStep]:
    """Account for one inner step of the envs in `active`."""
    restarted = outcome.view.restarted
    valid = active if restarted is None else active & ~restarted
    reward, terminated, truncated, info = trees.zero_unless(
        valid, (outcome.reward, outcome.terminated, outcome.truncated, outcome.info)
    )
    done = terminated | truncated
    episode_done = done if outcome.life_lost is None else done & ~outcome.life_lost
    obs_is_finite = all_finite(outcome.next_obs) & all_finite(outcome.view.obs)
    fault = (
        flag(Fault.INVALID_ACTION, active & bad_action)
        | flag(Fault.NONFINITE_OBS, valid & ~obs_is_finite)
        | flag(Fault.NONFINITE_REWARD, ~jnp.isfinite(reward))
    )

    episode_return, episode_length = ledger.totals_so_far()
    autoreset = ledger.stopped is None
    stepped = Ledger(
        first=done if autoreset else jnp.zeros_like(done),
        episode_return=episode_return + (reward if outcome.score is None else outcome.score),
        episode_length=episode_length + 1,
        faults=ledger.faults,
        stopped=None if autoreset else done,
        mid_game=None if ledger.mid_game is None else done & ~episode_done,
    )
    ledger = trees.where(valid, stepped, ledger)
    if restarted is not None:
        ledger = ledger.restart(restarted)
        fault |= flag(Fault.RESTARTED, restarted)
    ledger = ledger.replace(faults=ledger.faults | fault)

    return ledger, VecTimeStep(
        **_standing(ledger, outcome.view),
        next_obs=trees.where(valid, outcome.next_obs, outcome.view.obs),
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        info=info,
        valid=valid,
        episode_done=episode_done,
        fault=fault,
    )


def _standing(ledger: Ledger, view: View) -> dict[str, Any]:
    """The fields that say where each env stands, whatever the call did."""
    return {
        "obs": view.obs,
        "obs_mask": view.obs_mask,
        "first": ledger.first,
        "reset_info": trees.zero_unless(ledger.first, view.reset_info),
        "episode_return": ledger.episode_return,
        "episode_length": ledger.episode_length,
    }


def merge_repeats(earlier: VecTimeStep, later: VecTimeStep) -> VecTimeStep:
    """Two inner steps of a repeated action as one: rewards add up, and the last real step wins."""
    restarted = (later.fault & int(Fault.RESTARTED)) != 0
    merged = trees.where(later.valid | restarted, later, earlier)
    reward = jnp.where(merged.valid, earlier.reward + later.reward, 0)
    return merged.replace(reward=reward, fault=earlier.fault | later.fault)
