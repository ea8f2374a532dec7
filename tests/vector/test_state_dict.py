"""`state_dict` and `load_state_dict`: a checkpoint holds meaning, and nothing else."""

import enum
import operator
import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxenvs
from jaxenvs import her, wrappers
from jaxenvs.envs.classic import CartPole
from tests.fakes import Counter, Wanderer
from tests.host_fakes import GymCounter
from tests.releases.runs import NEXT_KEY, START_KEY, Run, make

KEY = START_KEY
ZEROS = np.zeros(4, np.int32)


def by_orbax(saved, folder, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", saved)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "saved", like)


STORES = {
    "orbax": by_orbax,
    "orbax with a target": lambda saved, folder: by_orbax(saved, folder, saved),
    "msgpack": lambda saved, _: flax.serialization.msgpack_restore(
        flax.serialization.to_bytes(saved)
    ),
    "pickle": lambda saved, _: pickle.loads(pickle.dumps(saved)),
}


class Odd(Wanderer):
    """A key, an empty array and a bfloat16 in its state, and infos that no file name could be."""

    def reset(self, key):
        state, ts = super().reset(key)
        info = {"a.b": 1, "a": {"b": 2}, "x/y": 3, "": "text"}
        return (state, {0: jnp.zeros((0, 2)), 1: jnp.bfloat16(1)}), ts.replace(info=info)

    def step(self, state, action):
        inner, ts = super().step(state[0], action)
        return (inner, state[1]), ts


def odd_stack(**options):
    envs = make(
        Odd(),
        randomize=lambda key: {"spread": jax.random.uniform(key, (), jnp.float32)},
        per_env={"end_chance": [0.1, 0.2, 0.3, 0.4]},
        **options,
    )
    envs = wrappers.FrameStack(wrappers.StickyAction(envs, 0.5), 2)
    return wrappers.NormalizeReward(envs)


@pytest.fixture(scope="module")
def midway():
    """A run, its checkpoint after some steps, and what it showed next."""
    run = Run(odd_stack(reset_strategy="gather"))
    pair, _ = run.advance(run.start(), KEY)
    return run, run.envs.state_dict(*pair), run.advance(pair, NEXT_KEY)[1]


def test_it_is_nested_dicts_of_numpy_arrays_with_a_version(midway):
    def check(node):
        if type(node) is not dict:
            return type(node) is np.ndarray
        return bool(node) and all(type(key) is str and check(node[key]) for key in node)

    assert check(midway[1])
    assert midway[1]["format_version"] == 3


@pytest.mark.parametrize("store", STORES)
def test_it_resumes_bit_for_bit_from_any_store(midway, store, tmp_path):
    run, saved, expected = midway
    pair = run.envs.load_state_dict(STORES[store](saved, tmp_path))
    chex.assert_trees_all_equal(run.advance(pair, NEXT_KEY)[1], expected, strict=True)


@pytest.mark.parametrize(("strategy", "axis_type"), [("select", "Auto"), ("prefetch", "Explicit")])
@pytest.mark.sample(1)
def test_neither_the_strategy_nor_the_mesh_shapes_it(midway, strategy, axis_type):
    _, saved, expected = midway
    mesh = jax.make_mesh((2,), ("envs",), (jax.sharding.AxisType[axis_type],))
    run = Run(odd_stack(reset_strategy=strategy, mesh=mesh))
    pair = run.envs.load_state_dict(saved)
    chex.assert_trees_all_equal(run.envs.state_dict(*pair), saved, strict=True)
    assert pair[1].obs.sharding.shard_shape((4, 2, 2)) == (2, 2, 2)
    chex.assert_trees_all_close(run.advance(pair, NEXT_KEY)[1], expected, atol=1e-5)


def test_a_large_state_moves_between_strategies_whose_raw_trees_differ():
    old, new = (make("BitFlip-v0", n_bits=200, reset_strategy=s) for s in ("prefetch", "select"))
    state, ts = old.reset(KEY)
    assert jax.tree.structure(state) != jax.tree.structure(jax.eval_shape(new.reset, KEY)[0])
    loaded, _ = new.load_state_dict(old.state_dict(state, ts))
    mask = np.ones(4, bool)
    chex.assert_trees_all_equal(new.reset_where(loaded, mask)[1], old.reset_where(state, mask)[1])


class TimesOne(CartPole):
    def step(self, state, action):
        state, ts = super().step(state, action)
        return state, ts.replace(obs=ts.obs * 1)


def test_how_an_observation_is_traced_does_not_matter(tmp_path):
    plain, computed = make(CartPole()), make(TimesOne())
    paused = np.array([True, False] * 2)
    for old, new in [(plain, computed), (computed, plain)]:
        state, ts = old.reset(KEY)
        loaded, _ = new.load_state_dict(old.state_dict(state, ts))
        chex.assert_trees_all_close(
            new.step(loaded, ZEROS, paused)[1], old.step(state, ZEROS, paused)[1], atol=1e-6
        )
        with pytest.raises(jaxenvs.UsageError, match=r"raw state .* state_dict"):
            new.step(state, ZEROS)


def test_neither_side_shares_memory_with_the_other():
    envs = make(Counter())
    state, ts = envs.reset(KEY)
    saved = envs.state_dict(state, ts)
    step = jax.jit(lambda pair: envs.step(pair[0], ZEROS), donate_argnums=0, keep_unused=True)
    step((state, ts))
    loaded = envs.load_state_dict(saved)
    jax.tree.map(lambda leaf: leaf.fill(1), saved["state"])
    assert step(loaded)[1].obs.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: jaxenvs.make_vec("CartPole-v1", 8, max_episode_steps=3), "num_envs was 4, .* 8"),
        (lambda: make("Acrobot-v1"), "the env was CartPole, and is now Acrobot"),
        (lambda: make(gravity=1.6), "the field gravity was 9.8, and is now 1.6"),
        (lambda: make(per_env={"length": [1, 2, 3, 4]}), "length was 0.5, and is now 1, 2, 3, 4"),
        (lambda: make(randomize=lambda key: {"tau": 0.1}), "tau was 0.02, and is now drawn"),
        (lambda: make(autoreset=False), "autoreset was True"),
        (lambda: make(action_repeat=2), "action_repeat was 1"),
        (lambda: jaxenvs.make_vec("CartPole-v1", 4), "max_episode_steps was 3, and is now 500"),
        (lambda: wrappers.FrameStack(make(), 2), "wrappers was none, and is now FrameStack"),
        (lambda: make(backend="gymnasium", workers=0), "backend was jax, and is now gymnasium"),
    ],
)
def test_a_batch_that_does_not_match_is_refused_by_name(plain_saved, other, message):
    with other() as envs, pytest.raises(jaxenvs.UsageError, match=message):
        envs.load_state_dict(plain_saved)


