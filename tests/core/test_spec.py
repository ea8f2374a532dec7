import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxenvs
from jaxenvs import Spec, make_vec
from tests.fakes import Counter

SAVED = (Path(__file__).parents[1] / "fixtures" / "spec-v1.json").read_text()


def test_a_saved_spec_of_format_1_opens():
    envs = make_vec(Spec.from_json(SAVED))
    assert (envs.task_names, envs.task_ids.tolist()) == (("CartPole-v1", "Acrobot-v1"), [0, 0, 1])
    assert (envs.action_repeat, envs.autoreset) == (2, False)
    assert envs.spec.env_kwargs == ({"x_threshold": np.inf}, {"dt": 0.1})
    assert envs.spec.options["per_env"]["gravity"].tolist() == [1, 2, 3]
    assert json.loads(envs.spec.to_json()) == json.loads(SAVED)


def test_a_rebuilt_batch_gives_the_same_run():
    envs = make_vec(
        "Pendulum-v1", 2, max_episode_steps=3, per_env={"g": [1.0, 9.0]}, m=np.float32(2)
    )
    spec = Spec.from_json(envs.spec.to_json())
    assert spec == envs.spec
    assert spec != make_vec("Pendulum-v1", 2).spec
    key = jax.random.key(0)
    ours, theirs = (
        jaxenvs.rollout(batch, jaxenvs.random_policy(batch), batch.reset(key), key, 5)[1]
        for batch in (envs, make_vec(spec))
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_overrides_beat_saved_options_even_where_they_equal_the_default():
    saved = Spec.from_json(SAVED)
    envs = make_vec(saved, 4, action_repeat=1, autoreset=True, per_env=None, gravity=9.8)
    assert (envs.num_envs, envs.action_repeat, envs.autoreset) == (8, 1, True)
    assert envs.spec.options == {"max_episode_steps": 50, "autoreset": True, "action_repeat": 1}
    assert envs.spec.env_kwargs[1] == {"dt": 0.1, "gravity": 9.8}
    assert "max_episode_steps" not in make_vec(saved, max_episode_steps=None).spec.options


def test_the_resolved_backend_is_saved():
    with make_vec("CartPole-v1", 1, backend="gymnasium", workers=0) as envs:
        text = envs.spec.to_json()
    with make_vec(Spec.from_json(text)) as envs:
        assert envs.backend == "gymnasium"


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le"])
def test_a_byte_order_mark_and_crlf(encoding):
    text = "\ufeff" + SAVED.replace("\n", "\r\n")
    assert Spec.from_json(text.encode(encoding) if encoding else text) == Spec.from_json(SAVED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "version 2.*Upgrade"),
        ('"format_version": 1,', "", "no jaxenvs spec"),
        ('"num_envs"', '"numenvs"', "unknown field 'numenvs'. Did you mean 'num_envs'"),
        ('"autoreset"', '"auto_reset"', "unknown option 'auto_reset'"),
        ('"jax",', "", "one str for each id"),
        ('"autoreset": false', '"autoreset": false, "autoreset": true', "given twice"),
        ('"autoreset": false', '"autoreset": "false"', "True or False"),
        ('"$array"', '"$arary"', "cannot be read"),
        ('"float', '"int', "cannot hold all its values"),
        ("}", "", "not valid JSON"),
    ],
)
def test_a_damaged_spec_gets_a_clear_error(old, new, message):
    assert old in SAVED
    with pytest.raises(jaxenvs.Error, match=message):
        make_vec(Spec.from_json(SAVED.replace(old, new)))


def test_what_json_cannot_hold_is_refused_by_name():
    with pytest.raises(jaxenvs.Error, match="option randomize is a function"):
        make_vec("CartPole-v1", 1, randomize=lambda key: {}).spec.to_json()
    with pytest.raises(jaxenvs.Error, match=r"Counter.*Register"):
        make_vec(Counter(), 1).spec.to_json()
