import dataclasses
import typing

import jax
import numpy as np
import pytest

import jaxenvs
from jaxenvs.envs.classic import CartPole
from tests.fakes import Counter, Wanderer

KEY = jax.random.key(0)


def test_an_env_is_a_frozen_pytree_of_its_fields():
    env = Counter(limit=2)
    assert jax.tree.leaves(env) == [2]
    with pytest.raises(dataclasses.FrozenInstanceError):
        env.limit = 5
    assert jax.jit(lambda env: env.step(1.0, 0)[1].done)(env)


def test_make_adds_the_time_limit_and_shows_the_fields():
    env = jaxenvs.make("Pendulum-v1", g=3.0, max_episode_steps=2)
    assert (env.g, env.replace(g=4.0).g, env.replace(g=4.0).max_episode_steps) == (3.0, 4.0, 2)
    _, ts = jax.lax.scan(env.step, env.reset(KEY)[0], np.zeros((2, 1), np.float32))
    assert ts.truncated.tolist() == [False, True]


def test_rekey_changes_the_future_and_nothing_else():
    env, still = Wanderer(), np.zeros(2, np.float32)
    state, _ = env.reset(KEY)
    planned = jaxenvs.rekey(state, jax.random.PRNGKey(1))
    np.testing.assert_array_equal(planned[0], state[0])
    assert (env.step(planned, still)[1].obs != env.step(state, still)[1].obs).all()


def test_rekey_gives_each_key_its_own_value_and_keeps_its_kind():
    state = {"one": KEY, "many": jax.random.split(jax.random.key(0, impl="rbg"), 2), "twin": KEY}
    fresh = jaxenvs.rekey(state, KEY)
    assert fresh["one"] != fresh["twin"]
    assert fresh["many"][0] != fresh["many"][1]
    assert fresh["many"].dtype == state["many"].dtype


def test_rekey_refuses_a_state_with_no_key():
    with pytest.raises(jaxenvs.Error, match="no typed key"):
        jaxenvs.rekey(Counter().reset(KEY)[0], KEY)


def test_reprs_are_short():
    envs = jaxenvs.make_vec(Counter(), 1000)
    assert repr(envs) == "VecEnv(1000 x Counter, backend='jax')"
    text = repr(envs.reset(KEY)[1])
    assert "reward=float32[1000]" in text
    assert "info=Info(action=int32[1000], score=float32[1000], start=int32[1000])" in text
    assert len(text) < 600


def test_fields_are_what_their_author_means():
    class Moon(CartPole):
        gravity = 1.6
        x_threshold: float = 1.0
        mode: str = "easy"
        goal: jax.Array = np.zeros(2)

    assert (Moon().gravity, Moon(gravity=2.0).gravity, Moon().x_threshold) == (1.6, 2.0, 1.0)
    traced = {path[0].name for path, _ in jax.tree.leaves_with_path(Moon())}
    assert traced >= {"gravity", "goal"}
    assert not traced & {"x_threshold", "mode"}


def test_a_generic_subclass_may_name_its_bases_in_either_order():
    Item = typing.TypeVar("Item")

    class Before(typing.Generic[Item], jaxenvs.Env):
        size: int = 1

    class After(jaxenvs.Env[int], typing.Generic[Item]):
        size: int = 2

    assert jax.tree.leaves([Before[str](), After[str]()]) == [1, 2]