@pytest.fixture(scope="module")
def plain_saved():
    envs = make()
    return envs.state_dict(*envs.reset(KEY))


def test_without_strict_settings_may_differ_but_arrays_must_fit(plain_saved):
    _, ts = make(gravity=1.6, action_repeat=2).load_state_dict(plain_saved, strict=False)
    np.testing.assert_array_equal(ts.obs, plain_saved["time_step"]["obs"])
    with pytest.raises(jaxenvs.UsageError, match=r"envs\.state\.x was float32\[4\], .* absent"):
        make("MountainCar-v0").load_state_dict(
            {**plain_saved, "time_step": {}}, strict=False, restart_episodes=True
        )
    short, long = (wrappers.FrameStack(make(), n) for n in (2, 3))
    with pytest.raises(jaxenvs.UsageError, match=r"float32\[4,2,4\], and is now float32\[4,3,4\]"):
        long.load_state_dict(short.state_dict(*short.reset(KEY)), strict=False)


def test_bad_arguments_are_refused(plain_saved):
    envs = make()
    state, ts = envs.reset(KEY)
    buffer = her.Buffer(make("BitFlip-v0"), 8)
    for call, message in [
        (lambda: envs.load_state_dict((state, ts)), "takes what state_dict gave, not a tuple"),
        (lambda: envs.load_state_dict({"envs": plain_saved}), r"the keys \['envs'\]"),
        (lambda: envs.load_state_dict(plain_saved | {"format_version": 4}), "upgrade jaxenvs"),
        (lambda: envs.load_state_dict(plain_saved | {"settings": ZEROS}), "damaged"),
        (lambda: envs.load_state_dict(plain_saved | {"state": {}}), "was absent"),
        (lambda: buffer.load_state_dict(plain_saved), "of a batch, not of a replay buffer"),
        (lambda: envs.state_dict(ts, state), r"state_dict\(state, ts\)"),
        (lambda: wrappers.StickyAction(envs).state_dict(state, ts), "outermost wrapper"),
        (lambda: jax.jit(envs.state_dict)(state, ts), "outside jit"),
        (lambda: jax.jit(envs.load_state_dict)(plain_saved), "outside jit"),
    ]:
        with pytest.raises(jaxenvs.UsageError, match=message):
            call()


