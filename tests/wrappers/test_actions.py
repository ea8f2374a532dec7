"""ClipAction, RescaleAction and StickyAction."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal

import jaxenvs
from jaxenvs import Fault, wrappers
from tests.wrappers.fakes import BOTH, FIRST, KEY, SECOND, GymMirror, Mirror, Row


@pytest.fixture(scope="module", params=["native", "host"])
def mirrors(request):
    is_native = request.param == "native"
    with jaxenvs.make_vec(
        Mirror() if is_native else GymMirror, 2, workers=None if is_native else 0
    ) as envs:
        yield envs


def column(*values):
    return np.array(values, np.float32)[:, None]


@pytest.mark.parametrize(
    ("wrap", "space", "seen"),
    [
        (wrappers.ClipAction, Box(-np.inf, np.inf, (1,)), [2, 2, 3, 6]),
        (wrappers.RescaleAction, Box(-1, 1, (1,)), [2, 6, 10, 22]),
        (lambda envs: wrappers.RescaleAction(envs, 1, [9]), Box(1, 9, (1,)), [1, 2, 3, 6]),
    ],
)
def test_actions_are_mapped_to_the_envs_bounds(mirrors, wrap, space, seen):
    envs = wrap(mirrors)
    assert envs.single_action_space == space
    assert envs.action_space.shape == (2, 1)
    state, ts = envs.step(envs.reset(KEY)[0], column(-1, 1), BOTH)
    assert ts.obs.ravel().tolist() == seen[:2]
    state, ts = envs.step(state, column(3, np.nan), FIRST)
    assert ts.obs.ravel().tolist() == [seen[2], seen[1]]
    state, ts = envs.step(envs.reset_where(state, FIRST)[0], column(np.inf, 9), SECOND)
    assert ts.obs.ravel().tolist() == [0, seen[3]]
    envs.raise_faults(state)


@pytest.mark.parametrize(
    "wrap",
    [wrappers.ClipAction, wrappers.RescaleAction, lambda envs: wrappers.StickyAction(envs, 1.0)],
)
def test_a_bad_action_is_not_made_good(mirrors, wrap):
    envs = wrap(wrappers.NormalizeReward(mirrors))
    step = jax.jit(envs.step)
    for bad in (np.nan, np.inf):
        state, _ = step(envs.reset(KEY)[0], column(1, 1))
        with pytest.raises(jaxenvs.UsageError, match=rf"action \[{bad}\] for env 1 .* not finite"):
            envs.step(state, column(1, bad))
        state, ts = step(state, column(1, bad))
        assert ts.fault.tolist() == [0, Fault.INVALID_ACTION]
        assert ts.episode_length.tolist() == [2, 2]
        assert ts.obs[1] == 2
        assert wrappers.statistics(state).reward.count == 4  # Inside, the stand-in's step is real.
        with pytest.raises(jaxenvs.FaultError, match="env 1 got an out-of-range"):
            envs.raise_faults(state)


@pytest.mark.parametrize("bad", [2, -1, 2**32])
def test_sticking_does_not_hide_an_out_of_range_action(native_counters, bad):
    envs = wrappers.StickyAction(native_counters, 1.0)
    state, _ = envs.step(envs.reset(KEY)[0], np.array([1, 1]))
    with pytest.raises(jaxenvs.UsageError, match=r"for env 0 .* out of range"):
        envs.step(state, np.array([bad, 0]))


def test_a_replaced_action_is_never_repeated(native_counters):
    envs = wrappers.StickyAction(native_counters, 1.0)
    step = jax.jit(envs.step)
    state, ts = step(envs.reset(KEY)[0], np.array([7, 0]))
    assert ts.fault.tolist() == [Fault.INVALID_ACTION, 0]
    assert step(state, np.array([1, 1]))[1].info["action"].tolist() == [1, 0]


@pytest.mark.parametrize("actions", [np.zeros((2, 1), int), np.zeros(2), {"a": column(1, 1)}])
def test_a_wrong_dtype_shape_or_tree_is_refused(actions):
    envs = wrappers.RescaleAction(jaxenvs.make_vec(Mirror(), 2))
    with pytest.raises(jaxenvs.UsageError, match=r"actions is .* needs float32\[2,1\]"):
        jax.eval_shape(lambda: envs.step(envs.reset(KEY)[0], actions))


def test_a_stopped_envs_action_is_ignored():
    envs = wrappers.ClipAction(jaxenvs.make_vec(Mirror(limit=1), 2, autoreset=False))
    state, _ = envs.step(envs.reset(KEY)[0], column(3, 3), FIRST)
    state, ts = envs.step(state, column(np.nan, 9), BOTH)
    assert ts.obs.ravel().tolist() == [3, 6]
    with pytest.raises(jaxenvs.UsageError, match="for env 0"):
        envs.step(envs.reset_where(state, FIRST)[0], column(np.nan, np.nan), BOTH)


def test_each_task_of_a_mixed_batch_keeps_its_own_bounds():
    mixed = jaxenvs.make_vec([Mirror(), Mirror(high=4.0)], 1)
    envs = wrappers.ClipAction(wrappers.RescaleAction(wrappers.StickyAction(mixed, 0.0)))
    assert envs.single_action_space == Box(-np.inf, np.inf, (1,))
    state, ts = envs.step(envs.reset(KEY)[0], column(5, 5))
    assert ts.obs.ravel().tolist() == [6, 4]
    envs, state = envs.take(state, [1])
    assert envs.step(state, column(0))[1].obs.tolist() == [[3]]


def test_each_task_of_a_mixed_batch_keeps_its_own_action_set():
    envs = wrappers.StickyAction(jaxenvs.make_vec([Row(1), Row(3)], 1), 1.0)
    assert envs.single_action_space is None
    assert envs.action_mask.sum(axis=1).tolist() == [2, 4]
    state, ts = envs.step(envs.reset(KEY)[0], np.array([1, 3]))
    assert ts.info["action"].tolist() == [1, 3]
    with pytest.raises(jaxenvs.UsageError, match="action 3 for env 0"):
        envs.step(state, np.array([3, 3]))


def test_an_episodes_first_action_never_sticks(mirrors):
    envs = wrappers.StickyAction(mirrors, 1.0)
    state, _ = envs.reset(KEY)
    seen = []
    for action, active in [(1, FIRST), (2, BOTH), (3, BOTH), (4, BOTH)]:
        state, ts = envs.step(state, column(action, action), active)
        seen.append(ts.reward.tolist())
    assert seen == [[1, 0], [1, 2], [1, 2], [4, 2]]
    state, _ = envs.step(state, column(5, 5), BOTH)
    state, ts = envs.step(envs.reset_where(state, SECOND)[0], column(6, 6), BOTH)
    assert ts.reward.tolist() == [4, 6]


def stuck(envs, state, active):
    """Whether each step of each env repeated, for envs that are told 1, 2, 3 and so on."""

    def advance(carry, active):
        state, count = carry
        count = count + active.astype(np.float32)
        state, ts = envs.step(state, count[:, None], active)
        return (state, count), ts.reward != count

    start = state, np.zeros(envs.num_envs, np.float32)
    repeats = np.asarray(jax.lax.scan(advance, start, active)[1])
    return [repeats[active[:, i], i] for i in range(envs.num_envs)]


def test_an_envs_draws_depend_on_the_key_its_index_and_its_own_steps():
    envs = wrappers.StickyAction(jaxenvs.make_vec(Mirror(limit=10**6), 8), 0.25)
    state, _ = envs.reset(KEY)
    whole = np.array(stuck(envs, state, np.ones((1000, 8), bool)))
    assert_allclose(whole.mean(), 0.25, atol=0.02)
    assert np.abs(np.corrcoef(whole) - np.eye(8)).max() < 0.15

    smaller, _ = envs.take(state, [5, 2])
    pauses = np.random.default_rng(0).random((1000, 2)) < 0.5
    for draws, index in zip(stuck(smaller, smaller.reset(KEY)[0], pauses), [5, 2], strict=True):
        assert_array_equal(draws, whole[index, : len(draws)])
    other = stuck(smaller, smaller.reset(KEY + 1)[0], pauses)[0]
    assert (other != whole[5, : len(other)]).any()


def test_two_sticky_wrappers_draw_apart():
    envs = jaxenvs.make_vec(Mirror(limit=10**6), 8)
    envs = wrappers.StickyAction(wrappers.StickyAction(envs, 0.5), 0.5)
    repeats = stuck(envs, envs.reset(KEY)[0], np.ones((500, 8), bool))
    assert_allclose(np.mean(repeats), 0.75, atol=0.03)


def test_mistakes_are_refused_when_the_wrapper_is_made(native_counters):
    boxed = jaxenvs.make_vec(Mirror(), 2)
    for wrap, message in [
        (lambda: wrappers.ClipAction(native_counters), "needs continuous actions"),
        (lambda: wrappers.RescaleAction(native_counters), "needs continuous actions"),
        (lambda: wrappers.RescaleAction(wrappers.ClipAction(boxed)), "needs bounded actions"),
        (lambda: wrappers.RescaleAction(boxed, 1, 1), "below its maximum"),
        (lambda: wrappers.RescaleAction(boxed, [0, 0], 1), "shaped like one env's action"),
        (lambda: wrappers.StickyAction(boxed, 1.5), "from 0 to 1"),
        (lambda: wrappers.StickyAction(boxed, np.nan), "from 0 to 1"),
    ]:
        with pytest.raises(jaxenvs.UsageError, match=message):
            wrap()
