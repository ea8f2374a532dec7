"""What the one protocol promises: explicit rejections, key streams and capabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxenvs
from jaxenvs import Fault, her, wrappers
from tests.fakes import Counter
from tests.wrappers.fakes import KEY, GymMirror, Mirror

BAD = np.float32([[3], [np.nan]])


class Spy(wrappers.Wrapper):
    """Overrides the batch's methods, and notes the actions that it is given."""

    def __init__(self, envs):
        super().__init__(envs)
        self.seen = []

    def step(self, state, actions, active=None):
        jax.debug.callback(self.seen.append, actions)
        return super().step(state, actions * 1, active)

    def send(self, state, actions, env_ids):
        jax.debug.callback(self.seen.append, actions)
        return super().send(state, actions * 1, env_ids)


@pytest.mark.parametrize("overlaps", [False, True])
def test_an_overridden_step_gets_a_valid_action_and_the_fault_is_kept(overlaps):
    with jaxenvs.make_vec(GymMirror, 2, workers=0) as raw:
        spy = Spy(raw)
        envs = wrappers.ClipAction(wrappers.FrameStack(spy, 1))

        @jax.jit
        def step(state, actions):
            if overlaps:
                return envs.recv(envs.send(state, actions, [0, 1]), 2)[:2]
            return envs.step(state, actions)

        state, ts = step(envs.reset(KEY)[0], BAD)
        assert ts.fault.tolist() == [0, Fault.INVALID_ACTION]
        state, ts = step(state, np.float32([[3], [3]]))
        assert ts.fault.tolist() == [0, 0]
        jax.effects_barrier()
        assert spy.seen[0].tolist() == [[3], [2]]
        with pytest.raises(jaxenvs.FaultError, match="env 1 got an out-of-range") as caught:
            envs.raise_faults(state)
        assert caught.value.faults.tolist() == [0, Fault.INVALID_ACTION]


def test_a_rejected_action_is_reported_where_no_value_could_be_invalid():
    class Integers(Counter):
        @property
        def action_space(self):
            return Box(0, 9, (), np.int32)

    class TwoButtons(wrappers.Wrapper):
        single_action_space = Discrete(2)

        def on_action(self, memory, action):
            return memory, 4 * action + 4

    envs = TwoButtons(wrappers.NormalizeReward(jaxenvs.make_vec(Integers(), 2)))
    state, ts = jax.jit(envs.step)(envs.reset(KEY)[0], np.int32([1, 2]))
    assert ts.info["action"].tolist() == [8, 0]
    assert ts.fault.tolist() == [0, Fault.INVALID_ACTION]
    assert wrappers.statistics(state).reward.count == 2  # The stand-in's step was a real one.


class Noise(wrappers.Wrapper):
    def init_memory(self, key, ts):
        return jax.random.uniform(key, (), jnp.float32)

    def on_timestep(self, draw, ts):
        return draw, ts.replace(obs=draw, next_obs=draw)


def test_keys_depend_on_the_stream_and_on_no_class_name(native_counters):
    def draws(envs):
        return envs.reset(KEY)[1].obs.tolist()

    renamed = type("Renamed", (Noise,), {})
    labelled = type("Noise", (Noise,), {"key_stream": "mine"})
    plain = draws(Noise(native_counters))
    assert draws(renamed(native_counters)) == plain
    assert draws(Noise(wrappers.StickyAction(labelled(native_counters)))) == plain
    others = draws(labelled(native_counters)), draws(Noise(renamed(native_counters)))
    assert len({*plain, *others[0], *others[1]}) == 6


def test_capabilities_follow_the_backend_and_the_options(native_counters, host_counters):
    assert native_counters.capabilities == jaxenvs.Capabilities(can_snapshot=True)
    host = jaxenvs.Capabilities(is_on_host=True, can_spill=True)
    assert host_counters.capabilities == host.replace(can_overlap=True)
    with jaxenvs.make_vec(GymMirror, workers=0, action_repeat=2, max_episode_steps=9) as envs:
        assert envs.capabilities == host.replace(
            has_time_limit=True, relabel_obstacle="it repeats actions"
        )
    with jaxenvs.make_vec([Mirror(), GymMirror], workers=0) as envs:
        assert envs.capabilities == host

    class Stepping(wrappers.Wrapper):
        def step(self, state, actions, active=None):
            return super().step(state, actions, active)

    assert wrappers.FrameStack(Spy(host_counters), 2).capabilities.can_overlap
    assert not wrappers.FrameStack(Stepping(host_counters), 2).capabilities.can_overlap


