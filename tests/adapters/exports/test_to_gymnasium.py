"""`to_gymnasium`, against Gymnasium's own checker."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.adapters import to_gymnasium
from jaxenvs.registry.builtin import BUILTIN
from tests.adapters.exports.native_fakes import Drifter
from tests.fakes import Counter

# Between them, these have Box, Tuple and Dict observations, and Box and Discrete actions.
KINDS = ("Pendulum-v1", "Blackjack-v1", "BitFlip-v0")


# Gymnasium's own CartPole and Pendulum get these two remarks on their spaces.
@pytest.mark.filterwarnings("ignore:.*A Box observation space m...mum value is -?infinity")
@pytest.mark.filterwarnings("ignore:.*we recommend using a symmetric and normalized space")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in KINDS else pytest.mark.slow) for name in BUILTIN],
)
def test_every_native_env_passes_gymnasiums_checker(name):
    if isinstance(jaxenvs.make(name), jaxenvs.MultiAgentEnv):
        pytest.skip("A Gymnasium env has one agent.")
    check_env(to_gymnasium(name, render_mode="rgb_array"))


def test_values_have_gymnasiums_types_and_both_flags_show():
    env = to_gymnasium(Counter(3), max_episode_steps=3)
    assert env.metadata["render_modes"] == []
    assert not hasattr(env, "compute_reward")
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    assert env.reset(seed=0) == (0, {"start": 1})
    assert env.step(1) == (1, 1.0, False, False, {"action": 1})
    twin = copy.deepcopy(env)
    for bad, message in [
        (2, "out of range"),
        (2**32, "out of range"),
        (0.5, "Cast"),
        ([0], "shape"),
    ]:
        with pytest.raises(jaxenvs.UsageError, match=message):
            env.step(bad)
    assert env.step(np.int64(0))[0] == twin.step(0)[0] == 2
    obs, *rest = env.step(0)
    assert rest == [1.0, True, True, {"action": 0, "score": 3.0}]
    assert list(map(type, rest)) == [float, bool, bool, dict]
    assert obs == 3
    assert obs.flags.writeable
    with pytest.raises(gymnasium.error.ResetNeeded, match="has ended"):
        env.step(0)


def test_a_seed_fixes_this_start_and_the_later_ones():
    env = to_gymnasium(Drifter())

    def starts(seed):
        return [tuple(env.reset(seed=s)[0]) for s in (seed, None, None)]

    assert starts(0) == starts(np.int64(0))
    assert len({*starts(0), *starts(1), *starts(2**32), *starts(2**70)}) == 12
    with pytest.raises(jaxenvs.UsageError, match="seed must be"):
        env.reset(seed=-1)
    with pytest.raises(jaxenvs.UsageError, match="would be ignored"):
        env.reset(options={"low": -0.1})


def test_the_spec_rebuilds_the_env_from_json():
    spec = to_gymnasium("MountainCar-v0", max_episode_steps=2).spec
    env = gymnasium.make(gymnasium.envs.registration.EnvSpec.from_json(spec.to_json()))
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(2)] == [False, True]


def test_a_wrapped_batch_keeps_its_statistics_over_resets():
    env = to_gymnasium(wrappers.NormalizeReward(jaxenvs.make_vec(Counter(1), 1)))
    for _ in range(3):
        env.reset()
        env.step(0)
    assert wrappers.statistics(env.batch_state).reward.count == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_gymnasium("CartPol-v1"), "Did you mean 'CartPole-v1'"),
        (lambda: to_gymnasium(Counter(), render_mode="human"), "HumanRendering"),
        (lambda: to_gymnasium(Counter(), num_envs=2), "takes no num_envs"),
        (lambda: to_gymnasium(jaxenvs.make_vec(Counter(), 2)), "to_gymnasium_vector"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        call()


def test_gymnasium_make_can_raise_the_limit():
    env = gymnasium.make(to_gymnasium("MountainCar-v0").spec, max_episode_steps=201)
    env.reset(seed=0)
    assert [env.step(1)[3] for _ in range(201)].index(True) == 200
