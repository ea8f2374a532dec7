"""Both buffers find the cuts in real runs, and no others, where the observations tell nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxenvs
from jaxenvs import her, replay, wrappers

KEY = jax.random.key(0)


class Still(jaxenvs.Env):
    """Always looks the same, and pays 1 a step."""

    observation_space = property(lambda self: Box(0, 1, ()))
    action_space = property(lambda self: Discrete(1))

    def reset(self, key):
        return (), jaxenvs.TimeStep(1.0)

    def step(self, state, action):
        return (), jaxenvs.TimeStep(1.0, 1.0)


class Twice(wrappers.Wrapper):
    def step(self, state, actions, active=None):
        state, _ = super().step(state, actions, active)
        return super().step(state, actions, active)


def spread(**options):
    return jaxenvs.make_vec("SimpleSpread-v0", 1, max_episode_steps=-1, **options)


def blind(envs):
    return wrappers.TransformObservation(envs, lambda obs: 0 * obs[0])


BATCHES = {
    "action_repeat": lambda: jaxenvs.make_vec(Still(), 1, action_repeat=2),
    "plain": lambda: jaxenvs.make_vec(Still(), 1),
    "stacked": lambda: wrappers.FrameStack(jaxenvs.make_vec(Still(), 1), 2),
    "agents": lambda: blind(wrappers.AgentsAsEnvs(spread(action_repeat=2))),
    "versus": lambda: blind(wrappers.Versus(spread(), jaxenvs.random_policy(spread()))),
    "learning": lambda: wrappers.NormalizeObservation(jaxenvs.make_vec("Pendulum-v1", 2)),
}


def assert_cuts(envs, events):
    """Each step is added as it is taken. `aux` numbers the rows, and a run of them has no cut."""
    buffer = replay.Buffer(envs, 40 * envs.num_envs, n_step=16, gamma=0.5, aux_example=np.int32(0))
    (state, ts), stored, runs, run = envs.reset(KEY), buffer.init(), [], 0
    actions, every = np.zeros(envs.action_space.shape, envs.action_space.dtype), ts.first
    for event in events:
        run += event not in ("step", "pause", "checkpoint")
        if event == "reset":
            state, ts = envs.reset_where(state, every)
        elif event == "restore":
            state, ts = envs.restore(state, envs.snapshot(state))
        elif event in ("checkpoint", "restart"):
            saved = envs.state_dict(state, ts)
            state, ts = envs.load_state_dict(saved, restart_episodes=event == "restart")
            stored = buffer.load_state_dict(buffer.state_dict(stored))
        else:
            state, later = envs.step(state, actions, active=every & (event != "pause"))
            row = jaxenvs.Transition.between(ts, actions, later)
            row, ts = row.replace(aux=jnp.full(envs.num_envs, len(runs), np.int32)), later
            if event != "skip":
                stored = buffer.add(stored, row.replace(valid=row.valid & (event != "mask")))
            runs += [run] * (event == "step")
    stats = wrappers.statistics(state) if envs.is_learning else None
    batch = jax.device_get(buffer.sample(stored, KEY, 500, stats=stats))
    expected = {(row, 0.5 ** runs[row:].count(run)) for row, run in enumerate(runs)}
    assert set(zip(batch.aux.tolist(), batch.discount.tolist(), strict=True)) == expected


def between_steps(*events):
    return ["step", *(one for event in events for one in (event, "step", "step"))]


def test_steps_that_were_left_out_cut_and_a_pause_or_a_repeat_does_not():
    assert_cuts(BATCHES["action_repeat"](), between_steps("skip", "pause", "mask"))


@pytest.mark.slow
@pytest.mark.parametrize("name", BATCHES)
def test_every_kind_of_cut(name):
    events = "pause", "skip", "reset", "checkpoint", "mask", "restore", "restart"
    assert_cuts(BATCHES[name](), between_steps(*events))


@pytest.mark.slow
def test_a_users_step_that_takes_several_is_no_cut():
    assert_cuts(Twice(BATCHES["plain"]()), between_steps("pause", "reset"))


@pytest.mark.slow
@pytest.mark.parametrize("skipped", [1, 5])
def test_a_goal_comes_from_before_the_gap_even_if_that_is_one_whole_episode(skipped):
    envs = jaxenvs.make_vec("PointReach-v0", 1, max_episode_steps=5)
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 9)
    traj, kept = jax.device_get(traj), [0, 1, 2 + skipped, 3 + skipped]
    rows = her.relabel(envs, traj[kept], KEY, "final")
    wanted = traj.next_obs["achieved_goal"][[1, 1, kept[-1], kept[-1]]]
    np.testing.assert_array_equal(rows.obs["desired_goal"], wanted)


def test_as_steps_needs_no_count_and_no_faults_and_gives_no_false_first_reward():
    envs = BATCHES["action_repeat"]()
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 4)
    later = jax.device_get(traj)[1:]
    for rows in later, later.replace(episode_length=None, fault=None):
        steps = jax.device_get(replay.as_steps(rows))
        assert steps.reward[steps.valid].tolist() == [2, 2, 2]
        assert not (steps.is_first | steps.is_last).any()
