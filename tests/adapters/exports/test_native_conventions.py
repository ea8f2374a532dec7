"""Seeds, descriptions, attributes and copies of the exports of native envs."""

import copy
import functools
import pickle

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.adapters import to_gymnasium, to_gymnasium_vector, to_sb3
from jaxenvs.registry.builtin import BUILTIN
from tests.adapters.exports.fakes import Diary, assert_same
from tests.adapters.exports.native_fakes import Drifter
from tests.fakes import Counter

STILL = np.zeros((4, 2))
SOME = np.array([True, False, True, False])


@pytest.fixture(scope="module")
def single():
    return to_gymnasium(Drifter())


@pytest.mark.parametrize(
    ("layout", "strategy"),
    [
        ("mixed", "prefetch"),
        ("mesh", "gather"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                ("plain", "prefetch"),
                ("plain", "gather"),
                ("mixed", None),
                ("mesh", None),
            ]
        ),
    ],
)
def test_a_list_of_seeds_starts_each_env_as_a_single_export(single, layout, strategy):
    options = {"reset_strategy": strategy} if strategy else {}
    if layout == "mesh":
        options["mesh"] = jax.make_mesh((2,), ("envs",))
    source, count = ([Drifter()] * 2, [1, 3]) if layout == "mixed" else (Drifter(), 4)
    envs = jaxenvs.make_vec(source, count, **options)
    ours = to_gymnasium_vector(envs)
    theirs = SyncVectorEnv([lambda: copy.deepcopy(single)] * 4)

    def run(env):
        seen = [env.reset(seed=[7, 2**40, 7, 0])[0], env.step(STILL)[0]]
        seen.append(env.reset(seed=[1, 2, 3, 4], options={"reset_mask": SOME})[0])
        return [*seen, env.step(STILL)[0]]

    assert_allclose(run(ours), run(theirs), atol=1e-6)

    whole = ours.reset(seed=5)[0]
    assert_array_equal(whole, envs.reset(jax.random.key(5))[1].obs)
    moved = ours.step(STILL)[0]
    some = ours.reset(seed=5, options={"reset_mask": SOME})[0]
    assert_allclose(some, np.where(SOME[:, None], whole, moved), atol=1e-6)


def test_in_a_mixed_batch_each_env_is_seeded_in_its_own_way(single):
    class Walker(Diary):
        def __init__(self):
            super().__init__()
            self.action_space = Drifter().action_space

    options = {"workers": 0, "probe_steps": 0, "info_spec": {"floor": 0}}
    with jaxenvs.make_vec([Walker, Drifter()], **options) as envs:
        env = to_gymnasium_vector(envs)
        expected = [Walker().reset(seed=3)[0], single.reset(seed=8)[0]]
        assert_allclose(env.reset(seed=[3, 8])[0], expected, atol=1e-6)
        with pytest.raises(jaxenvs.UsageError, match="frozen"):
            env.set_attr("floor", 9)
        assert env.reset()[1]["floor"][0] == 0


def test_a_seed_repeats_the_episode_under_a_normaliser():
    env = to_gymnasium_vector(wrappers.NormalizeReward(jaxenvs.make_vec(Drifter(), 4)))
    first, second = ([env.reset(seed=1)[0], env.step(STILL)[0]] for _ in range(2))
    assert_allclose(first, second, atol=1e-6)


def test_np_random_decides_an_unseeded_reset(single):
    def start(seed):
        single.np_random = np.random.default_rng(seed)
        return single.reset()[0].tolist()

    assert start(0) == start(0) != start(1)
    single.reset(seed=6)
    assert single.np_random_seed == 6


@pytest.fixture(scope="module")
def twos():
    return to_gymnasium(Counter(2)), jaxenvs.make_vec(Counter(2), 2)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_infos_have_the_dtypes_of_sync_vector_env(twos, mode):
    def run(env):
        return [env.reset(seed=0), *(env.step(np.array([0, 1])) for _ in range(4))]

    one, envs = twos
    theirs = SyncVectorEnv([lambda: copy.deepcopy(one)] * 2, autoreset_mode=mode)
    assert_same(run(to_gymnasium_vector(envs, mode)), run(theirs))