@pytest.fixture(scope="module")
def bits():
    return jaxenvs.make_vec("BitFlip-v0", 2)


def needs(envs):
    """The functions that hindsight asks for."""
    given = {}
    for field in ("reward", "terminated"):
        try:
            her.Buffer(envs, 8, **given)
        except jaxenvs.UsageError as error:
            given |= {f"{field}_fn": lambda a, d, info: 0} if f"{field}_fn" in str(error) else {}
    her.Buffer(envs, 8, **given)  # Nothing else stands in the way.
    return [name.removesuffix("_fn") for name in given]


def test_no_wrappers_name_steers_hindsight(bits):
    subgoal_bonus = type("subgoal_bonus", (wrappers.TransformReward,), {})
    assert needs(subgoal_bonus(bits, jnp.sign)) == ["reward"]
    assert needs(wrappers.NormalizeReward(wrappers.FrameStack(bits, 2))) == [
        "reward",
        "terminated",
    ]


def test_a_wrapper_declares_what_it_changes(bits):
    class Unknown(wrappers.Wrapper):
        def on_timestep(self, memory, ts):
            return memory, ts

    class Harmless(Unknown):
        def derive_capabilities(self, inner):
            return inner

    class Paying(Unknown):
        def derive_capabilities(self, inner):
            return inner.with_other_rewards("Paying")

    class Extended(Harmless):
        def step(self, state, actions, active=None):
            return super().step(state, actions, active)

    found = [needs(wrappers.Wrapper(cls(bits))) for cls in (Unknown, Harmless, Paying, Extended)]
    assert found == [["reward", "terminated"], [], ["reward"], ["reward", "terminated"]]


@pytest.mark.parametrize(
    ("clause", "expected"),
    [(None, []), ("it pays more", ["reward", "terminated"])],
)
def test_attributes_that_a_subclass_sets_reach_the_record(bits, clause, expected):
    class Setting(wrappers.Wrapper):
        is_learning = True

        def __init__(self, envs):
            super().__init__(envs)
            self.relabel_obstacle = clause

        def on_timestep(self, memory, ts):
            return memory, ts

    envs = wrappers.StickyAction(Setting(bits))
    assert (envs.capabilities.is_learning, envs.is_learning) == (True, True)
    assert envs.relabel_obstacle == clause
    assert needs(envs) == expected


def test_a_profile_names_each_part_of_a_step():
    envs = wrappers.FrameStack(jaxenvs.make_vec("CartPole-v1", 2), 2)
    lowered = jax.jit(envs.step).lower(jax.eval_shape(envs.reset, KEY)[0], np.zeros(2, np.int32))
    text = lowered.as_text(debug_info=True)
    scopes = "CartPole.step", "CartPole.reset", "resets", "guards", "episode_stats", "FrameStack"
    assert [name for name in scopes if f"{name}/" not in text and f"{name})/" not in text] == []


def test_a_normaliser_outside_a_wrapper_that_rejects_an_action_skips_the_row():
    envs = wrappers.NormalizeReward(wrappers.ClipAction(Spy(jaxenvs.make_vec(Mirror(), 2))))
    state, ts = jax.jit(envs.step)(envs.reset(KEY)[0], BAD)
    assert ts.fault.tolist() == [0, Fault.INVALID_ACTION]
    assert wrappers.statistics(state).reward.count == 1


def test_capabilities_show_through_a_proxy_and_follow_a_change(bits):
    methods = dict.fromkeys(jaxenvs.VecEnv.__abstractmethods__)
    inner = wrappers.NormalizeReward(bits)
    forward = {"__getattr__": lambda self, name: getattr(inner, name)}
    proxy, outer = type("Proxy", (jaxenvs.VecEnv,), methods | forward)(), wrappers.Wrapper(inner)
    assert proxy.capabilities == outer.capabilities == inner.capabilities
    assert (proxy.is_learning, outer.is_learning) == (True, True)
    inner.is_learning = False
    assert not outer.is_learning


def test_a_normalisers_subclass_can_keep_a_memory_of_its_own():
    class Alternating(wrappers.NormalizeObservation):
        def init_memory(self, key, ts):
            return jnp.int32(1)

        def on_action(self, last, action):
            return 1 - last, last

    envs = Alternating(jaxenvs.make_vec(Counter(), 1))
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 3)
    assert traj.info["action"].ravel().tolist() == [1, 0, 1]
