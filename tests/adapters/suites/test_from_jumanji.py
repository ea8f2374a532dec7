import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters.suites.jumanji import from_jumanji
from tests.adapters.suites.side_by_side import assert_draws, side_by_side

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


def test_agents_of_an_unknown_layout_need_one_reward():
    from jumanji.wrappers import MultiToSingleWrapper, Wrapper

    class PaysThree(Wrapper):
        def reset(self, key):
            state, ts = super().reset(key)
            return state, ts.replace(reward=jnp.zeros(3))

    original = make("LevelBasedForaging-v0", time_limit=2)
    with pytest.raises(jaxenvs.UsageError, match="MultiToSingleWrapper"):
        from_jumanji(PaysThree(original))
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


def test_only_an_id_gives_masks_unasked():
    assert from_jumanji(make("Maze-v0")).reset(KEY)[1].action_mask is None
    ts = jaxenvs.make("jumanji/Maze").reset(KEY)[1]
    np.testing.assert_array_equal(ts.action_mask, ts.obs["action_mask"])


def test_a_batch_by_id_equals_the_original_through_several_episodes():
    original = make("Snake-v1", num_rows=3, num_cols=3, time_limit=40)

    def step(theirs, ours, action):
        theirs, ts = original.step(theirs, action)
        obs = as_dicts(ts.observation)
        return theirs, {"next_obs": obs, "reward": ts.reward, "done": ts.last()}

    envs = jaxenvs.make_vec("jumanji/Snake-v1", 16, num_rows=3, num_cols=3, time_limit=40)
    ts = side_by_side(envs, lambda ours: ours, step, 100)
    is_trapped = ~ts.obs["action_mask"].any(-1)
    assert is_trapped.any()  # Which was no fault.
    np.testing.assert_array_equal(ts.action_mask, ts.obs["action_mask"] | is_trapped[..., None])
    np.testing.assert_array_equal(ts.truncated, ts.episode_length == 40)
    assert ts.terminated.any()


@pytest.mark.parametrize(
    ("name", "shared"),
    [
        ("Connector-v3", {"grid", "step_count"}),
        ("LevelBasedForaging-v0", {"step_count"}),
        ("SearchAndRescue-v0", {"targets_remaining", "step"}),
    ],
)
def test_envs_that_pay_each_agent_have_agents_and_equal_the_original(name, shared):
    original = make(name, time_limit=9)
    count = original.num_agents

    def step(theirs, ours, actions):
        theirs, ts = original.step(theirs, actions)
        obs = as_dicts(ts.observation)
        obs |= {part: jnp.stack([obs[part]] * count) for part in shared}
        return theirs, {"next_obs": obs, "reward": ts.reward, "done": ts.last()}

    envs = jaxenvs.make_vec(f"jumanji/{name}", 2, time_limit=9)
    assert len(envs.agents) == count
    ts = side_by_side(envs, lambda ours: ours, step, 20, 1e-4)
    assert ts.truncated.any()
    if name == "Connector-v3":  # An agent that is connected or blocked is finished.
        assert (ts.agent_terminated.any(-1) & ~ts.done).any()
        np.testing.assert_array_equal(ts.next_acting, ts.next_obs["action_mask"][..., 1:].any(-1))


def test_bad_keywords_and_downloads_are_refused():
    from jumanji.environments.routing.sokoban.generator import ToyGenerator

    with pytest.raises(jaxenvs.UsageError, match=r"'num_row'\. Did you mean 'num_rows'"):
        jaxenvs.make("jumanji/Snake-v1", num_row=4)
    with pytest.raises(jaxenvs.UsageError, match=r"downloads.*generator="):
        jaxenvs.make("jumanji/Sokoban-v0")
    assert jaxenvs.make("jumanji/Sokoban-v0", generator=ToyGenerator()).max_episode_steps == 120


@pytest.mark.parametrize("name", ["Snake-v1", "Connector-v3", "RubiksCube-v0", "PacMan-v1"])
def test_render_opens_no_window(name):
    from matplotlib import pyplot

    before = pyplot.get_fignums()
    assert_draws(f"jumanji/{name}")
    assert pyplot.get_fignums() == before
