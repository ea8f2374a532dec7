"""`from_minari` takes all that it can of a dataset, exactly, or says why not."""

import warnings

import jax
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from minari.data_collector import EpisodeBuffer

import jaxenvs
from jaxenvs import EnvWarning, UsageError
from jaxenvs.adapters import from_minari, read_info_dicts
from tests.adapters.datasets.recordings import ID, both_formats, record
from tests.adapters.datasets.test_to_minari import Anything, made_up

THREE = Discrete(3)


def episode(steps=2, **fields):
    plain = {
        "observations": np.arange(steps + 1) % 3,
        "actions": np.zeros(steps, int),
        "rewards": np.ones(steps),
        "terminations": np.arange(steps) == steps - 1,
        "truncations": np.zeros(steps, bool),
    }
    return EpisodeBuffer(**plain | fields)


def stored(*episodes, obs=THREE, action=THREE, data_format="hdf5"):
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and so on.
        return minari.create_dataset_from_buffers(
            ID, list(episodes), observation_space=obs, action_space=action, data_format=data_format
        )


def load_with_one_warning(dataset, match):
    with pytest.warns(EnvWarning, match=match) as caught:
        traj = from_minari(dataset)
    assert len(caught) == 1
    return traj, *([row for (row,) in info.to_list()] for info in (traj.reset_info, traj.info))


@both_formats
def test_text_parts_become_infos(data_format):
    one = episode(
        observations={"at": [0, 1, 2], "mission": ["a", "b", "é"], "d": {"say": ["x", "y", "z"]}},
        actions=([2, 1], ["go", "stop"]),
    )
    dataset = stored(
        one,
        one,
        obs=Dict(at=THREE, mission=Text(4), d=Dict(say=Text(4))),
        action=Tuple([THREE, Text(4)]),
        data_format=data_format,
    )
    traj, resets, infos = load_with_one_warning(dataset, r"obs\['mission'\].*info\['mission'\]")
    traj = jax.device_get(traj)
    np.testing.assert_equal(traj.next_obs, {"at": [[1], [2]] * 2})
    np.testing.assert_equal(traj.action, ([[2], [1]] * 2,))
    assert resets == [{"mission": "a", "d/say": "x"}, {}] * 2
    assert infos[:2] == [
        {"mission": "b", "d/say": "y", "1": "go"},
        {"mission": "é", "d/say": "z", "1": "stop"},
    ]


def test_a_part_too_wide_for_jax_keeps_its_digits_and_hides_no_info():
    space = Dict(at=THREE, id=Box(0, 2**62, (), np.int64), say=Text(4))
    observations = {"at": [0, 1, 2], "id": [0, 1, 2**60 + 1], "say": ["a", "b", "c"]}
    dataset = stored(episode(observations=observations, infos={"say": [4, 5, 6]}), obs=space)
    traj, _, infos = load_with_one_warning(dataset, "id:text")
    assert list(traj.obs) == ["at"]
    assert infos[1] == {"say": 6, "obs/say": "c", "id:text": str(2**60 + 1)}


def test_a_whole_observation_that_is_too_wide_is_refused():
    dataset = stored(episode(observations=[0, 1, 2**40]), obs=Box(0, 2**62, (), np.int64))
    with pytest.raises(UsageError, match=r"does not fit int32.*jax_enable_x64"):
        from_minari(dataset)


@both_formats
def test_odd_infos_become_text_and_the_rest_stay_numbers(data_format):
    first = {"ok": [0, 1, 2], "big": [0, 1, 2], "mixed": [1, 2, 3], "rank": [1, 2, 3]}
    first |= {"kind": [1, 2, 3], "deep": {"far": [0.0, 1.0, 1e300], "ok": [3, 4, 5]}}
    second = {"big": [0, 1, 2**40], "mixed": ["a", "b", "c"], "rank": np.eye(3, dtype=int)}
    second |= {"kind": {"of": [7, 8, 9]}}
    dataset = stored(episode(infos=first), episode(infos=second), data_format=data_format)
    _, _, infos = load_with_one_warning(dataset, r"\['big', 'deep/far', 'kind', 'mixed', 'rank'\]")
    texts = {"big:text": "2", "mixed:text": "3", "rank:text": "3", "kind:text": "3"}
    assert infos[1] == {"ok": 2, "deep": {"far:text": "1e+300", "ok": 5}, **texts}
    texts = {"big:text": str(2**40), "mixed:text": "c", "rank:text": "[0, 0, 1]"}
    assert infos[3] == {"kind": {"of": 9}, **texts}
    assert read_info_dicts(dataset[1])[2]["big"] == 2**40


def test_infos_that_no_column_holds_are_named_and_stay_in_the_episode():
    clash = ["plumless", "buckeroo", "plumless"]  # They have one CRC-32.
    infos = {"word": clash, "level": 3, "names": np.array([[b"a", b"\xff"]] * 3), "ok": [0, 1, 2]}
    dataset = stored(episode(infos=infos))
    _, _, infos = load_with_one_warning(dataset, r"\['word'\] are left out.*\['level'\] are left")
    assert infos[1] == {"ok": 2, "names:text": str(["a", "\\xff"])}
    assert [info["word"] for info in read_info_dicts(dataset[0])] == clash


def test_the_return_of_a_long_episode_is_its_sum():
    steps = 300_000
    traj = from_minari(stored(episode(steps, rewards=np.full(steps, 0.1, np.float32))))
    np.testing.assert_allclose(traj.episode_return[:, 0], np.arange(1, steps + 1) / 10, rtol=1e-6)


def test_an_arrow_episode_that_minari_cuts_short_is_refused():
    dataset = stored(episode(40_000), data_format="arrow")
    assert from_minari(dataset).valid.shape == (40_000, 1)
    # Before 0.6, Minari read no more than 32,767 of the steps that it had stored.
    dataset.storage.update_episode_metadata([{"total_steps": 50_000}], [0])
    with pytest.raises(UsageError, match="50,000 steps, of which Minari reads only 40,000"):
        from_minari(dataset)


def test_values_on_a_float64_bound_stay_inside_it_both_ways():
    space = Box(-0.1, 0.1, (1,), np.float64)
    values = np.float32([[-0.1], [0.1], [0.05], [0.2]])
    envs = jaxenvs.make_vec(Anything((space, space)), 1)
    dataset = record(envs, made_up(values, values[:3], 3))
    assert dataset[0].observations.ravel().tolist() == [-0.1, 0.1, *values[2:, 0].tolist()]
    assert all(map(space.contains, dataset[0].actions))
    traj = from_minari(dataset)
    for loaded in (traj.obs, traj.action):
        assert all(map(space.contains, np.asarray(loaded[:, 0], np.float64)))
        np.testing.assert_allclose(loaded[:, 0], values[:3], rtol=1e-6)
    assert traj.next_obs[-1, 0, 0] == values[-1, 0]


def test_a_dataset_that_cannot_fit_in_memory_is_refused_unread():
    dataset = stored(episode())
    dataset.storage.update_metadata({"total_steps": 10**13})
    (dataset.storage.data_path / "main_data.hdf5").write_text("")
    with pytest.raises(UsageError, match=r"needs 330,000\.0 GB.*range\(100\)"):
        from_minari(ID)
