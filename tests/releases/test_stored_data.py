"""What was stored with release 0.1 opens, and goes on with the same numbers."""

import pickle
from pathlib import Path

import flax.serialization
import jax
import minari
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxenvs
from tests.releases.make_fixtures import DATASETS, play
from tests.releases.runs import NAMES, NEXT_KEY, START_KEY, run_of

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release-0.1"


def assert_as_released(arrays, name):
    with np.load(FIXTURES / "numbers.npz") as numbers:
        count = sum(key.rpartition("/")[0] == name for key in numbers)
        expected = [numbers[f"{name}/{index}"] for index in range(count)]
    assert len(arrays) == count > 0
    for ours, theirs in zip(arrays, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


@pytest.fixture(scope="module")
def restored():
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    like = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device),
        {name: jax.eval_shape(run_of(name).start) for name in NAMES},
    )
    with ocp.StandardCheckpointer() as checkpointer:
        by_orbax = checkpointer.restore(FIXTURES / "checkpoint", like)
    return by_orbax, pickle.loads((FIXTURES / "checkpoint.pickle").read_bytes())


@pytest.mark.parametrize("name", NAMES)
def test_a_raw_checkpoint_resumes(restored, name):
    for saved in restored:
        assert_as_released(run_of(name).advance(saved[name], NEXT_KEY)[1], f"{name}/after")


@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict_of_format_2_resumes(name):
    """The fixture was made from the raw checkpoints, so it also shows that those convert."""
    saved = flax.serialization.msgpack_restore(
        (FIXTURES.parent / "checkpoint-v2.msgpack").read_bytes()
    )
    run = run_of(name)
    assert_as_released(run.advance(run.load(saved[name]), NEXT_KEY)[1], f"{name}/after")


@pytest.mark.parametrize("name", NAMES)
def test_a_key_starts_the_same_run(name):
    run = run_of(name)
    assert_as_released(run.advance(run.start(), START_KEY)[1], f"{name}/before")


def test_a_spec_builds_the_same_batch():
    envs = jaxenvs.make_vec(jaxenvs.Spec.from_json((FIXTURES / "spec.json").read_bytes()))
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(START_KEY), NEXT_KEY, 4)
    assert_as_released(jax.tree.leaves(traj), "spec")


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_loads_and_recovers_its_env(name, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(FIXTURES / "datasets"))
    dataset = minari.load_dataset(name)
    assert dataset.env_spec.entry_point == "jaxenvs.adapters.minari_env:make_env"
    assert_as_released(jax.tree.leaves(jaxenvs.adapters.from_minari(dataset)), f"{name}/stored")
    assert_as_released(play(dataset.recover_environment()), f"{name}/recovered")
