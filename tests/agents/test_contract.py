"""Batches with several agents, native and on the host."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import jaxenvs
from jaxenvs import Fault, UsageError, adapters, her, replay, wrappers
from tests.agents.host_races import SIZES, HostRace
from tests.agents.races import KEY, Race, RaceModel, Turns, roll
from tests.tiers import slow

MESH = jax.make_mesh((2,), ("envs",))


@pytest.mark.parametrize(
    ("source", "limit", "options"),
    [
        (Race(), 9, {"reset_strategy": "select"}),
        (Race(), 3, {"reset_strategy": "prefetch"}),
        (Race(), 4, {"reset_strategy": "gather", "autoreset": False}),
        (Race(), 9, {"mesh": MESH}),
        (HostRace, 9, {"workers": 2}),
        (HostRace, 3, {"workers": 0, "autoreset": False}),
    ],
)
@pytest.mark.sample(3)
def test_a_batch_follows_the_model(source, limit, options):
    with jaxenvs.make_vec(source, 4, max_episode_steps=limit, **options) as envs:
        models, rng = [RaceModel(limit, envs.autoreset) for _ in range(4)], np.random.default_rng(0)
        (state, ts), rows = envs.reset(KEY), [model.reset() for model in models]
        for _ in range(120):
            found = jax.device_get(ts)
            for name in rows[0]:
                assert getattr(found, name).tolist() == [row[name] for row in rows], name
            call, mask = rng.choice(["reset", "restore", *["step"] * 6]), rng.random(4) < 0.7
            actions = np.where(found.acting, rng.integers(SIZES, size=(4, 3)), 99)
            if call == "restore" and envs.capabilities.can_snapshot:
                sources = rng.integers(4, size=4)
                state, ts = envs.restore(state, jaxenvs.take(envs.snapshot(state), sources))
                models = [copy.copy(models[source]) for source in sources]
                for model in models:
                    model.first, model.shown = True, (model.total, model.count)
                rows = [model.idle() for model in models]
                continue
            if call == "step":
                state, ts = envs.step(state, actions, mask)
            else:
                (state, ts), call = envs.reset_where(state, mask), "reset"
            calls = zip(models, mask, actions.tolist(), strict=True)
            rows = [getattr(model, call)(x) if hit else model.idle() for model, hit, x in calls]


def test_the_spaces_are_one_agents_and_the_batchs():
    envs = jaxenvs.make_vec(Race(), 2)
    assert (envs.agents, jaxenvs.make_vec("CartPole-v1").agents) == (("a", "b", "c"), None)
    assert (envs.single_observation_space.shape, envs.single_action_space) == ((2,), Discrete(3))
    assert (envs.observation_space.shape, envs.action_space.nvec.tolist()) == (
        (2, 3, 2),
        [[2, 3, 1]] * 2,
    )
    assert envs.action_mask.sum(-1).tolist() == [[2, 3, 1]] * 2


def test_only_an_acting_agents_action_counts():
    envs = jaxenvs.make_vec(Turns(), 2)
    state, actions = envs.reset(KEY)[0], np.array([[2, 7], [7, 2]])
    with pytest.raises(UsageError, match="action 7 for me in env 1"):
        envs.step(state, actions)
    with pytest.raises(UsageError, match=r"needs int32\[2,2\]"):
        envs.step(state, actions[0])
    _, ts = jax.jit(envs.step)(state, actions)
    assert ts.fault.tolist() == [0, Fault.INVALID_ACTION]
    assert ts.info["took"].tolist() == [[2, 0], [0, 0]]


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"mesh": MESH, "action_repeat": 2}, False),
        slow({"mesh": MESH}, False),
        slow({"action_repeat": 2}, False),
    ],
)
def test_evaluate_gives_each_agents_return(options, fused):
    envs = jaxenvs.make_vec(Race(), 2, max_episode_steps=9, **options)
    policy, metrics = lambda key, ts: jnp.array([[1, 2, 0]] * 2), lambda ts: ts.agent_terminated
    result = jaxenvs.evaluate(envs, policy, KEY, 3, metrics=metrics, fused=fused)
    assert result.returns.tolist() == result.by_task()["Race"].tolist() == [[4, 12, 3]] * 3
    assert (result.lengths.tolist(), result.metrics.tolist()) == ([4] * 3, [[1, 1, 1]] * 3)
    assert repr(result).startswith("Evaluation(a: 4 ± 0 over 3 episodes, b: 12")


def test_no_action_is_repeated_into_anothers_turn():
    traj = roll(jaxenvs.make_vec(Turns(np.int32([0, 0, 1, 0, -1])), 1, action_repeat=3), 3)
    assert traj.episode_length.ravel().tolist() == [2, 3, 4]


def test_a_checkpoint_and_take_keep_who_has_finished():
    envs = jaxenvs.make_vec(Race(), 2)
    pair, _ = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 2)
    envs, state = envs.take(envs.load_state_dict(envs.state_dict(*pair))[0], [1])
    _, ts = envs.step(state, np.zeros((1, 3), int))
    assert ts.agent_terminated.tolist() == [[False, False, True]]


class Drift(jaxenvs.MultiAgentEnv):
    """Each agent sees, and is paid, the sum of its actions."""

    agents = ("left", "right")
    observation_space = property(lambda self: Dict(x=Box(-99, 99, (1,)), n=Discrete(9)))
    action_space = property(lambda self: Box(2, 6, (1,)))

    def reset(self, key):
        state = {"x": jax.random.uniform(key, (2, 1)), "n": jnp.zeros(2, int)}
        return state, jaxenvs.TimeStep(state)

    def step(self, state, actions):
        state = {"x": state["x"] + actions, "n": state["n"] + 1}
        return state, jaxenvs.TimeStep(state, state["x"][:, 0], terminated=state["n"] >= 3)


def stack(envs):
    envs = wrappers.ClipAction(wrappers.RescaleAction(envs))
    envs = wrappers.TransformObservation(envs, lambda obs: obs | {"y": -obs["x"]})
    envs = wrappers.NormalizeObservation(wrappers.FlattenObservation(wrappers.FrameStack(envs, 2)))
    return wrappers.NormalizeReward(wrappers.TransformReward(envs, jnp.sqrt))


@pytest.mark.parametrize("mesh", [None, slow(MESH)])
def test_wrappers_treat_each_agent_as_they_would_an_env(mesh):
    game = jaxenvs.make_vec(Drift(), 2, mesh=mesh)
    inside, outside = wrappers.AgentsAsEnvs(stack(game)), stack(wrappers.AgentsAsEnvs(game))
    scaled = roll(outside, 7).replace(raw_obs=None, next_raw_obs=None, raw_reward=None)
    chex.assert_trees_all_close(roll(inside, 7), scaled, atol=1e-5)


def test_a_normaliser_counts_no_agent_that_has_finished():
    envs = wrappers.NormalizeReward(jaxenvs.make_vec(Race(), 1))
    (state, _), _ = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 8)
    assert wrappers.statistics(state).reward.count == 2 * (2 + 4 + 3)


def test_a_termination_that_becomes_a_truncation_ends_no_agent():
    class Cut(wrappers.Wrapper):
        def on_timestep(self, memory, ts):
            return memory, ts.replace(terminated=False, truncated=ts.done)

    traj = roll(Cut(jaxenvs.make_vec(Race(), 1)), 4)
    assert traj.agent_terminated.sum((0, 1)).tolist() == [1, 0, 1]


def test_the_name_agents_cannot_be_put_to_another_use():
    raw = jaxenvs.make_vec("CartPole-v1", 2)
    for envs in (raw, wrappers.StickyAction(raw)):
        with pytest.raises(jaxenvs.UsageError, match="Give yours another name"):
            envs.agents = ["dqn", "ppo"]


@pytest.mark.parametrize(("autoreset", "limit"), [(True, 9), (True, 2), (False, 9)])
def test_an_added_termination_ends_the_agents_that_are_left(autoreset, limit):
    options = {"autoreset": autoreset, "max_episode_steps": limit}
    envs = jaxenvs.make_vec(Race(np.int32([1, 9, 9])), 1, **options)
    traj = roll(wrappers.EndEpisode(envs, lambda ts: ts.next_global_obs[0] == 20), 3)[:, 0]
    assert traj.agent_terminated[:2].tolist() == [[True, False, False], [False, True, True]]
    assert not traj.next_acting[1].any()
    assert (traj.valid[2], traj.first[2]) == (autoreset, autoreset)


@pytest.mark.parametrize(
    "use",
    [
        wrappers.StickyAction,
        lambda envs: replay.Buffer(envs, 8),
        lambda envs: her.Buffer(envs, 8),
        lambda envs: replay.as_steps(roll(envs, 1)),
        lambda envs: adapters.MinariWriter("tests/never-v0", envs),
        adapters.to_gymnasium,
        adapters.to_gymnasium_vector,
        adapters.to_sb3,
    ],
)
def test_what_needs_one_agent_names_the_two_wrappers(use):
    with pytest.raises(UsageError, match=r"AgentsAsEnvs.*Versus"):
        use(jaxenvs.make_vec(Race(), 1))


def changed(**changes):
    class Changed(Turns):
        def step(self, state, actions):
            state, ts = super().step(state, actions)
            return state, ts.replace(**changes)

    return Changed()


class Unnamed(Turns):
    agents = ("same", "same")


class Unlike(Race):
    action_spaces = property(lambda self: {"a": Discrete(2), "b": Box(0, 1), "c": Discrete(2)})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Unnamed(), "distinct names"),
        (Unlike(), "a has Discrete.2. and b has Box"),
        (changed(obs=0), r"obs is .*needs int32\[2\]"),
        (changed(reward=np.zeros(3)), "one for each of the agents"),
        (changed(acting=np.arange(2)), "acting is int"),
        (changed(truncated=np.zeros(2, bool)), "Give one, for the env"),
        (type("Mute", (Drift,), {"turn_based": True})(), "gives no acting"),
        (changed(global_obs=1.0), "Give it in both"),
        ([Turns(), Turns()], "cannot share a batch"),
    ],
)
def test_a_bad_env_is_refused(env, message):
    with pytest.raises(jaxenvs.Error, match=message):
        jaxenvs.make_vec(env)


@pytest.mark.parametrize("env", [HostRace, slow(Race()), slow(Turns())])
def test_check_env_passes_a_sound_game(env):
    """`make test` also checks the built-in games, of which one is played in turns."""
    jaxenvs.check_env(env)


@pytest.mark.slow
def test_check_env_knows_agents():
    for env, message in [
        (changed(acting=np.zeros(2, bool)), "Name at least one agent"),
        (changed(reward=np.float32([0, np.nan])), "reward is not finite"),
        (changed(obs=np.int32([0, 9])), "outside its space"),
    ]:
        with pytest.raises(jaxenvs.EnvError, match=message):
            jaxenvs.check_env(env)
