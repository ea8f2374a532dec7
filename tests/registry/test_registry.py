import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxenvs
from jaxenvs import make, make_vec
from jaxenvs.registry import ids
from tests.fakes import Counter


@pytest.fixture(autouse=True)
def _forget_registrations():
    yield
    ids._entries.cache_clear()


def length_of_an_episode(envs):
    return jaxenvs.evaluate(envs, jaxenvs.random_policy(envs), jax.random.key(0), 1).lengths.item()


def test_a_registered_limit_is_used_and_can_be_replaced():
    jaxenvs.register("Counter-v0", Counter, max_episode_steps=4)
    assert length_of_an_episode(make_vec("Counter-v0", 1, limit=9)) == 4
    assert length_of_an_episode(make_vec(make("Counter-v0"), 1, limit=9)) == 4
    assert length_of_an_episode(make_vec("Counter-v0", 1, limit=9, max_episode_steps=6)) == 6
    with pytest.warns(jaxenvs.EnvWarning, match="already registered"):
        jaxenvs.register("Counter-v0", lambda size=2: Counter(size))
    assert make("Counter-v0", size=7).limit == 7
    with pytest.raises(jaxenvs.Error, match="sise"):
        make("Counter-v0", sise=7)


def test_env_kwargs_settle_a_clash_with_an_option():
    class Clashing(Counter):
        workers: int = 0

    assert make_vec(Clashing, 1, env_kwargs={"workers": 3}).spec.env_kwargs == ({"workers": 3},)


@pytest.mark.parametrize("build", [make, make_vec])
@pytest.mark.parametrize("typo", ["Cartpole-v1", "CartPole-v9", "CartPol-v1"])
def test_a_wrong_id_suggests_the_nearest(build, typo):
    with pytest.raises(jaxenvs.Error, match="Did you mean 'CartPole-v1'"):
        build(typo)


@pytest.mark.parametrize("count", [0, -1, 2.0, "4", True, [1, 2]])
def test_a_wrong_count(count):
    with pytest.raises(jaxenvs.Error, match="num_envs"):
        make_vec("CartPole-v1", count)


def test_numpy_integers_are_counts():
    assert make_vec("CartPole-v1", np.int64(3)).num_envs == 3


def test_an_installed_package_offers_ids_through_an_entry_point(tmp_path):
    metadata = tmp_path / "plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[jaxenvs.envs]\nTilted-v0 = plugin:tilted\n")
    (tmp_path / "plugin.py").write_text(
        "import jaxenvs\ndef tilted(): return jaxenvs.make('CartPole-v1', max_episode_steps=7)"
    )
    script = "import jaxenvs; print(jaxenvs.make('Tilted-v0').max_episode_steps)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"7\n"
