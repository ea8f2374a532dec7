import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = pytest.mark.lax_promotion


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[2] / "examples" / "atari_multigame.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.mark.slow
def test_it_trains_and_reports_each_game(example, capsys):
    # Unmasked, a third of Breakout's actions would be faults, which the example raises.
    flags = "--envs-per-game 1 --steps 160 --rollout-steps 40 --epochs 1 --width 2"
    scores = example.main([*flags.split(), "--max-episode-steps", "75"])
    assert list(scores) == ["ALE/Pong-v5", "ALE/Breakout-v5"]
    assert scores["ALE/Pong-v5"] < 0 <= scores["ALE/Breakout-v5"]  # Pong's rival scores by then.
    first, second, *last = capsys.readouterr().out.splitlines()
    assert (first.count("no game over yet"), second.count("no game over yet")) == (2, 0)
    assert last == [f"{name}: score {score:.1f}" for name, score in scores.items()]


def test_advantages_bootstrap_at_a_time_limit_only(example):
    traj = SimpleNamespace(
        reward=jnp.ones((3, 2)),
        terminated=jnp.array([[False, False], [True, False], [False, False]]),
        done=jnp.array([[False, False], [True, True], [False, False]]),
    )
    advantages = example.advantages_of(traj, jnp.zeros((3, 2)), jnp.full((3, 2), 100.0))
    decay = 0.99 * 0.95
    expected = [[100 + decay, 100 + 100 * decay], [1, 100], [100, 100]]
    np.testing.assert_allclose(advantages, expected, rtol=1e-6)


def test_learning_favours_the_better_action_and_never_a_masked_one(example):
    network, actions = example.Network(2), jnp.array([0, 1])
    obs, mask = jnp.full((2, 4, 20, 20), 200, jnp.uint8), jnp.array([[True, True, False]] * 2)
    params = jax.jit(network.init)(jax.random.key(0), obs, mask)
    tx, apply = example.optax.sgd(0.1), jax.jit(network.apply)
    agent = example.TrainState.create(apply_fn=network.apply, params=params, tx=tx)
    before, values = apply(params, obs, mask)
    batch = obs, mask, actions, example.pick(before, actions), jnp.array([-1.0, 1.0]), values
    after, _ = apply(jax.jit(example.learn)(agent, batch).params, obs, mask)
    assert after[0, 1] > before[0, 1]
    assert jnp.exp(after[0, 2]) == 0
