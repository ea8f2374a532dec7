import json
import shutil
from pathlib import Path

import jax
import minari
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from minari.data_collector import EpisodeBuffer

import jaxenvs
from jaxenvs.adapters import MinariWriter, from_minari
from jaxenvs.adapters.datasets.reader import read_info_columns, read_info_dicts
from jaxenvs.her import Buffer
from tests.adapters.datasets.minari_fakes import PROBED, Chatty, infos
from tests.adapters.datasets.recordings import ID, KEY, both_formats, record, run

FIXTURES = Path(__file__).parents[2] / "fixtures" / "dataset"


def test_a_recording_loads_as_it_ran_and_fills_a_her_buffer():
    envs = jaxenvs.make_vec("BitFlip-v0", 1, max_episode_steps=3)
    traj = run(envs, 9)
    record(envs, traj)
    loaded = from_minari(ID)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, traj)

    buffer = Buffer(envs, capacity=16, strategy="final", relabel_ratio=1.0)
    batch = buffer.sample(buffer.add(buffer.init(), loaded), KEY, 16)
    assert np.all(batch.valid)
    finals = np.asarray(traj.next_obs["achieved_goal"])[np.asarray(traj.done)].tolist()
    assert all(goal in finals for goal in batch.obs["desired_goal"].tolist())


@both_formats
def test_the_first_format_version_still_opens(root, data_format):
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    dataset = minari.load_dataset(f"chatty-{data_format}-v0")
    assert dataset.storage.metadata["jaxenvs"]["format_version"] == 1
    found = [read_info_dicts(episode, allow_pickle=True) for episode in dataset]
    np.testing.assert_equal(found, [infos(0), infos(1)[:2]])
    assert read_info_columns(dataset[0]).mask["b"].tolist() == [False, True, False, False]
    with pytest.warns(jaxenvs.EnvWarning, match="spilled infos"):
        loaded = jax.device_get(from_minari(dataset))
    assert loaded.next_obs.ravel().tolist() == [1, 2, 3, 1]
    assert loaded.reset_info["a"].ravel().tolist() == [1, 0, 0, 1]
    assert loaded.truncated.ravel().tolist() == [False, False, False, True]


def test_a_later_format_version_is_refused(root):
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    path = root / "chatty-hdf5-v0" / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    metadata["jaxenvs"]["format_version"] += 1
    path.write_text(json.dumps(metadata))
    with pytest.raises(jaxenvs.UsageError, match="Upgrade jaxenvs"):
        from_minari("chatty-hdf5-v0")
    with pytest.raises(jaxenvs.UsageError, match="Did you mean 'chatty-hdf5-v0'"):
        from_minari("chaty-hdf5-v0")


def foreign(data_format, infos, observations=(0, 1, 2)):
    episode = EpisodeBuffer(
        observations=list(observations),
        actions=[1, 0],
        rewards=[0.5, 1.0],
        terminations=[False, True],
        truncations=[False, False],
        infos=infos,
    )
    with pytest.warns(UserWarning, match="None"):
        return minari.create_dataset_from_buffers(
            ID,
            [episode, episode],
            observation_space=Discrete(3),
            action_space=Discrete(2),
            data_format=data_format,
        )


@both_formats
def test_a_dataset_from_another_collector_loads(data_format):
    dataset = foreign(data_format, {"x": [0.5, 1.5, 2.5], "d": {"s": ["a", "b", "c"]}})
    loaded = jax.device_get(from_minari(dataset))
    assert loaded.first.ravel().tolist() == [True, False] * 2
    assert loaded.episode_return.ravel().tolist() == [0.5, 1.5] * 2
    assert loaded.info.to_list()[1] == [{"x": 2.5, "d": {"s": "c"}}]
    assert loaded.reset_info.to_list()[2:] == [[{"x": 0.5, "d": {"s": "a"}}], [{}]]


def test_infos_with_no_reset_row_line_up_with_their_steps():
    assert read_info_dicts(foreign("hdf5", {"x": [1, 2]})[0]) == [{}, {"x": 1}, {"x": 2}]


def test_an_episode_without_its_last_observation_is_refused():
    with pytest.raises(jaxenvs.UsageError, match="not 3 observations"):
        from_minari(foreign("hdf5", None, observations=[0, 1]))


def test_the_first_format_version_takes_an_append(root):
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    with jaxenvs.make_vec(Chatty, 1, workers=0, probe_steps=0, info_spec=PROBED) as envs:
        with pytest.warns(jaxenvs.EnvWarning, match="does not fit"):
            traj = run(envs, 3)
        for name in ("chatty-hdf5-v0", "chatty-arrow-v0"):
            with MinariWriter(name, envs, append=True) as writer:
                writer.add(traj)
            found = [read_info_dicts(one, allow_pickle=True) for one in minari.load_dataset(name)]
            np.testing.assert_equal(found, [infos(0), infos(1)[:2], infos(found[2][3]["new"])])


@both_formats
def test_a_range_of_episodes_is_read_alone(data_format):
    envs = jaxenvs.make_vec("BitFlip-v0", 1, max_episode_steps=3)
    traj = jax.device_get(run(envs, 9))
    record(envs, traj, data_format=data_format)
    later = minari.load_dataset(ID).filter_episodes(lambda episode: episode.id > 0)
    for dataset, episodes, rows in (
        (ID, range(1, 100), np.s_[3:]),
        (ID, slice(-2, -1), np.s_[3:6]),
        (later, [1], np.s_[6:]),
    ):
        jax.tree.map(np.testing.assert_array_equal, from_minari(dataset, episodes), traj[rows])
    for episodes in (2, range(3, 5), [7], "all", [0.5]):
        with pytest.raises(jaxenvs.UsageError, match="must pick some of the 3 episodes"):
            from_minari(ID, episodes)
