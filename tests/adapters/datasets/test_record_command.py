import functools

import minari
import numpy as np
import pytest

from jaxenvs import UsageError
from jaxenvs.adapters.datasets import record_command

ID = "cartpole/random-v0"
shared_batch = functools.cache(record_command.make_vec)


@pytest.fixture(autouse=True)
def _share_batches(monkeypatch):
    monkeypatch.setattr(record_command, "make_vec", shared_batch)


def record(**options):
    defaults = {"steps": 50, "num_envs": 3, "seed": 0, "backend": None, "data_format": "hdf5"}
    options = defaults | {"overwrite": False, "append": False} | options
    record_command.record("CartPole-v1", ID, **options)
    return minari.load_dataset(ID)


def test_it_records_exactly_the_steps_and_appends_new_ones(root, capsys):
    assert sum(map(len, record())) == 50
    printed = capsys.readouterr()
    assert str(root / ID) in printed.out
    assert "50/50" in printed.err
    with pytest.raises(UsageError, match="already exists"):
        record()
    dataset = record(append=True)
    assert dataset.total_steps == 100
    starts = [episode.observations[0] for episode in dataset]
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_ctrl_c_keeps_the_steps_so_far(monkeypatch, capsys):
    rollout = record_command.rollout

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def once(*arguments):
        monkeypatch.setattr(record_command, "rollout", interrupt)
        return rollout(*arguments)

    monkeypatch.setattr(record_command, "rollout", once)
    with pytest.raises(KeyboardInterrupt):
        record(steps=1020, data_format="arrow")
    assert sum(map(len, minari.load_dataset(ID))) == 510
    assert "510 steps" in capsys.readouterr().out
