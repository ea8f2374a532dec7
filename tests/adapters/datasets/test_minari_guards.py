"""What the writer does about readers, interruptions, bad rows and being forgotten."""

import os
import signal

import h5py
import jax
import minari
import numpy as np
import pytest

from jaxenvs import EnvWarning, UsageError
from jaxenvs.adapters import MinariWriter
from tests.adapters.datasets.recordings import ID, counters, observations, part


def test_a_reader_delays_no_episode_and_is_not_disturbed():
    envs, traj = counters()
    with MinariWriter(ID, envs) as writer:
        writer.add(traj)
        reading = iter(minari.load_dataset(ID))
        next(reading)
        for count in (8, 13, 18):
            writer.add(traj)
            assert len(list(minari.load_dataset(ID))) == count
        assert [episode.id for episode in reading] == [1, 2]


def test_the_caller_may_refill_a_chunk_once_it_is_added():
    envs, traj = counters()
    buffer = jax.tree.map(np.array, part(traj, 0))
    with MinariWriter(ID, envs) as writer:
        for step in range(5):
            jax.tree.map(np.copyto, buffer, part(traj, step))
            writer.add(buffer)
        jax.tree.map(lambda leaf: leaf.fill(0), buffer)
    expected = [[0, 1], [0, 1, 2], [0, 1, 2], [0, 1, 2], [0, 1, 2, 3]]
    assert observations(minari.load_dataset(ID)) == expected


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


@pytest.mark.parametrize(
    ("error", "number"),
    [(KeyboardInterrupt, signal.SIGINT), (SystemExit, signal.SIGTERM), (OSError, signal.SIGINT)],
)
def test_a_signal_or_a_full_disk_in_the_middle_of_a_write_loses_nothing(monkeypatch, error, number):
    envs, traj = counters()
    writer = MinariWriter(ID, envs)
    writer.add(part(traj, 0))
    write = h5py.Group.create_dataset

    def disturbed(*arguments, **options):
        monkeypatch.setattr(h5py.Group, "create_dataset", write)
        if error is OSError:
            raise OSError("No space left on device")
        os.kill(os.getpid(), number)
        return write(*arguments, **options)

    def stop(*_):
        raise error

    monkeypatch.setattr(h5py.Group, "create_dataset", disturbed)
    previous = signal.signal(number, stop)
    try:
        with pytest.raises(error), writer:
            writer.add(part(traj, slice(1, None)))
    finally:
        signal.signal(number, previous)
    dataset = minari.load_dataset(ID)
    assert (len(dataset), dataset.total_steps, sum(map(len, dataset))) == (5, 10, 10)
