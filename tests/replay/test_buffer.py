"""The buffer with real batches, under JAX's transformations, and with bad input."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from gymnasium.spaces import Box

import jaxenvs
from jaxenvs import replay, wrappers
from jaxenvs.core import trees
from jaxenvs.core.info import Text
from jaxenvs.replay import priorities, transitions
from tests.fakes import Counter
from tests.host_fakes import FRAGILE, Fragile, Noise
from tests.replay.reference import COUNT, Blank, random_stream

KEY = functools.partial(jax.random.key, 0)


def play(envs, steps, seed=0):
    key = jax.random.key(seed)
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, steps)
    return jax.device_get(traj)


@functools.cache
def cartpoles():
    envs = jaxenvs.make_vec("CartPole-v1", 4)
    buffer = replay.Buffer(envs, 400, n_step=2, alpha=0.6)
    return envs, buffer, buffer.add(buffer.init(), play(envs, 30))


@functools.cache
def taxis():
    return jaxenvs.make_vec("Taxi-v4", 4)


def assert_gives_back(envs, traj, spare_rows, **options):
    """With room for the transitions and these rows more for each env, all come back as added."""
    traj = traj.replace(aux=np.arange(traj.valid.size, dtype=np.int32).reshape(traj.valid.shape))
    capacity = (len(traj.valid) + spare_rows) * envs.num_envs
    buffer = replay.Buffer(envs, capacity, aux_example=np.int32(0), **options)
    stored, half = buffer.init(), len(traj.valid) // 2
    for chunk in (traj[:half], traj[half:]):
        stored = buffer.add(stored, chunk)
    assert buffer.size(stored) == traj.valid.sum()
    batch = jax.device_get(buffer.sample(stored, KEY(), 300))
    added = traj[np.unravel_index(batch.aux, traj.valid.shape)]
    for name in ("obs", "next_obs", "obs_mask", "action", "reward", "first", "done", "valid"):
        chex.assert_trees_all_equal(getattr(batch, name), getattr(added, name))
    for key in options.get("info_keys", ()):
        chex.assert_trees_all_equal(batch.info[key], added.info[key])
    assert list(batch.info) == list(options.get("info_keys", ()))
    return buffer


@pytest.mark.parametrize(
    "games", [["Breakout"], pytest.param(["Breakout", "Pong"], marks=pytest.mark.slow)]
)
def test_atari_takes_a_frame_for_each_step_and_game_and_none_for_a_lost_life(games):
    options = {"episodic_life": True, "max_episode_steps": 60}
    with jaxenvs.make_vec([f"ALE/{game}-v5" for game in games], **options) as envs:
        envs = wrappers.TransformReward(envs, jnp.sign)
        traj = play(envs, 130)
        assert (traj.terminated & ~traj.episode_done).any()
        assert_gives_back(envs, traj, int(traj.episode_done.sum(0).max()), info_keys=["lives"])
        buffer = replay.Buffer(envs, 10**6, n_step=3, alpha=0.5)
    assert 84 * 84 < buffer.nbytes / 10**6 < 7_200


@pytest.mark.slow
def test_crafter_takes_a_frame_for_each_row():
    with jaxenvs.make_vec("Crafter-v1", probe_steps=1, workers=0) as envs:
        assert 0 < replay.Buffer(envs, 10**5).nbytes / 10**5 - 64 * 64 * 3 < 50


@pytest.mark.slow
def test_a_frame_stack_of_nested_padded_observations_from_the_host():
    with jaxenvs.make_vec(Noise, 2, workers=0, probe_steps=0) as inner:
        envs = wrappers.FrameStack(inner, 3)
        traj = play(envs, 20)
        buffer = assert_gives_back(envs, traj, int(traj.done.sum(0).max()))
    assert (envs.capabilities.stacked_frames, inner.capabilities.stacked_frames) == (3, 1)
    assert buffer.nbytes / buffer.capacity < 1.5 * (80 * 80 + 4 * 40 * 40)


class Ramp(Counter):
    size: int = jaxenvs.static(1)

    @property
    def observation_space(self):
        return Box(0, np.inf, (self.size,))

    def reset(self, key):
        return jnp.float32(0), jaxenvs.TimeStep(jnp.zeros(self.size))

    def step(self, state, action):
        state, ts = super().step(state, action)
        return state, ts.replace(obs=jnp.full(self.size, state), info={})


@pytest.mark.slow
def test_a_wrapper_that_changes_a_stack_has_it_stored_whole():
    stacked = wrappers.FrameStack(jaxenvs.make_vec([Ramp(limit=7, size=2), Ramp(limit=9)]), 4)
    stats = wrappers.statistics(wrappers.NormalizeObservation(stacked).reset(KEY())[0])
    envs = wrappers.NormalizeObservation(stacked, stats)
    for changed in (envs, wrappers.FlattenObservation(stacked)):
        assert changed.capabilities.stacked_frames == 1
    traj = play(envs, 40)
    assert_gives_back(envs, traj, int(traj.done.sum(0).max()))


def test_a_restart_and_a_partial_reset_cut_the_sum():
    options = FRAGILE | {"workers": 0, "on_error": "restart"}
    with jaxenvs.make_vec(Fragile, 2, **options) as envs, pytest.warns(jaxenvs.EnvWarning):  # noqa: PT031
        buffer = replay.Buffer(envs, 100, n_step=9, gamma=1)
        (state, ts), stored = envs.reset(KEY()), buffer.init()
        for t in range(6):
            actions = np.int32([Fragile.RAISE if t == 2 else 0, 0])
            state, later = envs.step(state, actions, active=np.array([True, t != 1]))
            stored, ts = buffer.add(stored, jaxenvs.Transition.between(ts, actions, later)), later
            if t == 4:
                state, ts = envs.reset_where(state, np.array([False, True]))
    batch = jax.device_get(buffer.sample(stored, KEY(), 300))
    assert (batch.next_obs == batch.obs + batch.reward).all()
    spans = set(zip(batch.obs.tolist(), batch.next_obs.tolist(), strict=True))
    assert spans == {(at, end) for end in (2, 3, 4, 1) for at in range(end)}
    assert (batch.discount == 1).all()


@pytest.fixture(scope="module")
def large():
    envs = wrappers.FrameStack(cartpoles()[0], 2)
    return envs, replay.Buffer(envs, 10**6, n_step=3, alpha=0.6)


@pytest.mark.parametrize(
    "program", ["learn", "learn_first", pytest.param("add", marks=pytest.mark.slow)]
)
@pytest.mark.sample(1)
def test_in_a_loop_and_under_donation_nothing_copies_the_buffer(large, program):
    envs, buffer = large
    stored, traj = jax.eval_shape(buffer.init), trees.with_axes(transitions.row_layout(envs), 6, 4)

    def learn(stored, step):
        stored = buffer.add(stored, step)
        batch = buffer.sample(stored, KEY(), 8)
        return buffer.update_priorities(stored, batch.index, batch.reward), batch

    def learn_first(stored, step):
        batch = buffer.sample(stored, KEY(), 8)
        return buffer.add(stored, step.replace(action=batch.action[:4])), batch.next_obs

    body = learn if program == "learn" else learn_first
    fn = buffer.add if program == "add" else functools.partial(jax.lax.scan, body)
    compiled = jax.jit(fn, donate_argnums=0).lower(stored, traj).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5  # A level has 250,000.


@pytest.mark.slow
def test_a_world_models_loop_copies_nothing():
    envs = cartpoles()[0]
    buffer = replay.Buffer(envs, 10**6, aux_example=jnp.zeros(8))
    traj = trees.with_axes(transitions.row_layout(envs).replace(aux=jnp.zeros(8)), 6, 4)

    def learn(stored, step):
        stored = buffer.add(stored, step)
        steps = buffer.sample_steps(stored, KEY(), 4, 8)
        return buffer.update_aux(stored, steps.index, steps.aux + 1), steps.obs

    loop = jax.jit(functools.partial(jax.lax.scan, learn), donate_argnums=0)
    compiled = loop.lower(jax.eval_shape(buffer.init), traj).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


def test_a_bad_aux_or_length_is_refused():
    envs, plain, stored = cartpoles()
    buffer = replay.Buffer(envs, 400, aux_example=np.zeros(2, np.float32))
    index = np.zeros((3, 5), np.int32)
    with pytest.raises(jaxenvs.UsageError, match=r"aux is float32\[5,3,2\], but aux_example"):
        jax.eval_shape(lambda: buffer.update_aux(buffer.init(), index, jnp.zeros((5, 3, 2))))
    with pytest.raises(jaxenvs.UsageError, match="made with aux_example="):
        plain.update_aux(stored, index, index)
    with pytest.raises(jaxenvs.UsageError, match="length=100 can never be drawn"):
        plain.sample_steps(stored, KEY(), 4, 100)


@pytest.mark.slow
def test_under_vmap_each_seed_gets_what_it_gets_alone_and_all_are_saved():
    envs, buffer, _ = cartpoles()

    def run(key, traj):
        stored = buffer.add(buffer.init(), traj)
        batch = buffer.sample(stored, key, 8)
        stored = buffer.update_priorities(stored, batch.index, batch.obs[:, 0])
        return stored, buffer.sample(stored, key, 8)

    keys, trajs = jax.random.split(KEY()), [play(envs, 30, seed) for seed in (0, 1)]
    stored, batch = jax.jit(jax.vmap(run))(keys, jax.tree.map(lambda *x: np.stack(x), *trajs))
    chex.assert_trees_all_close(jax.device_get(batch)[1], run(keys[1], trajs[1])[1], atol=1e-6)
    chex.assert_trees_all_equal(buffer.load_state_dict(buffer.state_dict(stored)), stored)


@pytest.mark.slow
def test_over_a_mesh_the_same_rows_are_drawn():
    _, plain, expected = cartpoles()
    envs = jaxenvs.make_vec("CartPole-v1", 4, mesh=jax.make_mesh((2,), ("envs",)))
    buffer = replay.Buffer(envs, 400, n_step=2, alpha=0.6)
    traj, results = play(cartpoles()[0], 30), []
    for one, stored in (
        (plain, expected),
        (buffer, buffer.load_state_dict(plain.state_dict(expected))),
    ):
        batch = jax.device_get(one.sample(stored, KEY(), 8))
        stored = one.add(one.update_priorities(stored, batch.index, 9 * batch.obs[:, 2]), traj)
        chunks = one.sample_sequences(stored, KEY(), 4, 9, within_episode=True)
        results.append(jax.device_get((batch, one.sample(stored, KEY(), 8), chunks)))
    assert len(stored.frames.writers.sharding.device_set) == 2
    chex.assert_trees_all_close(*results, rtol=1e-6)


@pytest.mark.slow
def test_over_a_mesh_the_same_steps_are_drawn_and_updated():
    traj, results = play(cartpoles()[0], 30), []
    for mesh in (None, jax.make_mesh((2,), ("envs",))):
        envs = jaxenvs.make_vec("CartPole-v1", 4, mesh=mesh)
        buffer = replay.Buffer(envs, 400, aux_example=np.float32(0))
        stored = buffer.add(buffer.init(), traj.replace(aux=traj.reward))
        steps = buffer.sample_steps(stored, KEY(), 4, 9)
        stored = buffer.update_aux(stored, steps.index, steps.obs[..., 0])
        results.append(jax.device_get(buffer.sample_steps(stored, KEY(), 4, 9)))
    chex.assert_trees_all_equal(*results)
    assert (results[0].aux == np.where(steps.is_last, 0, results[0].obs[..., 0])).all()


def test_a_checkpoint_goes_on_exactly_and_another_buffers_is_refused():
    envs, buffer, stored = cartpoles()
    saved = serialization.msgpack_restore(serialization.to_bytes(buffer.state_dict(stored)))
    twin = pickle.loads(pickle.dumps(buffer))
    chex.assert_trees_all_equal(twin.load_state_dict(saved), stored)
    assert replay.Buffer(envs, 400, n_step=5, alpha=0.6).load_state_dict(saved).frames.live.all()
    with pytest.raises(jaxenvs.UsageError, match=r"alpha was 0\.6, and is now 0\.5"):
        replay.Buffer(envs, 400, alpha=0.5).load_state_dict(saved)
    with pytest.raises(jaxenvs.UsageError, match="This state holds"):
        replay.Buffer(envs, 400).size(stored)


def test_extreme_priorities_draw_only_stored_rows_with_finite_weights():
    _, buffer, stored = cartpoles()
    everyone = np.unique(buffer.sample(stored, KEY(), 3000).index)
    assert len(everyone) == buffer.size(stored)
    for values in ([0.0], [3e38], [0.0, 3e38, 1e-45, np.nan, -np.inf], [1e300]):
        changed = buffer.update_priorities(stored, everyone, np.resize(values, len(everyone)))
        batch = jax.device_get(buffer.sample(changed, KEY(), 3000, beta=1))
        assert set(batch.index.tolist()) <= set(everyone.tolist())
        assert ((batch.weight > 0) & (batch.weight <= 1)).all()


def test_the_largest_and_smallest_random_words_land_on_mass():
    rng, rows = np.random.default_rng(0), np.arange(300 * 20)
    masses = (rng.random(len(rows)) < 0.1) * 10.0 ** rng.uniform(-9, 9, len(rows))
    masses[rows % 20 == 7] += 1e-9
    empty = jax.jit(lambda: priorities.Priorities.empty(300, 20))()
    tree = jax.jit(priorities.Priorities.with_masses)(
        empty, rows // 20, rows % 20, masses, rows >= 0
    )
    draw = jax.jit(priorities.Priorities.draw)
    for word in (0, 2**32 - 1):
        assert min(draw(tree, np.arange(300), [np.full(300, np.uint32(word))] * 2)[1].tolist()) > 0


def test_an_empty_buffer_is_an_error_or_gives_no_valid_row():
    _, buffer, stored = cartpoles()
    empty = buffer.init()
    assert (buffer.can_sample(empty), buffer.can_sample(stored, 31)) == (False, False)
    with pytest.raises(jaxenvs.UsageError, match="holds nothing yet"):
        buffer.sample(empty, KEY(), 8)
    with pytest.raises(jaxenvs.UsageError, match="holds no 31 steps"):
        buffer.sample_sequences(stored, KEY(), 8, 31)
    batch = jax.device_get(jax.jit(buffer.sample, static_argnums=2)(empty, KEY(), 8))
    assert (batch.valid.any(), batch.weight.any(), batch.index.max()) == (False, False, -1)
    for state in (empty, stored):
        chex.assert_trees_all_equal(buffer.update_priorities(state, batch.index, np.ones(8)), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 3}, "cannot be shared by 4 envs"),
        ({"capacity": 1e6}, "capacity must be an int"),
        ({"capacity": 2**31 - 1}, r"needs [\d,.]+ GB.*A row takes \d+ bytes"),
        ({"n_step": 0}, "n_step must be"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"info_keys": "prob"}, "must be a list"),
        ({"info_keys": ["prop"]}, "no info 'prop'. Did you mean 'prob'"),
        ({"aux_example": "h"}, "only numbers and arrays"),
        ({"stacked_frames": 2}, "needs a first axis of that size"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        replay.Buffer(taxis(), **{"capacity": 40} | options).init()


def test_an_info_that_the_rows_cannot_hold_is_refused():
    envs = jaxenvs.make_vec(Blank(), COUNT)
    buffer = replay.Buffer(envs, 30, info_keys=["id"])
    stored, step = jax.eval_shape(buffer.init), random_stream(0, 1, 1)[0]
    rows = np.ones(COUNT, bool)
    for column, found in (
        (np.full(COUNT, 0.5, np.float32), r"float32\[3\]"),
        (np.ones((COUNT, 2), np.int32), r"int32\[3,2\]"),
        (Text(np.ones(COUNT, np.int32)), "a string"),
        (jaxenvs.Info({}, {}, ~rows), "a dict"),
    ):
        odd = step.replace(info=jaxenvs.Info({"id": column}, {"id": rows}))
        with pytest.raises(jaxenvs.UsageError, match=rf"info\['id'\] is {found}, but a row"):
            jax.eval_shape(buffer.add, stored, odd)


def test_bad_arguments_are_refused():
    envs, buffer, stored = cartpoles()
    traj, with_aux = play(envs, 30), replay.Buffer(envs, 400, aux_example=np.zeros(3, np.float32))
    for call, message in (
        (lambda: buffer.add(stored, traj[:, :3]), "buffer's 4 envs"),
        (lambda: buffer.add(traj, stored), "Expected the state"),
        (lambda: with_aux.add(with_aux.init(), traj), "aux_example asks for"),
        (
            lambda: with_aux.add(with_aux.init(), traj.replace(aux=np.ones((30, 4, 3), int))),
            "dtypes",
        ),
        (
            lambda: buffer.add(stored, jax.device_get(buffer.sample(stored, KEY(), 8))[:4]),
            "rows of a sample",
        ),
        (lambda: buffer.sample(stored, KEY(), 8, beta=2), "beta must be"),
        (lambda: buffer.sample(stored, KEY(), 2**31 - 1), "Draw fewer"),
        (lambda: buffer.sample_sequences(stored, KEY(), 8, 101), "each env keeps 100 rows"),
        (lambda: buffer.update_priorities(stored, np.arange(3), np.ones((3, 1))), "for each of"),
        (lambda: buffer.update_priorities(stored, np.ones(3), np.arange(3)), "a sample's index"),
        (lambda: buffer.add(stored, traj.replace(episode_length=None)), "length is None, but"),
        (lambda: replay.as_steps(traj.replace(first=None)), "first is None, but"),
        (lambda: replay.as_steps(traj.replace(obs=None)), "traj.obs is None, but"),
        (lambda: replay.as_steps(traj[0]), r"needs the leading axes \[T, N\]"),
    ):
        with pytest.raises(jaxenvs.UsageError, match=message):
            call()
    assert buffer.add(stored, traj[:0]).frames.live.tolist() == [30] * 4


@pytest.mark.slow
def test_rows_past_two_gigabytes_are_stored_and_read():
    class Wide(Blank):
        observation_space = Box(0, 255, (2**16,), np.uint8)

        def reset(self, key):
            return jnp.int32(0), jaxenvs.TimeStep(jnp.zeros(2**16, np.uint8))

        def step(self, n, action):
            words = jnp.full(2**14, n + 1, np.int32)
            return n + 1, jaxenvs.TimeStep(words.view(np.uint8), reward=n)

    envs = jaxenvs.make_vec(Wide(), 1)
    buffer = replay.Buffer(envs, 40_000)
    assert buffer.nbytes > 2**31

    def turn(loop, key):
        start, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), loop[0], key, 100)
        return (start, buffer.add(loop[1], traj)), None

    keys = jax.random.split(KEY(), 450)
    fill = jax.jit(lambda *loop: jax.lax.scan(turn, loop, keys)[0][1], donate_argnums=1)
    batch = jax.device_get(buffer.sample(fill(envs.reset(KEY()), buffer.init()), KEY(), 500))
    assert (batch.obs.view(np.int32) == batch.reward[:, None]).all()
    assert (batch.next_obs.view(np.int32) == batch.reward[:, None] + 1).all()
    assert batch.reward.min() >= 5_000
    assert ((batch.reward > 2**15) & (batch.reward < 40_000)).any()
