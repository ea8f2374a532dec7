"""The buffer on real batches, under JAX's transformations, and given bad input."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple
from jax.sharding import AxisType

import jaxenvs
from jaxenvs import her, replay
from jaxenvs.replay import Sample
from tests.her.goal_fakes import Line, assert_same, goals_by_row, play, transitions


@pytest.fixture(scope="module")
def envs():
    return jaxenvs.make_vec(Line(), 1)


@pytest.fixture(scope="module")
def traj(envs):
    return jax.device_get(play(envs, 3))


@pytest.fixture(scope="module")
def buffer(envs):
    return her.Buffer(envs, 8, relabel_ratio=1)


def draw(buffer, stored):
    return jax.device_get(buffer.sample(stored, jax.random.key(0), 256))


def test_goals_are_read_after_the_transition(envs, buffer, traj):
    stored = buffer.add(buffer.init(), traj)
    assert goals_by_row(draw(buffer, stored)) == {1: {1, 2, 3}, 2: {2, 3}, 3: {3}}
    final = her.relabel(envs, traj, jax.random.key(0), "final")
    assert goals_by_row(final) == {1: {3}, 2: {3}, 3: {3}}
    one_step = jax.tree.map(lambda leaf: leaf[:1], traj)
    assert goals_by_row(her.relabel(envs, one_step, jax.random.key(0), "final")) == {1: {1}}


def test_only_a_relabeled_success_terminates(envs, buffer, traj):
    batch = draw(her.Buffer(envs, 8, "episode", 1), buffer.add(buffer.init(), traj))
    pairs = zip(batch.next_obs["achieved_goal"], batch.obs["desired_goal"], strict=True)
    ends = dict(zip(pairs, batch.terminated, strict=True))
    assert ends[2, 2]
    assert not ends[3, 1]


def test_an_empty_buffer_has_no_valid_row(buffer, traj):
    for stored in buffer.init(), buffer.add(buffer.init(), traj.replace(valid=~traj.valid)):
        batch = draw(buffer, stored)
        assert not buffer.can_sample(stored)
        assert not (batch.valid | batch.relabeled).any()


def test_a_pause_continues_an_episode_and_a_reset_ends_it(envs, buffer):
    (state, ts), stored = envs.reset(jax.random.key(0)), buffer.init()
    for event in ("step", "pause", "step", "reset", "step"):
        if event == "reset":
            state, ts = envs.reset_where(state, np.array([True]))
            continue
        action = np.int32([0])
        state, next_ts = envs.step(state, action, active=np.array([event == "step"]))
        stored, ts = buffer.add(stored, jaxenvs.Transition.between(ts, action, next_ts)), next_ts
    batch = draw(buffer, stored)
    assert buffer.size(stored) == 3
    assert goals_by_row(batch) == {1: {1, 2}, 2: {2}}


def test_the_step_after_a_non_finite_observation_is_skipped_and_cuts(buffer):
    rows = transitions([[1], [2], [3]], first=False)
    rows.obs["observation"][1] = np.nan
    assert goals_by_row(draw(buffer, buffer.add(buffer.init(), rows))) == {1: {1}, 3: {3}}


def test_a_restored_buffer_goes_on_and_keeps_episodes_apart(buffer, tmp_path):
    stored = buffer.add(buffer.init(), transitions([[1], [2], [3]], first=False))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "buffer", stored)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "buffer", buffer.init())
    assert_same(restored, stored)
    restored = buffer.add(restored, transitions([[4], [5], [6]], first=[[True], [False], [False]]))
    found = goals_by_row(draw(buffer, restored))
    assert (found[2], found[4]) == ({2, 3}, {4, 5, 6})


def test_donated_adds_work_in_place(envs, traj):
    buffer = her.Buffer(envs, 100_000)
    add, stored = jax.jit(buffer.add, donate_argnums=0), buffer.init()
    assert buffer.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(stored))
    addresses = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(stored)]
    for _ in range(3):
        stored = add(stored, traj)
    assert addresses == [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(stored)]
    assert buffer.size(stored) == 9

    def loop(stored, keys):
        def step(stored, key):
            stored = buffer.add(stored, traj)
            return stored, buffer.sample(stored, key, 4)

        return jax.lax.scan(step, stored, keys)

    compiled = jax.jit(loop, donate_argnums=0).lower(stored, jax.random.split(jax.random.key(0)))
    assert compiled.compile().memory_analysis().temp_size_in_bytes < buffer.capacity


@pytest.mark.slow
def test_seeds_under_vmap_equal_separate_runs(envs, buffer):
    @chex.assert_max_traces(n=1)
    def run(key):
        def cycle(carry, key):
            start, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), carry[0], key, 5)
            stored = buffer.add(carry[1], traj)
            return (start, stored), buffer.sample(stored, key, 16)

        return jax.lax.scan(cycle, (envs.reset(key), buffer.init()), jax.random.split(key, 3))[1]

    run, keys = jax.jit(run), jax.random.split(jax.random.key(0))
    apart = jax.tree.map(lambda *leaves: np.stack(leaves), *map(run, keys))
    assert_same(jax.vmap(run)(keys), apart)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_changes_no_result(axis_type):
    ids = 1 + np.arange(56).reshape(7, 8)
    rows = transitions(ids, first=ids % 5 == 0, valid=ids % 3 > 0)

    def run(mesh):
        envs, key = jaxenvs.make_vec(Line(), 8, mesh=mesh), jax.random.key(0)
        buffer, traj = her.Buffer(envs, 48), play(envs, 7)
        stored = jax.jit(buffer.add, donate_argnums=0)(buffer.init(), rows)
        stored = buffer.add(stored, jax.tree.map(lambda leaf: leaf[0], traj))
        relabel = jax.jit(lambda traj: her.relabel(envs, traj, key))
        return stored, buffer.size(stored), buffer.sample(stored, key, 63), relabel(traj)

    sharded = run(jax.make_mesh((4,), ("envs",), (axis_type,)))
    assert_same(sharded, run(None))
    assert {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(sharded[0])} == {2}


class Camera(jaxenvs.GoalEnv):
    """Random nested observations and goals, of many dtypes."""

    @property
    def observation_space(self):
        goal = Dict(image=Box(0, 255, (4, 4, 3), np.uint8), on=Box(0, 1, (37,), bool))
        parts = Tuple([MultiBinary(3), Box(-1, 1, (2,), np.float16), Box(-1, 1, (), np.float64)])
        return Dict(observation=parts, achieved_goal=goal, desired_goal=goal)

    @property
    def action_space(self):
        return Dict(push=Box(-1, 1, (2,)))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal["image"] == desired_goal["image"]).all()

    def reset(self, key):
        return self.step(key, None)

    def step(self, key, action):
        obs = jaxenvs.sample(self.observation_space, key)
        info = {"mode": "on", "inner": {"lit": jaxenvs.when(obs["achieved_goal"]["on"][0], 7)}}
        return jax.random.fold_in(key, 1), jaxenvs.TimeStep(obs, info=info)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_nested_rows_keep_their_values_and_dtypes(x64):
    with jax.enable_x64(x64):
        envs = jaxenvs.make_vec(Camera(), 1)
        buffer, traj = her.Buffer(envs, 4, "final", 0.5), jax.device_get(play(envs, 2))
        stored = buffer.add(buffer.init(), traj)
        batch = draw(buffer, stored)
    assert stored.matrices["uint8"].shape == (1, 4, 4 * 48)
    expected = jax.tree.map(lambda leaf: leaf[batch.episode_length - 1, 0], traj)
    kept, changed = ~batch.relabeled, batch.relabeled
    expected = Sample(**vars(expected), discount=batch.discount, weight=batch.weight)
    assert_same(*jax.tree.map(lambda x: x[kept], (batch.replace(relabeled=None), expected)))
    last = jax.tree.map(lambda leaf: leaf[[-1] * changed.sum(), 0], traj.next_obs["achieved_goal"])
    assert_same(jax.tree.map(lambda x: x[changed], batch.obs["desired_goal"]), last)
    assert (batch.reward == (changed & (batch.episode_length == 2))).all()


@pytest.mark.lax_promotion  # The env's reward meets the dataset's int.
def test_a_dataset_s_other_info_keys_and_dtypes_are_fitted(buffer, traj):
    info = jaxenvs.stack_infos([[{"cost": 1, "unknown": "x"}]] * 3)
    rows = traj.replace(info=info, reset_info=jaxenvs.stack_infos([[{}]] * 3), aux=np.zeros(3))
    batch = draw(buffer, buffer.add(buffer.init(), rows.replace(action=np.int8(traj.action))))
    assert batch.info.to_list()[0] == {"cost": 1.0}
    assert set(batch.reward) == {0, -1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be an int"),
        ({"capacity": 1e6}, "capacity must be an int"),
        ({"capacity": 2**31}, "capacity must be an int"),
        ({"strategy": "futur"}, "Did you mean 'future'"),
        ({"relabel_ratio": 4}, r"k / \(k \+ 1\)"),
        ({"relabel_ratio": float("nan")}, "from 0 to 1"),
        ({"reward_fn": 1}, "must be a function"),
        ({"reward_fn": lambda a, d, info: jnp.stack([a, d])}, r"float32\[2\] for one pair"),
        ({"reward_fn": lambda a, d, info: float(a)}, "Write it with jax.numpy"),
        ({"terminated_fn": lambda a, d, info: info["fell"]}, "No info has 'fell'"),
    ],
)
def test_impossible_settings_are_refused(envs, options, message):
    with pytest.raises(jaxenvs.Error, match=message):
        her.Buffer(envs, **{"capacity": 8, **options})


def test_a_setting_cannot_be_assigned(envs, buffer):
    for one in buffer, replay.Buffer(envs, 8):
        for name in ("gamma", "capacity", "strategy", "n_step", "reward_fn"):
            with pytest.raises(jaxenvs.UsageError, match=f"setting {name} would change nothing"):
                setattr(one, name, 1)


def test_impossible_batches_and_sizes_are_refused():
    with pytest.raises(jaxenvs.UsageError, match="cannot be shared by 4 envs"):
        her.Buffer(jaxenvs.make_vec(Line(), 4), 3)
    with pytest.raises(jaxenvs.UsageError, match="needs Dict observations"):
        her.Buffer(jaxenvs.make_vec("CartPole-v1"), 8)
    with pytest.raises(jaxenvs.UsageError, match="needs a batch"):
        her.Buffer(Line(), 8)
    huge = her.Buffer(jaxenvs.make_vec("BitFlip-v0", n_bits=10_000), 2 * 10**9)
    assert huge.nbytes > 1e14
    with pytest.raises(jaxenvs.UsageError, match="lower the capacity"):
        huge.init()


def test_wrong_states_and_transitions_are_refused(envs, buffer, traj):
    stored, no_info = buffer.init(), jaxenvs.stack_infos([[{}]] * 3)
    cases = {
        "It comes first": (traj, stored),
        "capacity that it was made with": (her.Buffer(envs, 9).init(), traj),
        "Expected a jaxenvs.Transition": (stored, envs.reset(jax.random.key(0))[1]),
        "the buffer's 1 envs": (stored, transitions([[1, 2]], first=True)),
        r"need \[T, N\] or \[N\]": (stored, transitions([[[1]]], first=True)),
        r"traj.action is float32\[3,1\]": (stored, traj.replace(action=traj.reward)),
        r"traj.reward is float32\[3\]": (stored, traj.replace(reward=traj.reward[:, 0])),
        "traj.obs is": (stored, traj.replace(obs=traj.reward)),
        "stack_infos": (stored, traj.replace(info={})),
        "No info has 'cost'": (stored, traj.replace(info=no_info)),
        "is a string": (stored, traj.replace(info=jaxenvs.stack_infos([[{"cost": "a"}]] * 3))),
    }
    for message, arguments in cases.items():
        with pytest.raises(jaxenvs.UsageError, match=message):
            buffer.add(*arguments)
    with pytest.raises(jaxenvs.UsageError, match="batch_size"):
        buffer.sample(stored, jax.random.key(0), 0)
