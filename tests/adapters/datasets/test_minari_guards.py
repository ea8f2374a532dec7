"""What the writer does about readers, interruptions, bad rows and being forgotten."""

import os
import signal

import minari
import numpy as np
import pytest
from minari.dataset._storages import hdf5_storage

from jaxenvs import EnvWarning, UsageError
from jaxenvs.adapters import MinariWriter
from tests.adapters.datasets.test_to_minari import ID, counters, part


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


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_ctrl_c_or_a_full_disk_in_the_middle_of_a_write_loses_nothing(monkeypatch, error):
    envs, traj = counters()
    writer = MinariWriter(ID, envs)
    writer.add(part(traj, 0))
    write = hdf5_storage._add_episode_to_group

    def disturbed(*arguments, **options):
        monkeypatch.setattr(hdf5_storage, "_add_episode_to_group", write)
        if error is OSError:
            raise OSError("No space left on device")
        os.kill(os.getpid(), signal.SIGINT)
        write(*arguments, **options)

    monkeypatch.setattr(hdf5_storage, "_add_episode_to_group", disturbed)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error), writer:
            writer.add(part(traj, slice(1, None)))
    finally:
        signal.signal(signal.SIGINT, previous)
    dataset = minari.load_dataset(ID)
    assert (len(dataset), dataset.total_steps, sum(map(len, dataset))) == (5, 10, 10)
