"""The base class, users' subclasses, and whole stacks under every method and transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from gymnasium.spaces import Discrete
from numpy.testing import assert_allclose, assert_array_equal

import jaxenvs
from jaxenvs import wrappers
from tests.tiers import slow
from tests.wrappers.fakes import (
    BOTH,
    FIRST,
    KEY,
    PUSH,
    SECOND,
    VALID,
    GymMirror,
    Mirror,
    full_stack,
    play,
)

ACTIONS = np.random.default_rng(0).normal(size=(5, 4, 1)).astype(np.float32)
ALL, SOME = np.ones(4, bool), np.array([True, False, True, False])


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), ours, theirs)


class AddCalls(wrappers.Wrapper):
    """Adds to each observation 10 for every time step that the env has had before."""

    def init_memory(self, key, ts):
        return 0

    def on_timestep(self, calls, ts):
        extra = 10 * calls.astype(jnp.float32)
        return calls + 1, ts.replace(obs=ts.obs + extra, next_obs=ts.next_obs + extra, reward=2)


class Buttons(wrappers.Wrapper):
    def __init__(self, envs):
        super().__init__(envs)
        self.single_action_space = Discrete(3)

    def on_action(self, memory, action):
        return memory, jnp.float32([[2], [4], [6]])[action]


class Doubler(wrappers.Wrapper):
    def step(self, state, actions, active=None):
        state, ts = self.envs.step(state, actions, active)
        return state, ts.replace(reward=2 * ts.reward)


def test_every_attribute_is_forwarded_and_batched_spaces_wait_until_asked():
    raw = jaxenvs.make_vec("BitFlip-v0", 2)
    envs = wrappers.Wrapper(wrappers.StickyAction(raw))
    assert not {"observation_space", "action_space"} & vars(raw).keys()
    for name in jaxenvs.VecEnv.__annotations__:
        assert getattr(envs, name) is getattr(raw, name), name
    assert repr(envs) == f"Wrapper(StickyAction({raw!r}))"


def test_a_subclass_with_memory_needs_no_code_for_pauses_or_partial_resets(counters):
    _, ts = play(AddCalls(counters))
    assert ts.obs.tolist() == [[0, 0], [11, 11], [22, 11], [30, 22], [30, 30], [41, 41]]
    assert ts.next_obs.tolist() == [[0, 0], [11, 11], [22, 11], [33, 22], [30, 30], [41, 41]]
    assert_array_equal(ts.reward, 2 * VALID)


def test_a_subclass_with_another_action_space_is_guarded_by_it():
    envs = Buttons(jaxenvs.make_vec(Mirror(), 2))
    assert envs.action_mask.shape == (2, 3)
    state, _ = envs.reset(KEY)
    with pytest.raises(jaxenvs.UsageError, match="action 3 for env 1 of Buttons"):
        envs.step(state, np.int32([1, 3]))
    _, ts = jax.jit(envs.step)(state, np.int32([1, 3]))
    assert ts.reward.tolist() == [4, 2]
    assert ts.fault.tolist() == [0, jaxenvs.Fault.INVALID_ACTION]


def test_an_overridden_method_is_never_bypassed(host_counters):
    class Shifted(wrappers.Wrapper):
        def reset(self, key):
            state, ts = super().reset(key)
            return state, ts.replace(obs=ts.obs + 1)

    envs = wrappers.FrameStack(Doubler(host_counters), 2)
    state, ts = envs.step(envs.reset(KEY)[0], PUSH, BOTH)
    assert ts.reward.tolist() == [2, 2]
    with pytest.raises(jaxenvs.UsageError, match="Doubler overrides step, which send and recv"):
        envs.send(state, PUSH, [0, 1])
    with pytest.raises(jaxenvs.UsageError, match="Doubler overrides step"):
        envs.recv(state, 1)
    with pytest.raises(jaxenvs.UsageError, match="Shifted overrides reset, which reset_where"):
        Shifted(host_counters).reset_where(host_counters.reset(KEY)[0], FIRST)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda m, ts: ts, r"the pair \(memory, ts\)"),
        (lambda m, ts: (m, ts.replace(obs=ts.obs + 1)), "one of obs and next_obs"),
        (lambda m, ts: (m, ts.replace(first=ts.valid)), r"changes \['first'\]"),
        (lambda m, ts: (m, ts.replace(obs=ts.obs[None], next_obs=ts.obs[None])), "a space that"),
        (lambda m, ts: (ts.reward, ts), "Make the two agree"),
    ],
)
def test_a_wrong_hook_is_refused(native_counters, hook, message):
    class Wrong(AddCalls):
        on_timestep = staticmethod(hook)

    with pytest.raises(jaxenvs.UsageError, match=message):
        Wrong(native_counters).reset(KEY)


def test_another_batchs_state_is_refused(native_counters):
    envs = wrappers.FrameStack(native_counters, 2)
    with pytest.raises(jaxenvs.UsageError, match=r"state of FrameStack.* not a BatchState"):
        envs.step(native_counters.reset(KEY)[0], PUSH)


def test_her_refuses_changed_goals_and_rewards_and_no_more():
    raw = jaxenvs.make_vec("BitFlip-v0", 2)

    def change(key):
        return wrappers.TransformObservation(raw, lambda obs: obs | {key: 1 - obs[key]})

    for envs in [
        change("desired_goal"),
        wrappers.FrameStack(raw, 2),
        wrappers.StickyAction(wrappers.TransformReward(raw, jnp.sign)),
        wrappers.NormalizeReward(raw, stats=wrappers.Moments(0.0, 4.0, 9)),
        Doubler(raw),
    ]:
        with pytest.raises(jaxenvs.UsageError, match=r"its goals|its rewards"):
            jaxenvs.her.Buffer(envs, capacity=64)
    with pytest.raises(jaxenvs.UsageError, match="its rewards"):  # It has no raw rows to relabel.
        jaxenvs.her.relabel(wrappers.NormalizeReward(raw), None, KEY)
    envs = wrappers.StickyAction(change("observation"))
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 4)
    relabeled = jaxenvs.her.relabel(envs, traj, KEY, strategy="final")
    assert relabeled.reward[-1].tolist() == [0, 0]


def session(envs, state):
    """Steps with pauses and endings, and a partial reset, in one loop."""

    def advance(carry, inputs):
        actions, active, restart = inputs
        state, ts = envs.step(carry[0], actions, active)
        return envs.reset_where(state, restart), ts

    restarts = np.stack([~ALL, ~ALL, ~ALL, ~SOME, ~ALL])
    return jax.lax.scan(advance, state, (ACTIONS, np.stack([ALL, SOME, ALL, ALL, ALL]), restarts))


def run(envs):
    return jax.jit(lambda key: session(envs, envs.reset(key)))(KEY)


@pytest.fixture(scope="module")
def stack():
    return full_stack(jaxenvs.make_vec(Mirror(), 4))


@pytest.fixture(scope="module")
def reference(stack):
    return run(stack)


@pytest.mark.slow
def test_a_host_stack_gives_what_a_native_one_does(reference):
    with full_stack(jaxenvs.make_vec(GymMirror, 4, workers=0)) as envs:
        assert_close(run(envs)[1], reference[1])


def test_a_stack_keeps_one_tree_traces_once_and_can_be_donated(stack):
    chex.clear_trace_counter()

    @jax.jit(donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def advance(pair):
        return stack.step(pair[0], ACTIONS[0])

    pair = stack.reset(KEY)
    for _ in range(3):
        pair = advance(pair)
    assert pair[1].done.all()
    assert jaxenvs.contains(stack.observation_space, pair[1].obs)


@pytest.mark.slow
def test_a_stack_scans_with_x64_and_under_an_outer_vmap(reference):
    with jax.enable_x64(True):
        envs = full_stack(jaxenvs.make_vec(Mirror(), 4))
        many = jax.jit(jax.vmap(lambda key: session(envs, envs.reset(key))))
        (state, _), ts = many(np.stack([KEY + 1, KEY]))
        assert_close(jax.tree.map(lambda x: np.asarray(x)[1], ts), reference[1])
        assert ts.obs.dtype == ts.reward.dtype == np.float32
        means = np.asarray(wrappers.statistics(state).observation.mean)
    assert (means[0] != means[1]).any()


@pytest.mark.parametrize(
    "axis_type", [slow(jax.sharding.AxisType.Auto), jax.sharding.AxisType.Explicit]
)
@pytest.mark.slow
def test_a_sharded_stack_has_global_statistics(reference, axis_type):
    mesh = jax.make_mesh((4,), ("envs",), (axis_type,))
    envs = full_stack(jaxenvs.make_vec(Mirror(), 4, mesh=mesh))
    (state, last), ts = run(envs)
    assert_close(ts, reference[1])
    assert_close(wrappers.statistics(state), wrappers.statistics(reference[0][0]))
    assert last.obs.sharding.shard_shape(last.obs.shape) == (1, 4)
    envs.raise_faults(state)
    with pytest.raises(jaxenvs.UsageError, match="for env 2"):
        envs.step(state, np.float32([[0], [0], [np.nan], [0]]))
    smaller, state = envs.take(state, [3])
    assert smaller.mesh is None
    assert all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(state))


def test_only_normalisers_make_devices_talk():
    raw = jaxenvs.make_vec(Mirror(), 4, mesh=jax.make_mesh((4,), ("envs",)))
    envs = wrappers.FrameStack(wrappers.StickyAction(raw), 2)
    envs = wrappers.NormalizeReward(envs, stats=wrappers.Moments(0.0, 4.0, 9))
    program = jax.jit(envs.step).lower(jax.eval_shape(envs.reset, KEY)[0], ACTIONS[0])
    text = program.compile().as_text()
    assert not any(name in text for name in ("all-reduce", "all-gather", "collective-permute"))


def test_a_checkpoint_holds_the_whole_state(stack, reference, tmp_path):
    state = reference[0][0]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        loaded = checkpointer.restore(tmp_path / "state", stack.reset(KEY + 1)[0])
    chex.assert_trees_all_equal(loaded, state)


def test_take_keeps_each_envs_memory_and_the_statistics(counters):
    raw = counters if counters.backend == "jax" else jaxenvs.make_vec(counters.spec)
    envs = wrappers.NormalizeReward(wrappers.FrameStack(raw, 2), gamma=1.0)
    state, _ = envs.step(envs.reset(KEY)[0], PUSH, SECOND)
    assert envs.observation_space.shape == (2, 2)
    smaller, state = envs.take(state, [1])
    with envs, smaller:
        state, ts = smaller.step(state, PUSH[:1])
    assert ts.obs.tolist() == [[1, 2]]
    assert (smaller.num_envs, smaller.observation_space.shape) == (1, (1, 2))
    assert wrappers.statistics(state).reward.mean == 1.5


def test_send_and_recv_use_each_envs_own_rows():
    raw = jaxenvs.make_vec(GymMirror, 3, workers=0)
    envs = wrappers.FrameStack(wrappers.StickyAction(wrappers.ClipAction(raw), 1.0), 2)
    with wrappers.NormalizeReward(envs, gamma=1.0) as envs:
        state = envs.send(envs.reset(KEY)[0], np.float32([[9], [3]]), [2, 0])
        state, ts, ids = envs.recv(state, 2)
        assert (ids.tolist(), ts.obs.tolist()) == ([2, 0], [[[0], [6]], [[0], [3]]])
        with pytest.raises(jaxenvs.UsageError, match="for env 2"):
            envs.send(state, np.float32([[4], [np.nan]]), [1, 2])
        state, ts, ids = envs.recv(envs.send(state, np.float32([[4], [5]]), [1, 2]), 2)
        assert (ids.tolist(), ts.obs.tolist()) == ([1, 2], [[[0], [4]], [[6], [6]]])
        assert_allclose(wrappers.statistics(state).reward.mean, np.mean([6, 3, 4, 12]))


def test_render_spills_and_close_reach_the_batch():
    class Painter(GymMirror):
        render_mode = "rgb_array"

        def render(self):
            return np.full((2, 2, 3), self.n, np.uint8)

        def step(self, action):
            return *super().step(action)[:4], {"surprise": 5}

    with wrappers.FrameStack(jaxenvs.make_vec(Painter, 2, workers=0, probe_steps=0), 2) as envs:
        state, _ = envs.reset(KEY)
        with pytest.warns(jaxenvs.EnvWarning, match="surprise"):
            state, _ = jax.block_until_ready(envs.step(state, ACTIONS[0, :2], SECOND))
        assert [envs.render(state, index).max() for index in (0, 1)] == [0, 1]
        assert envs.spilled_infos() == [(1, 0, 1, "surprise", 5)]
    with pytest.raises(Exception, match="closed"):
        jax.block_until_ready(envs.reset(KEY))
