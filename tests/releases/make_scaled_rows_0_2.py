"""Write what release 0.2 stored of buffers under learning normalisers.

Run `python -m tests.releases.make_scaled_rows_0_2 FILE` with the jaxenvs of commit 433b410.
It is kept to show how the file was made.
"""

import lzma
import pickle
import sys
from pathlib import Path

import numpy as np

import jaxenvs
from jaxenvs import her, replay, wrappers

KEY = np.uint32([0, 1])
BUFFERS = {
    "replay": lambda envs: replay.Buffer(envs, 40, n_step=2),
    "her": lambda envs: her.Buffer(envs, 40, relabel_ratio=0, reward_fn=nothing),
}


def nothing(achieved_goal, desired_goal, info):
    return 0.0


def batch(stats=None):
    envs = jaxenvs.make_vec("PointReach-v0", 2, max_episode_steps=4)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, stats), stats=stats)


def stored_by_release():
    envs = batch()
    start, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 6)
    kept = {
        "start": start,
        "after": jaxenvs.rollout(envs, jaxenvs.random_policy(envs), start, KEY, 1)[1],
    }
    for name, make in BUFFERS.items():
        buffer = make(envs)
        stored = buffer.add(buffer.init(), traj)
        rows = buffer.sample(stored, KEY, 8)
        kept[name] = stored, buffer.state_dict(stored), (rows.obs, rows.reward, rows.next_obs)
    return kept


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(lzma.compress(pickle.dumps(stored_by_release())))
