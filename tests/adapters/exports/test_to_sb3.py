"""`to_sb3`, under Stable-Baselines3's own checker, learner and replay buffer."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.adapters import to_gymnasium, to_sb3
from tests.adapters.exports.native_fakes import Drifter
from tests.fakes import Counter
from tests.host_fakes import GymCounter

torch.set_num_threads(1)


@pytest.mark.parametrize(
    "name",
    [
        "BitFlip-v0",
        pytest.param("PointReach-v0", marks=pytest.mark.slow),
        pytest.param("PointMaze-v0", marks=pytest.mark.slow),
    ],
)
def test_goal_envs_pass_sb3s_checker(name):
    env = to_gymnasium(name)
    assert hasattr(env, "compute_reward")
    check_env(env)


@pytest.mark.parametrize(
    ("source", "options"),
    [(Counter(), {}), (Counter(), {"autoreset": False}), (GymCounter, {"workers": 0})],
)
def test_endings_follow_sb3s_conventions(source, options):
    limits = [{"limit": 9}, {"limit": 3}]
    envs = jaxenvs.make_vec([source] * 2, env_kwargs=limits, max_episode_steps=3, **options)
    env = to_sb3(wrappers.TransformReward(envs, lambda reward: 2 * reward))
    assert env.reset().tolist() == [0, 0]
    for _ in range(2):
        _, _, done, infos = env.step(np.array([0, 1]))
    assert infos == [{"action": action, "TimeLimit.truncated": False} for action in (0, 1)]
    env.reset_infos = [{}, {}]
    obs, reward, done, infos = env.step(np.array([0, 1]))
    assert (obs.tolist(), reward.tolist(), done.tolist()) == ([0, 0], [2, 2], [True, True])
    assert [info["terminal_observation"] for info in infos] == [3, 3]
    assert [info["TimeLimit.truncated"] for info in infos] == [True, False]
    assert [(info["episode"]["r"], info["episode"]["l"]) for info in infos] == [(3, 3)] * 2
    assert env.reset_infos == [{"start": 1}] * 2
    with pytest.raises(jaxenvs.UsageError, match="out of range"):
        env.step(np.array([0, 2]))
    env.close()


def test_a_seed_serves_the_next_reset_and_attributes_are_guarded():
    env = to_sb3(jaxenvs.make_vec(Drifter(), 2))

    def starts():
        env.seed(0)
        return [env.reset().tolist() for _ in range(2)]

    first, second = starts()
    assert first != second
    assert starts() == [first, second]
    assert not env.has_attr("compute_reward")
    with pytest.raises(jaxenvs.UsageError, match="frozen"):
        env.set_attr("ends", True)
    with pytest.raises(jaxenvs.UsageError, match="would be ignored"):
        env.set_options({"low": 0})


@pytest.mark.slow
def test_ppo_learns_cartpole():
    env = to_sb3(jaxenvs.make_vec("CartPole-v1", 32))
    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 5, "learning_rate": 3e-3}
    model = PPO("MlpPolicy", env, seed=0, device="cpu", **settings).learn(12_000)
    mean, _ = evaluate_policy(model, env, n_eval_episodes=32)
    assert mean > 100  # A random policy gets 22.
    assert len(model.ep_info_buffer) == 100


@pytest.mark.slow
@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_her_gets_exact_rewards_for_relabelled_goals(bit_flips, copy_info_dict):
    model = DQN(
        "MultiInputPolicy",
        to_sb3(bit_flips),
        buffer_size=2000,
        learning_starts=300,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"copy_info_dict": copy_info_dict},
        seed=0,
        device="cpu",
    ).learn(400)
    batch = model.replay_buffer.sample(256)
    goals = batch.next_observations
    reached = (goals["achieved_goal"] == goals["desired_goal"]).all(dim=1).numpy()
    assert 0.1 < reached.mean() < 0.9
    assert batch.rewards.ravel().tolist() == (reached - 1.0).tolist()


@pytest.mark.slow
def test_dqn_with_her_learns_to_flip_bits():
    env = to_sb3(jaxenvs.make_vec("BitFlip-v0", 8, n_bits=5))
    settings = {"learning_starts": 200, "train_freq": 1, "target_update_interval": 200}
    settings |= {"learning_rate": 3e-3, "batch_size": 128, "gamma": 0.9, "buffer_size": 10_000}
    model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, seed=0, **settings)
    _, lengths = evaluate_policy(model.learn(6_000), env, 96, return_episode_rewards=True)
    assert np.mean(lengths) < 3.2  # The best is 2.6, and a random policy takes nearly 5.


@pytest.fixture(scope="module")
def bit_flips():
    return jaxenvs.make_vec("BitFlip-v0", 4)


def test_her_is_refused_where_a_wrapper_changes_rewards(bit_flips):
    env = to_sb3(wrappers.TransformReward(bit_flips, jnp.exp))
    goals = np.zeros(bit_flips.observation_space["desired_goal"].shape)
    with pytest.raises(jaxenvs.UsageError, match="TransformReward changes its rewards"):
        env.env_method("compute_reward", goals, goals, [{}] * 4, indices=[0])


@pytest.mark.parametrize("backend", ["jax", "gymnasium"])
def test_maskable_ppo_makes_no_illegal_move(backend):
    options = {"backend": backend, "max_episode_steps": 5}
    env = to_sb3(jaxenvs.make_vec("Taxi-v4", 4, action_masks=True, **options))
    # An illegal move would be refused, as it is for a learner that reads no masks.
    model = MaskablePPO("MlpPolicy", env, n_steps=16, n_epochs=1, seed=0).learn(64)
    assert model.num_timesteps == 64
    assert [episode["l"] for episode in model.ep_info_buffer] == [5] * 12
    assert env.action_masks().shape == (4, 6)
    with pytest.raises(jaxenvs.UsageError, match="illegal"):
        PPO("MlpPolicy", env, n_steps=16, seed=0).learn(64)
    env.close()
    with pytest.raises(jaxenvs.UsageError, match="action_masks=True"):
        to_sb3(jaxenvs.make_vec("Taxi-v4")).action_masks()
