"""The multi-agent envs, move by move against PettingZoo's and MPE2's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpe2 import simple_spread_v4
from pettingzoo.classic.connect_four import connect_four

import jaxenvs
from jaxenvs.envs.multi_agent import ConnectFour, SimpleSpread, bitboard
from tests.tiers import slow

KEY = jax.random.key(0)
DIRECTIONS = {"across": (0, 1), "up": (1, 0), "falling": (1, 1), "rising": (1, -1)}
DRAW = [int(column) for column in "010101101010232323323232454545645664566456"]


def lines(direction):
    """Each line of four in that direction, as a board."""
    for start in np.ndindex(6, 7):
        rows, columns = (np.array(start) + np.arange(4)[:, None] * DIRECTIONS[direction]).T
        if rows.max() < 6 and columns.min() >= 0 and columns.max() < 7:
            board = np.zeros((6, 7), bool)
            board[rows, columns] = True
            yield board


LINES = {direction: np.array(list(lines(direction))) for direction in DIRECTIONS}


def holds(boards, lines):
    return (boards[..., None, :, :] >= lines).all((-1, -2)).any(-1)


@functools.cache
def one_game(**options):
    return jaxenvs.make_vec("ConnectFour-v0", 1, **options)


def play(moves, **options):
    envs = one_game(**options)
    state, ts = envs.reset(KEY)
    for move in moves:
        assert not np.any(jax.device_get(ts).done)
        state, ts = envs.step(state, [[move, move]])
    return jax.device_get(ts)[0]


def play_reference(moves):
    reference = connect_four.env()
    reference.reset()
    for move in moves:
        reference.step(move)
    return reference


def test_connect_four_matches_pettingzoo_in_random_games():
    envs, reference = jaxenvs.make_vec("ConnectFour-v0", 8), connect_four.raw_env()
    traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 400)[1]
    traj, names = jax.device_get(traj), reference.possible_agents
    assert list(envs.agents) == names
    assert envs.capabilities.turn_based
    assert envs.single_observation_space == reference.observation_space(names[0])["observation"]
    assert envs.single_action_space == reference.action_space(names[0])
    assert not traj.truncated.any()
    assert not traj.fault.any()

    def compare(obs, mask, acting):
        mover = None if all(reference.terminations.values()) else reference.agent_selection
        assert acting.tolist() == [name == mover for name in names]
        assert (obs == [reference.observe(name)["observation"] for name in names]).all()
        assert (mask == reference.observe(reference.agent_selection)["action_mask"]).all()

    for env, step in np.ndindex(8, 400):
        at = step, env
        if traj.first[at]:
            reference.reset()
        compare(traj.obs[at], traj.action_mask[at], traj.acting[at])
        reference.step(traj.action[at][traj.acting[at]].item())
        compare(traj.next_obs[at], traj.next_action_mask[at], traj.next_acting[at])
        assert traj.reward[at].tolist() == [reference.rewards[name] for name in names]
        assert traj.terminated[at] == all(reference.terminations.values())

    for player in range(2):
        winners = traj.next_obs[traj.reward[..., player] == 1][:, player, ..., 0]
        assert all(holds(winners, some).any() for some in LINES.values())
    assert not traj.action_mask.all()


def test_the_bitboard_finds_every_line_and_no_other():
    every = np.concatenate(list(LINES.values()))
    assert len(every) == 69
    boards = np.concatenate([every, np.random.default_rng(0).random((5000, 6, 7)) < 0.4])
    bits = 1 << (8 * np.arange(3)[::-1, None] + np.arange(7))
    high, low = (boards.reshape(-1, 2, 3, 7) * bits).sum((2, 3)).astype(np.uint32).T
    cells = bitboard.Cells(jnp.asarray(low), jnp.asarray(high))
    planes = np.asarray(jax.jit(jax.vmap(bitboard.planes))(cells, cells))
    np.testing.assert_array_equal(planes[:, 0, ..., 0], boards)
    np.testing.assert_array_equal(jax.jit(jax.vmap(bitboard.has_four))(cells), holds(boards, every))


def test_a_full_board_is_a_draw_that_terminates_and_is_not_truncated():
    ts, reference = play(DRAW), play_reference(DRAW)
    assert len(DRAW) == ts.next_obs[0].sum() == 42
    assert (ts.terminated, ts.truncated) == (True, False)
    assert all(reference.terminations.values())
    assert ts.episode_return.tolist() == list(reference.rewards.values()) == [0, 0]
    assert not ts.next_action_mask.any()


@pytest.mark.parametrize("moves", [[0] * 7, [3] + [6] * 7])
def test_a_move_into_a_full_column(moves):
    with pytest.raises(jaxenvs.Error, match="legal"):
        play(moves)
    ts, reference = play(moves, action_masks=False), play_reference(moves)
    assert ts.terminated
    assert ts.reward.tolist() == list(reference.rewards.values())
    np.testing.assert_array_equal(ts.next_obs[0], reference.observe("player_0")["observation"])


def test_connect_four_draws_each_disc_where_it_lies():
    env = ConnectFour()
    state, step = jax.jit(env.reset)(KEY)[0], jax.jit(env.step)
    blank = env.render(state)
    for player, (x, y) in enumerate([(48, 288), (48, 240)]):
        state = step(state, np.zeros(2, int))[0]
        image = env.render(state)
        assert np.argwhere((image != blank).any(-1)).mean(0) == pytest.approx((y, x), abs=1)
        assert (image[y, x, 1] > 128) == player  # Red, and then yellow.
        blank = image


@pytest.mark.parametrize(
    "fields",
    [
        {},
        slow({"continuous_actions": True}),
        slow({"N": 1}),
        slow({"N": 2, "local_ratio": 1.0}),
        slow({"N": 10, "local_ratio": 0.2, "continuous_actions": True}),
    ],
    ids=str,
)
def test_simple_spread_matches_mpe2(fields):
    count = 8 if fields.get("N", 3) <= 3 else 1  # The reference is slow with many agents.
    envs = jaxenvs.make_vec("SimpleSpread-v0", count, **fields)
    traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 75)[1]
    traj, reference = jax.device_get(traj), simple_spread_v4.parallel_env(**fields)
    names, world = reference.possible_agents, reference.unwrapped.world
    assert list(envs.agents) == names
    assert envs.capabilities.turn_based is False
    assert envs.single_observation_space == reference.observation_space(names[0])
    assert envs.single_action_space == reference.action_space(names[0])
    assert traj.acting.all()
    assert not traj.fault.any()

    collisions = 0
    for env, step in np.ndindex(count, 75):
        at = step, env
        if traj.first[at]:
            reference.reset(seed=0)
            assert not traj.obs[at][:, :2].any()
        # Each step starts from our state, since a bounce magnifies the rounding of float32.
        points = traj.obs[at].astype(float).reshape(len(names), -1, 2)
        for i, (agent, landmark) in enumerate(zip(world.agents, world.landmarks, strict=True)):
            agent.state.p_vel, agent.state.p_pos = points[i, :2].copy()
            landmark.state.p_pos = points[0, 1] + points[0, 2 + i]
        np.testing.assert_allclose(traj.global_obs[at], reference.state(), atol=1e-5)

        result = reference.step(dict(zip(names, traj.action[at], strict=True)))
        obs, reward, terminated, truncated = ([one[name] for name in names] for one in result[:4])
        np.testing.assert_allclose(traj.next_obs[at], obs, atol=1e-5)
        np.testing.assert_allclose(traj.next_global_obs[at], reference.state(), atol=1e-5)
        np.testing.assert_allclose(traj.reward[at], reward, atol=1e-5)
        assert (traj.terminated[at], traj.truncated[at]) == (any(terminated), all(truncated))
        scenario = reference.unwrapped.scenario
        collisions += any(scenario.reward(agent, world) for agent in world.agents)
    assert traj.truncated.sum() == 3 * count
    assert collisions >= (10 if len(names) > 1 else 0)


def test_agents_and_landmarks_start_independent_and_uniform():
    obs = np.asarray(jaxenvs.make_vec("SimpleSpread-v0", 4096).reset(KEY)[1].obs)
    landmarks = obs[:, 0, 4:10] + np.tile(obs[:, 0, 2:4], 3)
    values = np.concatenate([obs[..., 2:4].reshape(-1, 6), landmarks], 1)
    quantiles = np.quantile(values, np.linspace(0, 1, 5), axis=0).T
    np.testing.assert_allclose(quantiles, np.tile(np.linspace(-1, 1, 5), (12, 1)), atol=0.06)
    np.testing.assert_allclose(np.corrcoef(values.T), np.eye(12), atol=0.06)


def test_continuous_actions_are_clipped():
    env = SimpleSpread(N=1, continuous_actions=True)
    step = jax.jit(lambda actions: env.step(env.reset(KEY)[0], actions)[1].obs[0, :2])
    np.testing.assert_allclose(step(np.float32([[9, -3, 2, 0.5, 0]])), [0.5, -0.25])


def test_agents_on_one_spot_collide_with_finite_results_and_gradients():
    env = SimpleSpread(local_ratio=1.0)
    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(env.reset, KEY)[0])

    def outcome(state):
        ts = env.step(state, jnp.zeros(3, int))[1]
        return ts.obs.sum() + ts.reward.sum()

    value, gradient = jax.jit(jax.value_and_grad(outcome))(state)
    assert value == -6
    assert np.isfinite(jax.tree.leaves(gradient)).all()


@pytest.mark.parametrize("fields", [{"N": 0}, {"N": 2.5}, {"local_ratio": 1.5}], ids=str)
def test_bad_fields_are_refused(fields):
    with pytest.raises(jaxenvs.UsageError, match=next(iter(fields))):
        jaxenvs.make_vec("SimpleSpread-v0", 2, **fields)
