"""The rules of the three goal envs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxenvs
from jaxenvs.envs.goal import BitFlip, PointMaze, PointReach
from jaxenvs.render.canvas import BLUE, GREEN

IDS = ["BitFlip-v0", "PointReach-v0", "PointMaze-v0"]


def starts(env, count):
    reset = jax.jit(jax.vmap(lambda key: env.reset(key)[0]))
    return jax.device_get(reset(jax.random.split(jax.random.key(0), count)))


@pytest.fixture(scope="module")
def mazes():
    return starts(PointMaze(), 200)


@pytest.mark.parametrize(("name", "limit"), list(zip(IDS, (20, 50, 200), strict=True)))
def test_an_id_is_a_goal_env_under_its_limit_and_draws_itself(name, limit):
    env = jaxenvs.make(name)
    assert env.max_episode_steps == limit
    assert isinstance(env.replace(max_episode_steps=3), jaxenvs.GoalEnv)
    state, ts = jax.jit(env.reset)(jax.random.key(0))
    achieved, desired = ts.obs["achieved_goal"], ts.obs["desired_goal"]
    assert (
        env.compute_reward(achieved, desired, {}),
        env.compute_reward(desired, desired, {}),
    ) == (
        -1,
        0,
    )
    colors = set(map(tuple, env.render(state).reshape(-1, 3).tolist()))
    assert {BLUE, GREEN} <= colors


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("BitFlip-v0", {"n_bits": 0}),
        ("BitFlip-v0", {"bits": 3}),
        ("PointReach-v0", {"reward_type": "shaped"}),
        ("PointMaze-v0", {"size": 1}),
    ],
)
def test_a_bad_field_is_refused_by_name(name, fields):
    with pytest.raises(jaxenvs.UsageError, match=next(iter(fields))):
        jaxenvs.make(name, **fields)


def test_bit_flip_starts_from_every_unequal_pair():
    bits, goal = (values @ [1, 2] for values in starts(BitFlip(2), 400))
    assert set(zip(bits, goal, strict=True)) == {p for p in np.ndindex(4, 4) if p[0] != p[1]}


def test_flipping_the_wrong_bits_wins_within_the_limit():
    def policy(key, ts):
        return jnp.argmax(ts.obs["achieved_goal"] != ts.obs["desired_goal"], axis=-1)

    envs, key = jaxenvs.make_vec("BitFlip-v0", 64, n_bits=3, autoreset=False), jax.random.key(0)
    traj = jax.device_get(jaxenvs.rollout(envs, policy, envs.reset(key), key, 3)[1])
    wrong = (traj.obs["achieved_goal"][0] != traj.obs["desired_goal"][0]).sum(axis=-1)
    np.testing.assert_array_equal(traj.reward.sum(axis=0), 1 - wrong)
    np.testing.assert_array_equal(traj.terminated, np.arange(1, 4)[:, None] == wrong)
    np.testing.assert_array_equal(traj.info["is_success"], traj.terminated)
    np.testing.assert_array_equal(traj.truncated[2], wrong == 3)


def test_point_reach_clips_its_action_and_stops_at_a_wall():
    env = PointReach(reward_type="dense")
    state = jax.jit(env.reset)(jax.random.key(0))[0]._replace(
        position=jnp.float32([0.98, 0]), goal=jnp.float32([0.7, 0.35])
    )
    _, ts = jax.jit(env.step)(state, jnp.float32([1, -9]))
    np.testing.assert_allclose(ts.obs["observation"], [1, -0.05, 0, -0.5], atol=1e-6)
    np.testing.assert_allclose(ts.reward, -0.5, atol=1e-6)
    assert jax.jit(jax.grad(env.compute_reward))(state.goal, state.goal, {}).tolist() == [0, 0]


def test_steering_at_the_goal_solves_point_reach():
    def policy(key, ts):
        return 5 * (ts.obs["desired_goal"] - ts.obs["achieved_goal"])

    envs, key = jaxenvs.make_vec("PointReach-v0", 64), jax.random.key(0)
    traj = jax.device_get(jaxenvs.rollout(envs, policy, envs.reset(key), key, 50)[1])
    assert (traj.info["is_success"] & traj.truncated)[-1].all()
    assert not traj.terminated.any()
    np.testing.assert_array_equal(traj.reward, traj.info["is_success"] - 1.0)


def test_each_maze_is_a_tree_with_its_start_and_goal_in_different_rooms(mazes):
    for walls in mazes.walls:
        assert ndimage.label(~walls)[1] == 1
        assert (~walls[1::2, 1::2]).all()
        assert (~walls).sum() == 16 + 15
    rooms = mazes.position.astype(int), mazes.goal.astype(int)
    assert (np.array(rooms) % 2 == 1).all()
    assert (rooms[0] != rooms[1]).any(axis=1).all()
    assert len({walls.tobytes() for walls in mazes.walls}) > 150
    assert jaxenvs.make_vec("PointMaze-v0")._backend.reset_strategy == "gather"


def test_no_speed_takes_the_point_through_a_wall(mazes):
    step = jax.jit(jax.vmap(PointMaze(speed=5.0).step))
    state, rng, rows = mazes, np.random.default_rng(0), np.arange(200)
    for _ in range(50):
        before = np.int32(state.position)
        state, _ = step(state, rng.uniform(-1, 1, (200, 2)).astype(np.float32))
        after = np.int32(state.position)
        assert np.abs(after - before).max() <= 1
        assert not mazes.walls[rows, after[:, 0], after[:, 1]].any()
        assert not mazes.walls[rows, after[:, 0], before[:, 1]].any()


def test_following_the_path_solves_every_maze_within_the_limit(mazes):
    rows, moves = np.arange(200), np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
    distance = np.full(mazes.walls.shape, np.inf)
    distance[rows, *np.int32(mazes.goal).T] = 0
    for _ in range(30):
        around = [np.roll(distance, move, axis=(1, 2)) + move.any() for move in moves]
        distance = np.where(mazes.walls, np.inf, np.min(around, axis=0))
    step, state, solved = jax.jit(jax.vmap(PointMaze().step)), mazes, np.zeros(200, bool)
    for _ in range(200):
        blocks = np.int32(state.position) + moves[:, None]
        best = distance[rows, blocks[..., 0], blocks[..., 1]].argmin(axis=0)
        state, ts = step(
            state, np.float32(2 * (blocks[best, rows] + 0.5 - np.array(state.position)))
        )
        np.testing.assert_array_equal(ts.terminated, ts.info["is_success"])
        solved |= np.asarray(ts.terminated)
    assert solved.all()
