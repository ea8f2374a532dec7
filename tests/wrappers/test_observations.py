"""TransformObservation, TransformReward, FlattenObservation and FrameStack."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_array_equal

import jaxenvs
from jaxenvs import wrappers
from tests.fakes import Counter
from tests.wrappers.fakes import BOTH, KEY, NEXT_OBS, OBS, PUSH, RETURNS, VALID, Row, play


@pytest.fixture(scope="module")
def padded():
    return jaxenvs.make_vec([Row(1), Row(3, base=10.0)], 1)


def test_both_observations_are_transformed(counters):
    envs = wrappers.TransformObservation(counters, lambda n: {"z": n, "a": jnp.stack([n, -n]) + 1})
    _, ts = play(envs)
    assert_array_equal(ts.obs["a"][..., 1], 1 - OBS)
    assert_array_equal(ts.next_obs["a"][..., 0], 1 + NEXT_OBS)
    assert list(envs.single_observation_space) == ["z", "a"]
    assert envs.single_observation_space["z"] == counters.single_observation_space
    assert envs.observation_space["a"] == Box(-np.inf, np.inf, (2, 2), np.float32)


def test_only_real_rewards_are_transformed_and_totals_stay_raw(counters):
    _, ts = play(wrappers.TransformReward(counters, lambda reward: reward + 4))
    assert_array_equal(ts.reward, 5 * VALID)
    assert_array_equal(ts.episode_return, RETURNS)


def test_a_stack_repeats_a_first_frame_and_next_obs_extends_the_old_one(counters):
    envs = wrappers.FrameStack(counters, 3)
    _, ts = play(envs)
    zero, one, two = [0, 0, 0], [0, 0, 1], [0, 1, 2]
    obs = [[zero, zero], [one, one], [two, one], [zero, two], [zero, zero], [one, one]]
    assert ts.obs.tolist() == obs
    obs[3][0] = [1, 2, 3]
    assert ts.next_obs.tolist() == obs
    assert envs.single_observation_space == Box(0, np.inf, (3,), np.float32)


def test_without_autoreset_the_last_stack_stays_until_a_reset():
    envs = wrappers.FrameStack(jaxenvs.make_vec(Counter(2), 2, autoreset=False), 2)
    _, ts = play(envs)
    assert ts.obs[:, 0].tolist() == [[0, 0], [0, 1], [1, 2], [1, 2], [1, 2], [1, 2]]
    assert ts.obs[:, 1].tolist() == [[0, 0], [0, 1], [0, 1], [1, 2], [0, 0], [0, 1]]


def test_a_scalar_is_flattened_to_a_vector(counters):
    _, ts = play(wrappers.FlattenObservation(counters))
    assert_array_equal(ts.obs, OBS[..., None], strict=True)
    assert_array_equal(ts.next_obs, NEXT_OBS[..., None], strict=True)


class Assorted(Counter):
    @property
    def observation_space(self):
        pair = Tuple([Discrete(3, start=-1), MultiBinary(2)])
        grid = MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 5]])
        return Dict([("z", Box(0, 1, (2, 2))), ("m", pair), ("a", grid)])

    def reset(self, key):
        return key, jaxenvs.TimeStep(jaxenvs.sample(self.observation_space, key))

    def step(self, key, action):
        return self.reset(jax.random.split(key)[0])


def test_flattening_follows_the_space_as_gymnasium_does():
    raw = jaxenvs.make_vec(Assorted(), 5)
    envs, space = wrappers.FlattenObservation(raw), raw.single_observation_space
    obs = jax.tree.map(np.asarray, raw.reset(KEY)[1].obs)
    rows = [
        gymnasium.spaces.flatten(space, jax.tree.map(lambda x, i=i: x[i], obs)) for i in range(5)
    ]
    assert_array_equal(envs.reset(KEY)[1].obs, rows)
    assert envs.single_observation_space == gymnasium.spaces.flatten_space(space)

    stacked = wrappers.FrameStack(raw, 2)
    assert list(stacked.single_observation_space) == ["z", "m", "a"]
    assert jaxenvs.contains(stacked.observation_space, stacked.reset(KEY)[1].obs)


def test_masks_are_stacked_and_flattened_with_their_observations(padded):
    envs = wrappers.FlattenObservation(wrappers.FrameStack(padded, 2))
    _, ts = envs.step(envs.reset(KEY)[0], PUSH)
    assert ts.obs.tolist() == [[1, 0, 0, 2, 0, 0], [10, 10, 10, 11, 11, 11]]
    assert_array_equal(ts.obs_mask, ts.obs != 0)


def test_the_mask_follows_padding_through_a_function(padded):
    envs = wrappers.TransformObservation(padded, lambda x: (x[::-1] + 1, x.sum()))
    flipped, total = envs.reset(KEY)[1].obs_mask
    assert flipped.tolist() == [[False, False, True], [True, True, True]]
    assert total.tolist() == [True, True]


def test_a_function_that_makes_a_non_finite_value_is_a_fault(native_counters):
    envs = wrappers.TransformObservation(native_counters, lambda n: 1 / (n - 2))
    envs = wrappers.TransformReward(envs, lambda reward: 1 / reward)
    state, ts = play(envs)
    assert_array_equal(ts.fault, (NEXT_OBS == 2) * int(jaxenvs.Fault.NONFINITE_OBS))
    with pytest.raises(jaxenvs.FaultError, match="envs 0, 1 gave a non-finite observation"):
        envs.raise_faults(state)
    envs.raise_faults(state, ignore=jaxenvs.Fault.NONFINITE_OBS)

    envs = wrappers.TransformReward(native_counters, lambda reward: jnp.log(-reward))
    _, ts = envs.step(envs.reset(KEY)[0], PUSH, BOTH)
    assert ts.fault.tolist() == [jaxenvs.Fault.NONFINITE_REWARD] * 2


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda e: wrappers.FrameStack(e, 0), "n must be an int"),
        (lambda e: wrappers.FrameStack(Counter(), 2), "wraps a batch, not a Counter"),
        (lambda e: wrappers.TransformReward(e, 2.0), "needs a function"),
        (lambda e: wrappers.TransformReward(e, lambda r: r[None]), "must be a scalar"),
        (lambda e: wrappers.TransformReward(e, lambda r: max(r, 0)), "use jax.numpy"),
        (lambda e: wrappers.TransformObservation(e, np.sqrt), "use jax.numpy"),
        (lambda e: wrappers.TransformObservation(e, lambda x: None), "must give arrays"),
        (lambda e: wrappers.TransformObservation(e, abs, Box(0, 1, (2,))), "a space that fits"),
        (lambda e: wrappers.TransformObservation(e, abs, Discrete(4)), "a space that fits"),
    ],
)
def test_mistakes_are_refused_when_the_wrapper_is_made(native_counters, wrap, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        wrap(native_counters)


def test_a_hook_may_edit_a_dict_in_place():
    class AddsFive(wrappers.Wrapper):
        def on_timestep(self, memory, ts):
            for obs in (ts.obs, ts.next_obs):
                obs["n"] = obs["n"] + 5
            return memory, ts

    envs = wrappers.TransformObservation(jaxenvs.make_vec(Counter(), 1), lambda obs: {"n": obs})
    assert AddsFive(envs).reset(KEY)[1].obs["n"].tolist() == [5]
