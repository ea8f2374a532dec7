"""An old file that is opened in the wrong way fails loudly, and says why where it can."""

import pickle

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxenvs
from jaxenvs import upgrade, wrappers
from tests.releases.make_fixtures_0_2 import USERS_OWN
from tests.releases.runs import START_KEY, make
from tests.releases.runs_0_2 import (
    Loan,
    NoFirstAction,
    SharedLoan,
    run_of,
    shared_loans,
    taxis,
    versus,
)
from tests.releases.stored import FIXTURES, assert_same, by_orbax, shapes_of, upgraded


def template(envs):
    return {"envs": shapes_of(lambda: envs.reset(START_KEY))} | USERS_OWN


def load_pickle(path):
    with path.open("rb") as file:
        return upgrade.load_pickle(file)


def test_orbax_alone_refuses_an_old_raw_state(release_0_2):
    with pytest.raises(ValueError, match="ledger"):
        by_orbax(release_0_2 / "masks" / "raw.orbax", template(run_of("masks").envs))


def test_pickle_alone_refuses_a_state_of_release_0_1():
    path = FIXTURES / "release-0.1" / "checkpoint.pickle"
    with pytest.raises((ImportError, AttributeError), match=r"jaxenvs\.vector"):
        pickle.loads(path.read_bytes())


def test_a_new_checkpoint_opens_as_it_is(release_0_2, tmp_path):
    names = ("versus_long_return", "restored", "atari")
    new = {name: load_pickle(release_0_2 / name / "raw.pickle")["envs"] for name in names}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", new)
    assert_same(upgraded(tmp_path / "new", new), new)
    (tmp_path / "new.pickle").write_bytes(pickle.dumps(new))
    assert_same(load_pickle(tmp_path / "new.pickle"), new)


WRONG = {
    "no wrapper": ("masks", lambda: taxis(autoreset=False).envs),
    "one more wrapper": ("masks", lambda: wrappers.StickyAction(taxis(autoreset=False))),
    "autoreset": ("masks", taxis),
    "no autoreset": (
        "agents",
        lambda: wrappers.NormalizeReward(jaxenvs.make_vec(SharedLoan(), 2, autoreset=False)),
    ),
    "more envs": (
        "masks",
        lambda: NoFirstAction(
            jaxenvs.make_vec("Taxi-v4", 8, action_masks=True, is_rainy=True, autoreset=False)
        ),
    ),
    "no per_env": ("restored", lambda: wrappers.StickyAction(make())),
    "no Versus": ("versus_long_return", shared_loans),
    "a Versus": ("agents_as_envs", lambda: versus(shared_loans(), 0)),
}


@pytest.mark.parametrize("mistake", WRONG)
def test_a_template_of_another_batch_is_refused(release_0_2, mistake):
    name, build = WRONG[mistake]
    with pytest.raises(jaxenvs.UsageError, match="does not fit the template"):
        upgraded(release_0_2 / name / "raw.orbax", template(build()))


def test_a_part_of_the_tree_or_a_state_dict_is_refused(release_0_2):
    like = template(run_of("masks").envs)
    with pytest.raises(jaxenvs.UsageError, match=r"whole tree that was saved, whose keys.*'envs'"):
        upgraded(release_0_2 / "masks" / "raw.orbax", like["envs"])
    with pytest.raises(jaxenvs.UsageError, match="a state dict: restore it with no template"):
        upgraded(release_0_2 / "masks" / "state_dict.orbax", {"envs": like["envs"]})


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(jaxenvs.UsageError, match=r"no checkpoint in .*nowhere"):
        upgraded(tmp_path / "nowhere", {"weights": np.zeros(2)})


def test_flax_refuses_old_bytes_of_another_batch(release_0_2):
    data = (release_0_2 / "masks" / "raw.msgpack").read_bytes()
    for envs in (taxis(), taxis(autoreset=False).envs):
        with pytest.raises(ValueError, match=r"keys do not match|different types"):
            serialization.from_bytes(template(envs), data)


def test_a_state_dict_of_format_2_and_another_batch_is_refused_by_its_arrays(release_0_2):
    saved = load_pickle(release_0_2 / "long_return" / "state_dict.pickle")["envs"]
    for envs in (make(Loan()), wrappers.StickyAction(make(Loan())), run_of("agents").envs):
        with pytest.raises(jaxenvs.UsageError, match=r"does not match .* was absent"):
            envs.load_state_dict(saved, strict=False)
