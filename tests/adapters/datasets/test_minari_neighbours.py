"""No writer deletes or hides another dataset, or another writer's episodes."""

import shutil

import minari
import pytest

from jaxenvs import EnvWarning, UsageError
from jaxenvs.adapters import MinariWriter
from tests.adapters.datasets.recordings import ID, counters


def write(dataset_id, **options):
    envs, traj = counters()
    with MinariWriter(dataset_id, envs, **options) as writer:
        writer.add(traj)


def test_an_id_that_would_hide_a_dataset_or_be_hidden_is_refused(root):
    write(ID)
    write("outer-v0/inner-v0")
    (root / "alias").symlink_to(root / ID)
    for name, message in [
        (f"{ID}/eval-v0", "inside the dataset"),
        (f"{ID}/more/eval-v0", "inside the dataset"),
        ("alias/eval-v0", "inside the dataset"),
        ("outer-v0", "is not a dataset"),
        ("data/set-v0", "named 'data'"),
        ("tests/data/set-v0", "named 'data'"),
        ("tests//other-v0", "no Minari dataset id"),
        ("../set-v0", "no Minari dataset id"),
        ("tests/../set-v0", "no Minari dataset id"),
        (str(root / "set-v0"), "no Minari dataset id"),
    ]:
        with pytest.raises(UsageError, match=message):
            write(name, overwrite=True)
    (root / "alias").unlink()
    assert set(minari.list_local_datasets()) == {ID, "outer-v0/inner-v0"}


def test_namespaces_are_made_and_keep_their_metadata():
    minari.namespace.create_namespace("lab", "Ours")
    write("lab/runs/first/set-v0")
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/runs", "lab/runs/first"]
    assert minari.namespace.get_namespace_metadata("lab") == {"description": "Ours"}


def test_overwriting_spares_a_dataset_that_already_lies_inside(root):
    write(ID)
    write("eval-v0")
    shutil.move(root / "eval-v0", root / ID)
    write(ID, overwrite=True)
    assert len(list(minari.load_dataset(f"{ID}/eval-v0"))) == 5
    shutil.move(root / ID / "eval-v0", root / ID / "data" / "episodes")
    with pytest.raises(UsageError, match=r"would delete the dataset .*eval-v0"):
        write(ID, overwrite=True)


def test_overwriting_through_a_link_spares_its_target(root):
    write(ID)
    write(ID, append=True)
    (root / "latest").symlink_to(root / "tests")
    with pytest.raises(UsageError, match=f"would delete the dataset {ID}"):
        write("latest/set-v0", overwrite=True)
    (root / "latest-v0").symlink_to(root / ID)
    write("latest-v0", overwrite=True)
    assert [len(list(minari.load_dataset(name))) for name in (ID, "latest-v0")] == [10, 5]


def test_of_two_writers_in_one_process_only_the_first_to_write_goes_on():
    envs, traj = counters()
    forgotten = MinariWriter(ID, envs)
    write(ID, append=True)
    with pytest.raises(UsageError, match="Something else has changed"):
        forgotten.add(traj)
    with pytest.warns(EnvWarning, match="never closed"):
        del forgotten
    assert len(list(minari.load_dataset(ID))) == 5


def test_metadata_that_is_set_during_a_recording_is_kept():
    envs, traj = counters()
    with MinariWriter(ID, envs) as writer:
        writer.add(traj)
        storage = minari.load_dataset(ID).storage
        storage.update_metadata({"ref_max_score": 9.0})
        storage.update_episode_metadata([{"is_good": 1}], [0])
        writer.add(traj)
    assert storage.metadata["ref_max_score"] == 9.0
    assert [one.get("is_good") for one in storage.get_episode_metadata([0, 1])] == [1, None]
