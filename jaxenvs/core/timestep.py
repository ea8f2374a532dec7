"""What a step gives: for one env, for a batch, and as a stored transition."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32, PyTree, Real, Shaped

from jaxenvs.core import offline_arrays
from jaxenvs.core.info import Info
from jaxenvs.core.records import Record, optional
from jaxenvs.core.trees import detached, index_leading, summarize

# The fields that say where an env stands, whatever the last call did, and so come before an action.
_SEEN = ("obs", "raw_obs", "obs_mask", "global_obs")
OBS_FIELDS = (*_SEEN, "first", "reset_info", "action_mask", "acting")
# What a learning normaliser scales, and where it leaves the value that it was given.
RAW_FIELDS = {"obs": "raw_obs", "next_obs": "next_raw_obs", "reward": "raw_reward"}


class _Step(Record):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(repr=False, **kwargs)

    @property
    def done(self) -> Bool[Array, "*batch"]:
        """The episode ended, by termination, truncation or both."""
        return jnp.logical_or(self.terminated, self.truncated)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        lines = [f"  {name}={summarize(v)},\n" for name, v in values.items() if v is not None]
        return f"{type(self).__name__}(\n{''.join(lines)})"


class _Rows(_Step):
    __iter__ = None  # Python would otherwise unpack one by indexing it.

    def __getitem__(self, index: Any) -> Self:
        """Some rows of every field, as in `traj[0]`, `traj[:, 3]` or `traj[traj.done]`."""
        if isinstance(index, str):
            raise TypeError(f"A {type(self).__name__}'s fields are attributes: write .{index}.")
        return index_leading(self, index, self.valid.shape)  # type: ignore[attr-defined]

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. A raw field is dropped if what was scaled from it changes.

        Args:
            **changes: any of the attributes.
        """
        # Or a buffer would store the raw value, and pass over the change.
        stale = {raw: None for name, raw in RAW_FIELDS.items() if name in changes}
        return super().replace(**stale | changes)

    def _with_only(self, names: Container[str]) -> Self:
        dropped = {raw: None for raw in raw_fields_in(self) if raw not in names}
        return self.replace(**dropped) if dropped else self


class TimeStep(_Step):
    """What one env's `reset` or `step` gives. Python scalars are fine, and both flags can be true.

    Attributes:
        obs: a value of the env's `observation_space`.
        reward: a scalar. In a `MultiAgentEnv`, one for each agent, or one for all.
        terminated: the episode reached a state with no future.
        truncated: the episode was cut short, and its value should be bootstrapped.
        info: a dict of extras. Its keys may differ between `reset` and `step`; see `when`.
        action_mask: None, or which discrete actions are legal on `obs`. Give it always or never.
        acting: in a `MultiAgentEnv`, whose action counts on `obs`. By default, all the living.
        agent_terminated: likewise, the agents whose part is over. It need be true only once.
        global_obs: likewise, None or arrays for a central critic. Give it always or never.
    """

    obs: PyTree[ArrayLike]
    reward: Real[ArrayLike, "*agents"] = 0.0
    terminated: Bool[Array | np.ndarray, ""] | np.bool_ | bool = False
    truncated: Bool[Array | np.ndarray, ""] | np.bool_ | bool = False
    info: Mapping[str, Any] = struct.field(default_factory=dict)
    action_mask: Shaped[ArrayLike, "..."] | None = optional()
    acting: Bool[ArrayLike, " agents"] | None = optional()
    agent_terminated: Bool[ArrayLike, " agents"] | None = optional()
    global_obs: PyTree[ArrayLike] | None = optional()


class VecTimeStep(_Rows):
    """What a batch's `reset`, `step` or `reset_where` gives. Every leaf has one row for each env.

    With several agents, observations, rewards, returns and masks have a second axis over them.

    Attributes:
        obs: what to act on now. After an autoreset, the new episode's first observation.
        first: `obs` starts an episode. It stays true until that env next steps.
        reset_info: the info of the reset that made `obs`, present exactly where `first` is.
        next_obs: the true result of this step, before any reset. Bootstrap from this.
        reward: this step's.
        terminated: this step reached a state with no future.
        truncated: this step cut the episode short.
        info: this step's, also when it ended the episode. After a reset call, the reset's.
        valid: the row is a real transition: false after a reset call and for a paused env.
        episode_return: the sum of rewards so far, never clipped or normalised.
        episode_length: the count of inner steps so far.
        episode_done: the totals are final. It is `done`, except for a lost Atari life.
        fault: 0, or `Fault` flags.
        obs_mask: None, or where observations can be padded, true for the real values of `obs`.
        action_mask: None, or in a batch with masks, the actions that are legal on `obs`.
        next_action_mask: likewise, on `next_obs`.
        acting: None, or with several agents, those whose action counts on `obs`.
        next_acting: likewise, on `next_obs`.
        agent_terminated: likewise, those that terminated in this step. It is true once.
        global_obs: None, or what a multi-agent env shows a central critic beside `obs`.
        next_global_obs: likewise, beside `next_obs`.
        was_reset: None, or under `AgentsAsEnvs`, the rows in which this call began an episode.
        episode_totals: None, or by key, the sums so far of the infos that `totals=` names.
        raw_obs: None, or what a learning `NormalizeObservation` scaled into `obs`, for replay.
        next_raw_obs: likewise, for `next_obs`.
        raw_reward: None, or what a learning `NormalizeReward` scaled into `reward`.
    """

    obs: PyTree[Shaped[Array, "envs ..."]]
    first: Bool[Array, " envs"]
    reset_info: Info
    next_obs: PyTree[Shaped[Array, "envs ..."]]
    reward: Float32[Array, " envs *agents"]
    terminated: Bool[Array, " envs"]
    truncated: Bool[Array, " envs"]
    info: Info
    valid: Bool[Array, " envs"]
    episode_return: Float32[Array, " envs *agents"]
    episode_length: Int32[Array, " envs"]
    episode_done: Bool[Array, " envs"]
    fault: Int32[Array, " envs"]
    obs_mask: PyTree[Bool[Array, "envs ..."]] | None = None
    action_mask: Bool[Array, "envs ..."] | None = optional()
    next_action_mask: Bool[Array, "envs ..."] | None = optional()
    acting: Bool[Array, "envs agents"] | None = optional()
    next_acting: Bool[Array, "envs agents"] | None = optional()
    agent_terminated: Bool[Array, "envs agents"] | None = optional()
    global_obs: PyTree[Shaped[Array, "envs ..."]] | None = optional()
    next_global_obs: PyTree[Shaped[Array, "envs ..."]] | None = optional()
    was_reset: Bool[Array, " envs"] | None = optional()
    episode_totals: dict[str, Float32[Array, "envs ..."]] | None = optional()
    raw_obs: PyTree[Shaped[Array, "envs ..."]] | None = optional()
    next_raw_obs: PyTree[Shaped[Array, "envs ..."]] | None = optional()
    raw_reward: Float32[Array, " envs"] | None = optional()