def test_stacked_runs_are_saved_together(midway):
    run = midway[0]
    pairs = [run.start(), run.advance(run.start(), KEY)[0]]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *pairs)
    loaded = run.envs.load_state_dict(run.envs.state_dict(*stacked))
    for index, pair in enumerate(pairs):
        own = jax.tree.map(operator.itemgetter(index), loaded)
        chex.assert_trees_all_equal(run.advance(own, KEY)[1], run.advance(pair, KEY)[1])


def test_a_wrapper_with_a_state_of_its_own_making_is_saved():
    class Counting(wrappers.Wrapper):
        def reset(self, key):
            state, ts = self.envs.reset(key)
            return (state, {"calls": jnp.int32(7)}), ts

    envs = Counting(make(Counter()))
    (inner, _), ts = envs.reset(KEY)
    (inner, own), _ = envs.load_state_dict(envs.state_dict((inner, {"calls": jnp.int32(8)}), ts))
    assert own == {"calls": 8}
    assert envs.envs.step(inner, ZEROS)[1].obs.tolist() == [1] * 4


def test_a_native_batch_can_restart_its_episodes(midway):
    envs = midway[0].envs
    (state, ts), _ = midway[0].advance(midway[0].start(), KEY)
    _, loaded = envs.load_state_dict(envs.state_dict(state, ts), restart_episodes=True)
    chex.assert_trees_all_equal(loaded, envs.reset_where(state, np.ones(4, bool))[1])


