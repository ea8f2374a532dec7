"""A native batch's goal functions, and when hindsight may use them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import jaxenvs
from jaxenvs import her, wrappers
from jaxenvs.check.goals import goal_problems
from jaxenvs.core.info.stacking import from_dict
from tests.her.goal_fakes import KEYS, Line, observe, transitions

ROWS = transitions([[2], [4]], first=False)


@pytest.fixture(scope="module")
def envs():
    return jaxenvs.make_vec(Line(), 1)


def final(envs, **functions):
    rows = her.relabel(envs, ROWS, jax.random.key(0), "final", **functions)
    return rows.reward.ravel().tolist(), rows.terminated.ravel().tolist()


def difference(achieved, desired, info):
    return achieved - desired


def always(achieved, desired, info):
    return True


@pytest.mark.parametrize(
    "info",
    [
        {"cost": 0.5},
        {"cost": np.full((2, 2), 0.5)},
        [[{"cost": 0.5}] * 2] * 2,
        np.full((2, 2), {"cost": 0.5}),
    ],
)
def test_a_one_pair_function_takes_any_leading_axes(envs, info):
    rewards = envs.compute_reward([[1, 2], [2, 2]], [1, 2], info)
    np.testing.assert_array_equal(rewards, np.float32([[0.5, 0.5], [-0.5, 0.5]]), strict=True)


def test_one_pair_and_an_info_work_under_jit(envs):
    assert envs.compute_terminated(2, 2).shape == ()
    goals = ROWS.next_obs["achieved_goal"]
    assert jax.jit(envs.compute_reward)(goals, goals[0], ROWS.info).tolist() == [[1], [0]]


def test_wrong_arguments_are_refused(envs):
    reach = jaxenvs.make_vec("PointReach-v0")
    cases = {
        "one goal has shape": lambda: reach.compute_reward(np.zeros((2, 3)), np.zeros((2, 3))),
        "one desired goal for each": lambda: envs.compute_reward(np.zeros(2), np.zeros(3)),
        "one info for each pair": lambda: envs.compute_reward(np.zeros(2), 0, [{}] * 3),
        "a value for each pair": lambda: envs.compute_reward(np.zeros(2), 0, {"cost": [1]}),
        "info must be": lambda: envs.compute_reward(0, 0, "cost"),
        "has no compute_terminated": lambda: reach.compute_terminated(np.zeros(2), np.zeros(2)),
        "has no compute_reward": lambda: jaxenvs.make_vec("CartPole-v1").compute_reward(0, 0),
        "a batch of one task": lambda: jaxenvs.make_vec([Line(), Line()]).compute_reward(0, 0),
    }
    for message, call in cases.items():
        with pytest.raises(jaxenvs.UsageError, match=message):
            call()


def test_given_functions_replace_the_env_s(envs):
    assert final(envs) == ([0, 1], [False, True])
    assert final(envs, reward_fn=difference) == ([-2, 0], [False, True])
    assert final(envs, terminated_fn=always) == ([0, 1], [True, True])


def test_terminated_stays_where_the_env_does_not_define_it():
    class Endless(Line):
        compute_terminated = jaxenvs.GoalEnv.compute_terminated

        def step(self, state, action):
            return Line().step(state, action)

    rows = ROWS.replace(terminated=np.array([[True], [False]]))
    relabeled = her.relabel(jaxenvs.make_vec(Endless()), rows, jax.random.key(0))
    assert relabeled.terminated.tolist() == [[True], [False]]


def doubled(envs):
    return wrappers.TransformObservation(envs, lambda obs: jax.tree.map(lambda x: 2 * x, obs))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: jaxenvs.make_vec(Line(), action_repeat=2), "repeats actions"),
        (lambda: wrappers.TransformReward(jaxenvs.make_vec(Line()), jnp.sign), "its rewards"),
        (lambda: jaxenvs.make_vec(Line(), per_env={"prize": np.ones(1)}), "field 'prize'"),
        (lambda: jaxenvs.make_vec(Line(), randomize=lambda key: {"prize": 2.0}), "field 'prize'"),
    ],
)
def test_a_batch_with_other_rewards_needs_a_reward_fn(make, reason):
    envs = make()
    with pytest.raises(jaxenvs.UsageError, match=f"{reason}.*Pass reward_fn"):
        her.Buffer(envs, 8)
    assert final(envs, reward_fn=difference) == ([-2, 0], [False, True])


@pytest.mark.parametrize(
    "make",
    [
        lambda: doubled(jaxenvs.make_vec(Line())),
        lambda: wrappers.TransformReward(doubled(jaxenvs.make_vec(Line())), jnp.sign),
        lambda: jaxenvs.make_vec([Line(), Line(prize=2.0)]),
    ],
)
def test_a_batch_with_other_goals_needs_both_functions(make):
    envs = make()
    with pytest.raises(jaxenvs.UsageError, match="Pass reward_fn"):
        final(envs)
    with pytest.raises(jaxenvs.UsageError, match="Pass terminated_fn"):
        final(envs, reward_fn=difference)
    assert final(envs, reward_fn=difference, terminated_fn=always) == ([-2, 0], [True, True])


def test_changes_that_the_functions_do_not_see_are_no_obstacle():
    envs = jaxenvs.make_vec(Line(), per_env={"goal": np.ones(1)})
    envs = wrappers.TransformObservation(envs, lambda obs: {**obs, KEYS[0]: -obs[KEYS[0]]})
    assert final(envs) == ([0, 1], [False, True])


def test_compute_reward_refuses_a_field_that_varies():
    with pytest.raises(jaxenvs.UsageError, match="field 'prize'"):
        jaxenvs.make_vec(Line(), per_env={"prize": np.ones(1)}).compute_reward(0, 0, {"cost": 0})


def space_of(**shapes):
    return property(lambda self: Dict({key: Box(0, 9, shape) for key, shape in shapes.items()}))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, None),
        ({"observation_space": space_of(observation=())}, "lacks ['achieved_goal', 'desired"),
        (
            {"observation_space": space_of(observation=(), achieved_goal=(), desired_goal=(2,))},
            "use one space for both",
        ),
        ({"compute_reward": jaxenvs.GoalEnv.compute_reward}, "Add compute_reward"),
        ({"compute_reward": lambda self, a, d, info: a - d}, "Write reward = self.compute_reward"),
        ({"compute_reward": lambda self, a, d, info: (a - d)[None]}, "must return a scalar"),
        ({"compute_reward": lambda self, a, d, info: float(a)}, "Write it with jax.numpy"),
        ({"compute_reward": lambda self, a, d, info: a[:, 0]}, "with no batch axis"),
        ({"compute_terminated": lambda self, a, d, info: a > d}, "Write terminated = "),
        ({"compute_terminated": jaxenvs.GoalEnv.compute_terminated}, "Add compute_terminated"),
    ],
)
def test_the_check_shows_each_fix(members, message):
    steps = [Line().step(jnp.float32(n), 0)[1] for n in range(3)]
    steps = [ts.replace(info=from_dict(ts.info)) for ts in steps]
    problems = goal_problems(type("Broken", (Line,), members)(), steps)
    assert [message in problem for problem in problems] == [True] * (message is not None)


def test_check_env_finds_a_reward_that_hindsight_would_make_infinite():
    class Inverse(Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 1 / (achieved_goal - desired_goal)

        def step(self, state, action):
            goal = jnp.float32(-1)
            return state, jaxenvs.TimeStep(observe(state, goal), 1 / (state - goal))

    with pytest.raises(jaxenvs.EnvError, match="not finite when the two goals are equal"):
        jaxenvs.check_env(Inverse())


def test_relabel_checks_rows_that_were_built_by_hand(envs):
    key = jax.random.key(0)
    assert her.relabel(envs, ROWS.replace(fault=None, action=None), key).relabeled.all()
    with pytest.raises(jaxenvs.Error, match=r"traj\.truncated"):
        her.relabel(envs, ROWS.replace(truncated=np.zeros(2, bool)), key)
    with pytest.raises(jaxenvs.Error, match=r"\[T, N\]"):
        her.relabel(envs, jax.tree.map(lambda leaf: leaf[:, 0], ROWS), key)


def test_a_new_reward_that_is_not_finite_is_a_fault(envs):
    rows = her.relabel(
        envs, ROWS, jax.random.key(0), "final", reward_fn=lambda a, d, _: 1 / (a - d)
    )
    assert rows.fault.ravel().tolist() == [0, jaxenvs.Fault.NONFINITE_REWARD]


def test_a_feature_that_would_keep_the_old_goal_is_refused(envs):
    def with_feature(key):
        fn = jax.jit(lambda obs: {**obs, "observation": 2 * obs[key]})
        return wrappers.FrameStack(wrappers.TransformObservation(envs, fn), 1)

    functions = {"reward_fn": always, "terminated_fn": always}
    her.Buffer(with_feature("achieved_goal"), 8, **functions)
    with pytest.raises(jaxenvs.Error, match="still show the old goal"):
        her.Buffer(with_feature("desired_goal"), 8, **functions)


def test_check_env_finds_a_reward_that_ignores_the_goal():
    class Blind(Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -info["cost"]

    with pytest.raises(jaxenvs.EnvError, match="never reads desired_goal"):
        jaxenvs.check_env(Blind())
