"""What the writer does about readers, bad rows and being forgotten."""

import minari
import numpy as np
import pytest

from jaxenvs import EnvWarning, UsageError
from jaxenvs.adapters import MinariWriter
from tests.adapters.test_to_minari import ID, counters, part, root  # noqa: F401


def test_a_reader_delays_episodes_and_loses_none():
    envs, traj = counters()
    with MinariWriter(ID, envs) as writer:
        writer.add(part(traj, slice(3)))
        reading = iter(minari.load_dataset(ID))
        next(reading)
        with pytest.warns(EnvWarning, match="wait in memory"):
            writer.add(part(traj, slice(3, None)))
        del reading
    assert minari.load_dataset(ID).total_steps == 10


def test_rows_that_no_env_gave_are_refused():
    envs, traj = counters()
    with MinariWriter(ID, envs) as writer:
        with pytest.raises(UsageError, match="reward is"):
            writer.add(traj.replace(reward=traj.reward[..., None]))
        with pytest.raises(UsageError, match="outside Discrete"):
            writer.add(traj.replace(action=np.full_like(traj.action, 5)))


def test_a_writer_that_is_dropped_open_warns():
    envs, traj = counters()
    with pytest.warns(EnvWarning, match="never closed"):
        MinariWriter(ID, envs).add(traj)