class Seeded(GymCounter):
    """Its reset's info gives the seed, or -1."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"start": -1 if seed is None else seed}


@pytest.mark.parametrize("entries", [[Seeded, Seeded], [Counter(), Seeded]], ids=["host", "mixed"])
def test_a_host_batch_restarts_on_unused_seeds_and_keeps_its_statistics(entries, tmp_path):
    def make_stack():
        return wrappers.NormalizeReward(jaxenvs.make_vec(entries, 2, workers=0))

    def seeds(ts):
        return ts.reset_info["start"][2:].tolist()

    with make_stack() as envs:
        state, ts = envs.reset(KEY)
        used, checkpoints = seeds(ts), []
        for _ in range(2):
            state, ts = envs.step(state, ZEROS)
            checkpoints.append(envs.state_dict(state, ts))
        envs.reset(NEXT_KEY)
    # A run that has ended can still be saved.
    chex.assert_trees_all_equal(envs.state_dict(state, ts), checkpoints[1])

    with make_stack() as envs:
        with pytest.raises(jaxenvs.UsageError, match="restart_episodes=True"):
            envs.load_state_dict(checkpoints[1])
        with (
            wrappers.NormalizeReward(jaxenvs.make_vec(entries, 2, workers=0, limit=5)) as other,
            pytest.raises(jaxenvs.UsageError, match="task 1 was none, and is now limit=5"),
        ):
            other.load_state_dict(checkpoints[1], restart_episodes=True)
        checkpoints[1] = by_orbax(checkpoints[1], tmp_path)
        for saved in checkpoints:
            state, ts = envs.load_state_dict(saved, restart_episodes=True)
            used += seeds(ts)
        assert ts.first.all()
        assert ts.episode_length.tolist() == [0] * 4
        assert wrappers.statistics(state).reward.count == 8
        again = envs.state_dict(state, ts)
        assert envs.step(state, ZEROS)[1].obs.tolist() == [1] * 4
        assert seeds(envs.load_state_dict(saved, restart_episodes=True)[1]) == used[-2:]
        used += seeds(envs.load_state_dict(again, restart_episodes=True)[1])
    assert len(set(used) - {-1}) == 8


def test_a_host_batch_is_saved_with_steps_in_flight_and_after_take():
    with jaxenvs.make_vec(Seeded, 3, workers=0) as whole:
        state, ts = whole.reset(KEY)
        seeds = whole.state_dict(state, ts)["state"]["envs"]["seed"]
        envs, state = whole.take(state, [2, 0])
    with envs:
        saved = envs.state_dict(envs.send(state, [0], [1]), jaxenvs.take(ts, [2, 0]))
        np.testing.assert_array_equal(saved["state"]["envs"]["seed"], seeds[[2, 0]])
        state, _ = envs.load_state_dict(saved, restart_episodes=True)
        assert envs.step(state, ZEROS[:2])[1].obs.tolist() == [1, 1]


@pytest.fixture(scope="module")
def host():
    with jaxenvs.make_vec(GymCounter, 4, workers=0) as envs:
        yield envs


def test_a_raw_host_state_can_be_stored_and_flax_warns(host, tmp_path):
    state, _ = wrappers.StickyAction(host).reset(KEY)
    chex.assert_trees_all_equal(by_orbax(state, tmp_path, state), state)
    with pytest.warns(jaxenvs.EnvWarning, match=r"envs\.state_dict"):
        data = flax.serialization.to_bytes(state)
    chex.assert_trees_all_equal(flax.serialization.from_bytes(state, data), state)


def test_a_buffer_moves_to_a_mesh_and_refuses_other_rows(tmp_path):
    envs = make("BitFlip-v0", n_bits=4)
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, 5)
    buffer = her.Buffer(envs, 16)
    stored = buffer.add(buffer.init(), traj)
    saved = by_orbax(buffer.state_dict(stored), tmp_path)

    sharded = her.Buffer(make("BitFlip-v0", n_bits=4, mesh=jax.make_mesh((2,), ("envs",))), 16)
    loaded = sharded.load_state_dict(saved)
    assert len(loaded.episodes.bounds.sharding.device_set) == 2
    chex.assert_trees_all_equal(*jax.device_get((loaded, stored)), strict=True)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), stored)
    chex.assert_trees_all_equal(buffer.load_state_dict(buffer.state_dict(stacked)), stacked)

    with pytest.raises(jaxenvs.UsageError, match=r"achieved_goal'\] was int8\[4\]"):
        her.Buffer(make("BitFlip-v0", n_bits=5), 16).load_state_dict(saved)

    other = her.Buffer(jaxenvs.make_vec("BitFlip-v0", 4, n_bits=4, max_episode_steps=9), 16)
    with pytest.raises(jaxenvs.UsageError, match=r"max_episode_steps was .* strict=False"):
        other.load_state_dict(saved)
    chex.assert_trees_all_equal(other.load_state_dict(saved, strict=False), stored)


def test_fields_and_frozen_statistics_are_compared_exactly():
    Mode = enum.Enum("Mode", "EASY HARD")

    class Level(Counter):
        mode: Mode = jaxenvs.static(Mode.EASY)
        seed: int = 123_456_789

    def frozen(mean=0.0, **fields):
        stats = wrappers.Moments(np.float32(mean), np.float32(1), np.float32(1))
        return wrappers.NormalizeObservation(make(Level(**fields)), stats=stats)

    envs = frozen()
    saved = envs.state_dict(*envs.reset(KEY))
    for other, message in [
        (frozen(mode=Mode.HARD), "mode was EASY, and is now HARD"),
        (frozen(seed=123_456_790), "seed was 123456789, and is now 123456790"),
        (frozen(mean=5.0), "frozen observation stats was 0, 1, 1, and is now 5, 1, 1"),
    ]:
        with pytest.raises(jaxenvs.UsageError, match=message):
            other.load_state_dict(saved)


def test_a_host_batch_is_saved_with_the_time_step_of_a_recv(host):
    state, ts, _ = host.recv(host.send(host.reset(KEY)[0], ZEROS, np.arange(4)), 2)
    state, ts = host.load_state_dict(host.state_dict(state, ts), restart_episodes=True)
    assert host.step(state, ZEROS)[1].obs.tolist() == [1] * 4