class Transition(_Rows):
    """An observation, the action taken on it, and what followed.

    `obs`, `raw_obs`, `obs_mask`, `first`, `reset_info`, `action_mask`, `acting` and `global_obs`
    describe the moment before `action`. The other fields of `VecTimeStep` describe the step. Split
    episodes on `first & valid`, since a `reset_where`, a `restore` or a restart ends one without
    `done`.

    Every leaf starts with the axes `*batch`: `[steps, envs]` from `rollout`, `[envs]` from
    `between`, and `[batch_size]` from a buffer. Indexing, as in `traj[0]`, applies to those axes.

    Attributes:
        action: what was done on `obs`.
        aux: what the policy returned beside its action, or None.
        relabeled: for hindsight replay, the rows whose goal was replaced; otherwise None.
    """

    obs: PyTree[Array]
    first: Bool[Array, "*batch"]
    reset_info: Info
    action: PyTree[Array]
    next_obs: PyTree[Array]
    reward: Float32[Array, "*batch"]
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]
    info: Info
    valid: Bool[Array, "*batch"]
    episode_return: Float32[Array, "*batch"]
    episode_length: Int32[Array, "*batch"]
    episode_done: Bool[Array, "*batch"]
    fault: Int32[Array, "*batch"]
    obs_mask: PyTree[Bool[Array, "..."]] | None = None
    aux: PyTree = None
    relabeled: Bool[Array, "*batch"] | None = None
    action_mask: Bool[Array, "..."] | None = optional()
    next_action_mask: Bool[Array, "..."] | None = optional()
    acting: Bool[Array, "*batch agents"] | None = optional()
    next_acting: Bool[Array, "*batch agents"] | None = optional()
    agent_terminated: Bool[Array, "*batch agents"] | None = optional()
    global_obs: PyTree[Array] | None = optional()
    next_global_obs: PyTree[Array] | None = optional()
    episode_totals: dict[str, Float32[Array, "..."]] | None = optional()
    raw_obs: PyTree[Array] | None = optional()
    next_raw_obs: PyTree[Array] | None = optional()
    raw_reward: Float32[Array, "*batch"] | None = optional()

    @classmethod
    def between(
        cls, ts: VecTimeStep, action: PyTree[Shaped[ArrayLike, "envs ..."]], next_ts: VecTimeStep
    ) -> "Transition":
        """The transition of one step of a batch.

        Args:
            ts: the time step that was acted on.
            action: what was given to `step`.
            next_ts: what `step` gave.
        """
        names = (
            field.name for field in dataclasses.fields(VecTimeStep) if field.name != "was_reset"
        )
        values = {name: getattr(ts if name in OBS_FIELDS else next_ts, name) for name in names}
        return cls(action=detached(action), **values)

    @classmethod
    def from_arrays(
        cls,
        obs: PyTree[npt.ArrayLike],
        action: PyTree[npt.ArrayLike],
        reward: npt.ArrayLike,
        next_obs: PyTree[npt.ArrayLike],
        terminated: npt.ArrayLike,
        truncated: npt.ArrayLike,
    ) -> "Transition":
        """Offline data as `[T, 1]` transitions, for a replay buffer. Not under `jit`.

        Each array has a row for each step, with the episodes end to end. 64-bit numbers are
        narrowed as JAX would, flags may be 0 and 1, and a trailing axis of one is dropped from
        rewards, flags and integer actions. An episode that stops with neither flag is truncated:
        that is at the last row, and wherever the next row's `obs` is not this one's `next_obs`.

        Args:
            obs: an array, or a dict or tuple of arrays.
            action: likewise.
            reward: one number for each step.
            next_obs: the true result of each step, and never the next episode's first observation.
            terminated: the step reached a state with no future.
            truncated: the step cut its episode short, as a time limit does.

        Raises:
            UsageError: if the arrays disagree, or hold a value that is not finite or does not fit.

        Examples:
            >>> data = Transition.from_arrays([0, 1, 5], [1] * 3, [2] * 3, [1, 2, 6], [0, 1, 0], 0)
            >>> data.first[:, 0].tolist(), data.episode_return[:, 0].tolist()
            ([True, False, True], [2.0, 4.0, 2.0])
        """
        return cls(**offline_arrays.as_fields(obs, action, reward, next_obs, terminated, truncated))


def raw_fields_in(rows: _Rows) -> list[str]:
    """The names of the raw fields that are not None."""
    return [raw for raw in RAW_FIELDS.values() if getattr(rows, raw) is not None]
