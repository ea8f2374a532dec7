"""Putting a host batch's spilled infos in the rows whose `Info` carries their id."""

import collections

import numpy as np

from jaxenvs.core.backend import Spill
from jaxenvs.core.info import Info, spill_ids_of
from jaxenvs.core.vec_env import VecEnv, layers

from . import values
from .episodes import HostTransition


def spilled_columns(
    envs: VecEnv, traj: HostTransition, is_recorded: np.ndarray
) -> tuple[np.ndarray, np.ndarray, str]:
    """The spills of a chunk's resets and of its steps as text `[T, N]`, and any warning.

    Args:
        envs: the batch that ran the chunk.
        traj: the chunk.
        is_recorded: for each row, whether the recording has a start of an episode before it.
    """
    kept: dict[tuple[int, int, int], list[Spill]] = collections.defaultdict(list)
    for spill in layers(envs)[-1].spills():  # type: ignore[attr-defined]
        kept[spill.env, spill.id, spill.step].append(spill)
    lost: list[int] = []

    def column(info: Info, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        texts, ids = np.full(rows.shape, "", object), spill_ids_of(info)
        for time, env in np.argwhere(rows & (ids != 0)).tolist() if ids is not None else ():
            spills = kept.get((env, ids[time, env], steps[time, env]))
            if spills and is_recorded[time, env]:
                texts[time, env] = values.dumps([(list(one.path), one.value()) for one in spills])
            else:
                lost.append(env)
        return texts

    resets = column(traj.reset_info, traj.valid & traj.first, np.zeros_like(traj.episode_length))
    steps = column(traj.info, traj.valid, traj.episode_length)
    if not lost:
        return resets, steps, ""
    return (
        resets,
        steps,
        (
            f"The spilled infos of {len(lost)} steps, such as one of env {lost[0]}, match no "
            "recorded step and were left out: the batch has dropped them, or the recording began "
            "in their episode. Add chunks sooner, or give the keys columns with info_spec=."
        ),
    )