@pytest.mark.parametrize("name", sorted(BUILTIN.keys() & gymnasium.registry.keys()))
def test_a_built_in_id_has_gymnasiums_figures(name):
    plain, envs = gymnasium.make(name), jaxenvs.make_vec(name)
    one, vector, sb3 = to_gymnasium(envs), to_gymnasium_vector(envs), to_sb3(envs)
    for export in (one, vector, sb3):
        assert export.metadata["render_fps"] == plain.metadata["render_fps"]
    for spec in (one.spec, vector.spec, *sb3.get_attr("spec")):
        for field in ("id", "reward_threshold", "max_episode_steps", "nondeterministic"):
            assert getattr(spec, field) == getattr(plain.spec, field)


def test_a_spec_builds_the_same_export_again():
    envs = jaxenvs.make_vec(
        "CartPole", 2, gravity=1.6, max_episode_steps=2, render_mode="rgb_array"
    )
    env = to_gymnasium_vector(envs, "SameStep")
    again = gymnasium.make_vec(EnvSpec.from_json(env.spec.to_json()))
    assert (again.autoreset_mode, again.render_mode) == (env.autoreset_mode, "rgb_array")
    assert again.get_attr("gravity") == (1.6, 1.6)
    assert_equal(again.reset(seed=0), env.reset(seed=0))
    assert [again.step([0, 0])[3][0] for _ in range(2)] == [False, True]
    assert again.call("render")[1].shape == again.render()[1].shape

    assert to_gymnasium_vector(wrappers.NormalizeReward(envs)).spec is None
    assert to_gymnasium("CartPole-v1", max_episode_steps=-1).spec.max_episode_steps is None


def test_a_spec_keeps_the_action_masks():
    spec = to_gymnasium("Taxi-v4", action_masks=True).spec
    assert gymnasium.make(spec).has_wrapper_attr("action_masks")


def test_a_pickle_keeps_the_fields_the_goals_and_the_spec():
    env = to_gymnasium("BitFlip-v0", n_bits=3)
    obs, _ = env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    assert (twin.spec, twin.n_bits) == (env.spec, 3)
    assert twin.compute_reward(obs["desired_goal"], obs["desired_goal"], {}) == 0


def test_fields_can_be_read_but_not_set():
    env = to_gymnasium(lambda limit: Counter(limit), limit=5)
    assert env.unwrapped.limit == env.get_wrapper_attr("limit") == 5
    assert not env.has_wrapper_attr("gravity")
    with pytest.raises(jaxenvs.UsageError, match="frozen"):
        env.set_wrapper_attr("limit", 2)
    env.note = "mine"
    assert env.note == "mine"

    sb3 = to_sb3(jaxenvs.make_vec(Counter(), 3, per_env={"limit": np.array([4, 5, 6])}))
    assert sb3.get_attr("limit", [-1, 0]) == [6, 4]
    assert (sb3.has_attr("limit"), sb3.has_attr("action_masks")) == (True, False)
    assert sb3.env_is_wrapped(gymnasium.wrappers.TimeLimit, 0) == [False]


@functools.cache
def drifter(wrapper=None):
    envs = jaxenvs.make_vec(Drifter(), 1)
    return wrapper(envs) if wrapper else envs


@pytest.mark.parametrize(
    ("export", "wrapper"),
    [
        (to_gymnasium, wrappers.NormalizeObservation),
        (to_gymnasium_vector, None),
        (to_sb3, None),
        pytest.param(to_gymnasium_vector, wrappers.NormalizeObservation, marks=pytest.mark.slow),
        pytest.param(to_sb3, wrappers.NormalizeObservation, marks=pytest.mark.slow),
    ],
)
def test_a_copy_goes_on_as_the_original_does(export, wrapper):
    env = export(drifter(wrapper))
    action = np.zeros((2,) if export is to_gymnasium else (1, 2))
    env.reset()
    env.step(action)
    copies = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected, *found = ([one.step(action), one.reset()] for one in (env, *copies))
    assert_equal(found, [expected] * 2)


class Edge(Counter):
    """Shows its action, in a space whose bounds float32 rounds outwards."""

    @property
    def observation_space(self):
        return Box(-0.1, 0.1, (2,), np.float64)

    action_space = observation_space

    def reset(self, key):
        return jnp.float32(0), jaxenvs.TimeStep(obs=jnp.zeros(2))

    def step(self, state, action):
        return state, jaxenvs.TimeStep(obs=action, reward=0.0)


def test_a_value_on_a_float64_bound_stays_in_the_space():
    env = to_gymnasium(Edge())
    env.reset()
    assert env.step(np.array([-0.1, 0.1]))[0].tolist() == [-0.1, 0.1]
