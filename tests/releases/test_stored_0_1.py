"""What was stored with release 0.1 opens, and goes on with the same numbers."""

import flax.serialization
import jax
import pytest

import jaxenvs
from jaxenvs import upgrade
from tests.releases.make_fixtures import DATASETS, play, records
from tests.releases.runs import NAMES, NEXT_KEY, START_KEY, make, run_of
from tests.releases.stored import (
    FIXTURES,
    assert_as_released,
    assert_close,
    assert_same,
    shapes_of,
    upgraded,
)

FOLDER = FIXTURES / "release-0.1"
# The other runs have nothing in their states that these lack.
DISTINCT = ["randomize", "no_autoreset", "keys_and_infos", "mixed", "every_wrapper", "her"]
RUNS = [pytest.param(name, marks=() if name in DISTINCT else pytest.mark.slow) for name in NAMES]


@pytest.fixture(scope="module")
def pickled():
    with (FOLDER / "checkpoint.pickle").open("rb") as file:
        return upgrade.load_pickle(file)


@pytest.mark.slow
def test_orbax_and_pickle_give_the_same_states(pickled):
    like = {name: shapes_of(run_of(name).start) for name in NAMES}
    assert_same(upgraded(FOLDER / "checkpoint", like), pickled)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.sample(3)
def test_a_raw_checkpoint_resumes(pickled, name):
    assert_as_released(FOLDER, f"{name}/after", run_of(name).advance(pickled[name], NEXT_KEY)[1])


@pytest.mark.parametrize("name", RUNS)
def test_a_state_dict_that_was_made_from_it_resumes(name):
    saved = flax.serialization.msgpack_restore((FIXTURES / "checkpoint-v2.msgpack").read_bytes())
    run = run_of(name)
    assert_as_released(FOLDER, f"{name}/after", run.advance(run.load(saved[name]), NEXT_KEY)[1])


@pytest.mark.parametrize("name", RUNS)
def test_a_key_starts_the_same_run(name):
    run = run_of(name)
    assert_as_released(FOLDER, f"{name}/before", run.advance(run.start(), START_KEY)[1])


def without_raw_fields(node):
    return node._with_only(()) if hasattr(node, "raw_obs") else node


def test_records_and_what_flax_stored_open():
    with (FOLDER / "records.pickle").open("rb") as file:
        kept, others = upgrade.load_pickle(file)
    expected = records()
    expected["evaluation"] = expected["evaluation"].replace(info=None)  # It had none then.
    today = expected["pair"]
    expected = jax.tree.map(without_raw_fields, expected, is_leaf=lambda x: hasattr(x, "raw_obs"))
    assert jax.tree.structure(kept) == jax.tree.structure(expected)
    assert_close(kept, expected)
    assert others["spec"] == make("Pendulum-v1", g=9.0).spec
    assert others["video"].path.name == "video.gif"

    pair = flax.serialization.from_state_dict(today, others["flax_dict"])
    assert_same(pair, kept["pair"])
    state, _ = run_of("frozen").start()
    assert_close(flax.serialization.from_bytes(state, others["flax_bytes"]), state)


def test_a_spec_builds_the_same_batch():
    envs = jaxenvs.make_vec(jaxenvs.Spec.from_json((FOLDER / "spec.json").read_bytes()))
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(START_KEY), NEXT_KEY, 4)
    assert_as_released(FOLDER, "spec", traj)


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_loads_and_recovers_its_env(name, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(FOLDER / "datasets"))
    dataset = minari.load_dataset(name)
    assert dataset.env_spec.entry_point == "jaxenvs.adapters.minari_env:make_env"
    assert_as_released(FOLDER, f"{name}/stored", jaxenvs.adapters.from_minari(dataset))
    assert_as_released(FOLDER, f"{name}/recovered", play(dataset.recover_environment()))
