import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters.suites.jumanji import from_jumanji

pytestmark = [pytest.mark.suites, pytest.mark.lax_promotion]
KEY = jax.random.key(0)


def make(name, **options):
    import jumanji

    return jumanji.make(name, **options)


def as_dicts(obs):
    return {k: as_dicts(v) for k, v in obs._asdict().items()} if hasattr(obs, "_asdict") else obs


def first_legal(key, ts):
    return jnp.argmax(ts.obs["action_mask"], axis=-1)


def run(envs, steps, policy=first_legal):
    return jaxenvs.rollout(envs, policy, envs.reset(KEY), KEY, steps)[1]


@pytest.mark.parametrize(
    ("name", "options", "is_timeout"),
    [("Maze-v0", {"time_limit": 6}, True), ("TSP-v1", {}, False), ("Game2048-v1", {}, False)],
)
def test_an_episode_equals_the_original(name, options, is_timeout):
    original = make(name, **options)
    env = from_jumanji(original)
    state, ts = jax.jit(env.reset)(KEY)
    their_state, theirs = jax.jit(original.reset)(jax.random.PRNGKey(0))
    step, their_step = jax.jit(env.step), jax.jit(original.step)
    while not ts.done:
        action = first_legal(KEY, ts)
        (state, ts), (their_state, theirs) = step(state, action), their_step(their_state, action)
        jax.tree.map(np.testing.assert_array_equal, ts.obs, as_dicts(theirs.observation))
        assert (ts.reward, ts.done, ts.info) == (theirs.reward, theirs.last(), theirs.extras)
    assert (ts.terminated, ts.truncated) == (not is_timeout, is_timeout)


@pytest.mark.parametrize(
    "name",
    [
        *("Cleaner-v0", "Connector-v3", "LevelBasedForaging-v0", "MMST-v0", "PacMan-v1"),
        *("RobotWarehouse-v0", "RubiksCube-v0", "SearchAndRescue-v0", "SlidingTilePuzzle-v0"),
        *("Snake-v1", "Tetris-v0"),
    ],
)
def test_each_time_limit_truncates_where_the_original_ends(name):
    from jumanji.wrappers import MultiToSingleWrapper

    original = MultiToSingleWrapper(make(name, time_limit=2))
    env = from_jumanji(original)
    state, ts = jax.jit(env.reset)(KEY)
    their_state, step, their_step = state.inner, jax.jit(env.step), jax.jit(original.step)
    for is_last in (False, True):
        action = original.action_spec.generate_value()
        if name in ("Cleaner-v0", "Snake-v1"):  # An illegal move would end them.
            action = first_legal(KEY, ts)
        (state, ts), (their_state, theirs) = step(state, action), their_step(their_state, action)
        assert float(ts.reward) == pytest.approx(float(theirs.reward))
        assert (ts.terminated, ts.truncated, theirs.last()) == (False, is_last, is_last)


def test_the_limit_can_be_raised_and_the_autoreset_is_bypassed():
    from jumanji.wrappers import VmapAutoResetWrapper

    original = VmapAutoResetWrapper(make("Maze-v0", time_limit=2))
    envs = jaxenvs.make_vec(from_jumanji(original), 1, max_episode_steps=4)
    traj = run(envs, 8)
    assert traj.next_obs["step_count"].ravel().tolist() == [1, 2, 3, 4] * 2
    assert traj.truncated.ravel().tolist() == [False, False, False, True] * 2
    assert not traj.terminated.any()
    assert jaxenvs.contains(envs.observation_space, jax.tree.map(lambda x: x[3], traj.next_obs))
    assert original.unwrapped.time_limit == 2


def test_a_death_at_the_limit_sets_both_flags():
    env = from_jumanji(make("Snake-v1", time_limit=1))
    state, _ = jax.jit(env.reset)(KEY)
    step = jax.jit(env.step)
    _, ts = step(state, state.inner.action_mask.argmax())
    assert (ts.terminated, ts.truncated) == (False, True)
    trapped = state.inner.replace(action_mask=jnp.zeros(4, bool))
    _, ts = step(state.replace(inner=trapped), jnp.int32(0))
    assert (ts.terminated, ts.truncated) == (True, True)
    assert jaxenvs.rekey(state, jax.random.key(1)).inner.key != state.inner.key


def test_several_agents_need_one_reward():
    from jumanji.wrappers import MultiToSingleWrapper

    original = make("LevelBasedForaging-v0", time_limit=2)
    with pytest.raises(jaxenvs.UsageError, match="MultiToSingleWrapper"):
        from_jumanji(original)
    envs = jaxenvs.make_vec(from_jumanji(MultiToSingleWrapper(original)), 1)
    traj = run(envs, 2, jaxenvs.random_policy(envs))
    assert traj.truncated.ravel().tolist() == [False, True]
    assert not traj.terminated.any()


def test_an_id_is_refused():
    with pytest.raises(jaxenvs.UsageError, match=r"jumanji\.make"):
        from_jumanji("Snake-v1")


@pytest.mark.parametrize("name", ["Snake-v1", "Minesweeper-v0", "Cleaner-v0"])
def test_masks_are_passed_on_for_single_joint_and_separate_choices(name):
    envs = jaxenvs.make_vec(from_jumanji(make(name)), 4, action_masks=True, max_episode_steps=5)
    traj = run(envs, 20, jaxenvs.random_policy(envs))
    np.testing.assert_array_equal(traj.action_mask, traj.obs["action_mask"])
    np.testing.assert_array_equal(traj.next_action_mask, traj.next_obs["action_mask"])
    if name == "Cleaner-v0":  # An illegal move would end the episode.
        assert not traj.terminated.any()
