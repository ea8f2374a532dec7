"""The buffer, held against a plain-Python one on random streams."""

import functools
import re
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxenvs
from jaxenvs import replay, wrappers
from tests.replay.reference import (
    COUNT,
    GAMMA,
    Blank,
    Reference,
    advance,
    assert_rows,
    random_stream,
)

KEY = functools.partial(jax.random.key, 0)
SLOTS, CHUNKS = 18, (1, 4, 25)  # Over 16 slots, so that a tree of priorities has two levels.
AUX = {"memory": np.zeros(2, np.int16)}
OBS = ("obs", "next_obs")
SEEDS, PLANS = st.integers(0, 2**31), st.lists(st.sampled_from(CHUNKS), min_size=1, max_size=7)


@functools.cache
def buffer_for(depth, n_step, alpha, slots=SLOTS, count=COUNT):
    options = {"info_keys": ["id"], "aux_example": AUX, "stacked_frames": depth, "gamma": GAMMA}
    envs = jaxenvs.make_vec(Blank(depth=depth), count)
    return replay.Buffer(envs, count * slots, n_step=n_step, alpha=alpha, **options)


def late(stored, clock):
    """An empty state whose counters are about to pass this value."""
    clocks = jnp.full(COUNT, np.uint32(clock))
    episodes = stored.episodes.replace(cursor=stored.episodes.cursor.replace(clock=clocks))
    frames = stored.frames.replace(writers=stored.frames.writers + clocks[:, None])
    return stored.replace(episodes=episodes, frames=frames)


def chunks_of(stream, chunks):
    for end, length in zip(np.cumsum(chunks), chunks, strict=True):
        rows = end - 1 if length == 1 else slice(end - length, end)
        yield jax.tree.map(lambda leaf, rows=rows: leaf[rows], stream)


def filled(buffer, seed, chunks, depth):
    reference = Reference(buffer.capacity // COUNT, depth)
    stored = late(buffer.init(), (0, 2**31 - 9, 2**32 - 9)[seed % 3])
    for chunk in chunks_of(random_stream(seed, sum(chunks), depth), chunks):
        stored = buffer.add(stored, chunk)
        reference.add(chunk)
    return stored, reference


def distinct(batch):
    return batch[np.unique(batch.action, return_index=True)[1]]


@settings(max_examples=20)
@given(seed=SEEDS, chunks=PLANS)
def test_exactly_the_live_rows_are_drawn_bit_for_bit(seed, chunks):
    assert_live_rows_are_drawn(3, 4, 0.5, SLOTS, seed, chunks)
    # Each length of chunk is a program to compile, so the plain buffer gets just one.
    assert_live_rows_are_drawn(1, 1, 0, SLOTS, seed, [25] * (1 + seed % 2))


@pytest.mark.slow
@pytest.mark.parametrize("options", [(1, 1, 0, SLOTS), (3, 4, 0.5, SLOTS), (2, 2, 1, 1)])
@settings(max_examples=60)
@given(seed=SEEDS, chunks=PLANS)
def test_the_live_rows_of_many_more_streams(options, seed, chunks):
    assert_live_rows_are_drawn(*options, seed, chunks)


def assert_live_rows_are_drawn(depth, n_step, alpha, slots, seed, chunks):
    buffer = buffer_for(depth, n_step, alpha, slots)
    stored, reference = filled(buffer, seed, chunks, depth)
    live = reference.live()
    assert (buffer.size(stored), buffer.can_sample(stored)) == (len(live), bool(live))
    if live:
        batch = jax.device_get(buffer.sample(stored, jax.random.key(seed), 1500))
        assert (batch.weight == 1).all()
        assert len(set(zip(batch.index, batch.action, strict=True))) == len(set(batch.index))
        batch = distinct(batch)
        assert batch.action.tolist() == sorted(live)
        assert_rows(batch, [reference.n_steps(live[id_], n_step) for id_ in sorted(live)])


@pytest.mark.parametrize("within_episode", [False, True])
@settings(max_examples=30)
@given(seed=SEEDS, chunks=PLANS)
def test_sequences_are_one_envs_consecutive_steps(within_episode, seed, chunks):
    buffer, length = buffer_for(3, 4, 0.5, SLOTS), 4
    stored, reference = filled(buffer, seed, chunks, 3)
    starts = {id_: rows for id_, rows in reference.live().items() if within_episode or rows[3:]}
    assert buffer.can_sample(stored, 1 if within_episode else length) == bool(starts)
    if not starts:
        return
    batch = buffer.sample_sequences(stored, KEY(), 1500, length, within_episode=within_episode)
    batch = jax.device_get(batch)
    assert set(batch.action[0].tolist()) == starts.keys()
    batch = batch[:, np.unique(batch.action[0], return_index=True)[1]]
    expected, valid = [], np.zeros_like(batch.valid)
    for t, column in np.ndindex(valid.shape):
        rows = starts[int(batch.action[0, column])]
        if t < len(rows) and not (within_episode and rows[t].run != rows[0].run):
            step, discount = reference.n_steps(rows[t:], 1)
            is_cut = t > 0 and rows[t].run != rows[t - 1].run
            expected.append((step.replace(first=step.first | is_cut), discount))
            valid[t, column] = True
    assert (batch.valid == valid).all()
    assert_rows(batch[valid], expected)
    assert not any(leaf.any() for leaf in jax.tree.leaves(batch[~valid].replace(index=None)))


@pytest.mark.parametrize("seed", range(6))
def test_frequencies_and_weights_follow_the_priorities_through_updates_and_overwrites(seed):
    buffer, reference, rng = (
        buffer_for(3, 4, 0.5, SLOTS),
        Reference(SLOTS, 3),
        np.random.default_rng(seed),
    )
    stored, chunks = late(buffer.init(), 2**32 - 20), [25, 4, 1, 4, 25, 4, 4]
    priorities, highest, old = {}, 1.0, None
    for chunk in chunks_of(random_stream(seed, sum(chunks), 3), chunks):
        stored = buffer.add(stored, chunk)
        reference.add(chunk)
        priorities = {id_: priorities.get(id_, highest) for id_ in reference.live()}
        if old is not None:  # Drawn before that add, so some of the rows are gone.
            given = rng.uniform(-9, 9, 10**3)[old.action]
            given[old.action % 5 == 0] = rng.choice([np.nan, np.inf])
            stored = buffer.update_priorities(stored, old.index, given)
            for id_, value in zip(old.action.tolist(), given, strict=True):
                if id_ in priorities and np.isfinite(value):
                    priorities[id_], highest = abs(value), max(highest, abs(value))

        keys = jax.random.split(jax.random.key(seed), 8)
        batches = jax.device_get([buffer.sample(stored, key, 1500, beta=0.7) for key in keys])
        masses = {id_: value**0.5 for id_, value in priorities.items()}
        chances = {id_: mass / sum(masses.values()) for id_, mass in masses.items()}
        counts = np.bincount(np.concatenate([one.action for one in batches]), minlength=10**3)
        assert counts[list(chances)].sum() == counts.sum()
        expected = np.array(list(chances.values())) * counts.sum()
        assert stats.chisquare(counts[list(chances)], expected).pvalue > 1e-4
        weights = np.array([(len(chances) * chances[id_]) ** -0.7 for id_ in batches[0].action])
        np.testing.assert_allclose(batches[0].weight, weights / weights.max(), rtol=1e-4)
        old = batches[0][:20]


def test_rows_and_sequences_are_uniform_over_envs_that_hold_unequal_numbers():
    buffer = buffer_for(1, 1, 0, SLOTS)
    stored, reference = filled(buffer, 6, [25], 1)
    live = reference.live()
    assert len({len(rows) for rows in reference.rows}) > 1
    for ids, wanted in (
        (buffer.sample(stored, KEY(), 30_000).action, list(live)),
        (
            buffer.sample_sequences(stored, KEY(), 30_000, 3).action.tolist()[0],
            [i for i in live if live[i][2:]],
        ),
    ):
        assert stats.chisquare(np.bincount(ids, minlength=100)[wanted]).pvalue > 1e-3


@settings(max_examples=40)
@given(SEEDS)
def test_as_steps_gives_each_observation_a_row(seed):
    stream = jax.tree.map(lambda leaf: leaf[seed % 3 :][:9], random_stream(seed, 11, 1))
    steps = jax.device_get(replay.as_steps(stream))
    has_action = np.pad(steps.valid[1:] & ~steps.is_last[:-1], ((0, 1), (0, 0)))
    leaves, structure = jax.tree.flatten(stream)
    for env in range(COUNT):
        # Of obs, action, reward, is_first, is_last, is_terminal and has_action.
        rows, last, is_cut = [], None, False
        for t in range(9):
            step = structure.unflatten([leaf[t, env] for leaf in leaves])
            if step.valid and not step.fault:
                if step.first or is_cut or (rows and advance(last, step) < 1):
                    if rows:
                        rows[-1][4] = True
                    rows.append([step.obs, 0, 0, True, False, False, False])
                if rows:
                    rows[-1][1], rows[-1][6] = step.action, True
                rows.append([step.next_obs, 0, step.reward, False, False, step.terminated, False])
                last, is_cut = step, False
            if step.fault or step.terminated or step.truncated:
                is_cut = True
                if rows:
                    rows[-1][4] = True
        assert steps.valid[:, env].tolist() == [True] * len(rows) + [False] * (18 - len(rows))
        for at, leaf in enumerate([*jax.tree.leaves(steps)[:-1], has_action]):
            np.testing.assert_array_equal(leaf[len(rows) :, env], 0)
            if rows:
                np.testing.assert_array_equal(leaf[: len(rows), env], [row[at] for row in rows])


def fingerprints(steps):
    """Each column's fields as bytes."""
    leaves = [np.asarray(leaf).swapaxes(0, 1) for leaf in jax.tree.leaves(steps)]
    return [b"".join(leaf.tobytes() for leaf in column) for column in zip(*leaves, strict=True)]


def assert_steps_are_drawn(buffer, stored, reference, length, **options):
    """Every window of the model's rows is drawn, and no other, each as often as it occurs."""
    windows = []
    for env in range(COUNT):
        rows = reference.observations(env)
        windows += [rows[at : at + length] for at in range(len(rows) - length + 1)]
    if not windows:
        with pytest.raises(jaxenvs.UsageError, match=f"holds no {length} observations"):
            buffer.sample_steps(stored, KEY(), 3000, length, **options)
        return None
    steps = jax.device_get(buffer.sample_steps(stored, KEY(), 3000, length, **options))
    assert steps.valid.all()
    assert ((steps.index < 0) == steps.is_last).all()
    columns = [jax.tree.map(lambda *rows: np.stack(rows), *window) for window in windows]
    wanted = fingerprints(jax.tree.map(lambda *each: np.stack(each, 1), *columns))
    drawn = fingerprints({name: getattr(steps, name) for name in windows[0][0]})
    assert set(drawn) == set(wanted)
    counts = np.array([(drawn.count(one), wanted.count(one)) for one in set(wanted)]).T
    assert (
        len(counts.T) == 1 or stats.chisquare(counts[0], counts[1] / len(wanted) * 3000)[1] > 1e-5
    )
    return steps


@settings(max_examples=15)
@given(seed=SEEDS, chunks=PLANS)
def test_steps_are_one_envs_observations_and_take_a_new_aux_unless_overwritten(seed, chunks):
    assert_steps_and_aux(3, 4, 0.5, SLOTS, seed, chunks)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(1, 1, 0, SLOTS), (3, 4, 0.5, SLOTS), (1, 1, 0, 5)])
@settings(max_examples=60)
@given(seed=SEEDS, chunks=PLANS)
def test_the_steps_of_many_more_streams(options, seed, chunks):
    assert_steps_and_aux(*options, seed, chunks)


def assert_steps_and_aux(depth, n_step, alpha, slots, seed, chunks):
    buffer, reference = buffer_for(depth, n_step, alpha, slots), Reference(slots, depth)
    stored, chunks = late(buffer.init(), (0, 2**32 - 9)[seed % 2]), [*chunks, 4]
    *earlier, last = chunks_of(random_stream(seed, sum(chunks), depth), chunks)
    for chunk in earlier:
        stored = buffer.add(stored, chunk)
        reference.add(chunk)
    steps = assert_steps_are_drawn(buffer, stored, reference, 4)
    if steps is None:
        return
    stored, steps = buffer.add(stored, last), steps[:, :6]
    reference.add(last)
    new = np.arange(48, dtype=np.int16).reshape(4, 6, 2) + 1000
    stored = buffer.update_aux(stored, steps.index, {"memory": new})
    latest = dict(zip(steps.action.ravel().tolist(), new.reshape(-1, 2), strict=True))
    for row in (row for rows in reference.rows for row in rows if int(row.step.action) in latest):
        row.step = row.step.replace(aux={"memory": latest[int(row.step.action)]})
    assert_steps_are_drawn(buffer, stored, reference, 4)


def drawn_once(buffer, stored):
    return distinct(jax.device_get(buffer.sample(stored, KEY(), 1500)))


def counting_losses(fn, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fn(*args)
    return result, sum(
        int(re.match(r"(\d+) transitions do not fit", str(one.message))[1]) for one in caught
    )


def assert_holds(buffer, stored, reference, lost, may_split):
    """The buffer has all the model's rows but `lost`. A split only shortens a row's n steps."""
    live = reference.live()
    assert buffer.size(stored) == len(live) - lost
    if len(live) == lost:
        return None
    batch, expected = drawn_once(buffer, stored), []
    assert len(batch.action) == len(live) - lost
    for id_, last in zip(batch.action.tolist(), batch.info["id"].tolist(), strict=True):
        reach = [int(row.step.action) for row in live[id_]].index(last) + 1
        expected.append(reference.n_steps(live[id_], min(reach, 4) if may_split else 4))
    assert_rows(batch, expected)
    return batch


@settings(max_examples=8)
@given(seed=SEEDS, chunks=st.sampled_from([[4], [25], [25, 4]]))
def test_a_checkpoint_gives_the_same_state_and_its_rows_move_to_other_envs(seed, chunks):
    assert_checkpoint_moves((60, 2), seed, chunks)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(60, 2), (40, COUNT), (7, COUNT), (9, 2), (6, 8), (30, 1)])
@settings(max_examples=25)
@given(seed=SEEDS, chunks=PLANS)
def test_a_checkpoint_moves_to_any_size(size, seed, chunks):
    assert_checkpoint_moves(size, seed, chunks)


def assert_checkpoint_moves(size, seed, chunks):
    buffer, other = buffer_for(3, 4, 0.5, SLOTS), buffer_for(3, 4, 0.5, *size)
    stored, reference = buffer.init(), Reference(SLOTS, 3)
    for chunk in chunks_of(random_stream(seed, sum(chunks), 3), chunks):
        stored = buffer.add(stored, chunk)
        reference.add(chunk)
    if live := reference.live():
        batch = buffer.sample(stored, KEY(), 1500)
        stored = buffer.update_priorities(stored, batch.index, (1 + batch.action % 2) ** 2)
    saved = buffer.state_dict(stored)
    chex.assert_trees_all_equal(buffer.load_state_dict(saved), stored)

    moved, lost = counting_losses(other.load_state_dict, saved)
    is_roomy = size[0] >= 40
    assert not (lost and is_roomy)
    batch = assert_holds(other, moved, reference, lost, may_split=not is_roomy)
    if batch is not None:  # The priorities came along.
        masses = 1 + batch.action % 2
        np.testing.assert_allclose(batch.weight, (masses / masses.min()) ** -0.4, rtol=1e-5)
        kept = set(batch.action.tolist())
        assert size[1] != COUNT or all(
            int(row.step.action) in kept for i in kept for row in live[i]
        )


@settings(max_examples=12)
@given(seed=SEEDS)
def test_extend_deals_whole_episodes_to_any_number_of_envs(seed):
    assert_extends((60, 2), seed, 9)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(300, 2), (150, 8), (7, COUNT), (9, 2), (30, 1), (2, 8)])
@settings(max_examples=25)
@given(seed=SEEDS)
def test_extend_keeps_what_fits_and_counts_the_rest(size, seed):
    assert_extends(size, seed, 25)


def assert_extends(size, seed, steps):
    buffer, reference = buffer_for(3, 4, 0.5, *size), Reference(10**6, 3)
    data = random_stream(seed, steps, 3)
    reference.add(data)
    stored, lost = counting_losses(buffer.extend, buffer.init(), data)
    assert not (lost and size[0] >= 60)
    assert_holds(buffer, stored, reference, lost, may_split=size[0] < 60)


@pytest.mark.slow
@settings(max_examples=30)
@given(seed=SEEDS, chunks=PLANS)
def test_every_draw_is_scaled_by_its_statistics_and_each_reward_is_clipped_alone(seed, chunks):
    buffer, reference = normalized_buffer(), Reference(SLOTS, 3)
    mean = np.arange(1, 7, dtype=np.float32).reshape(3, 2)  # Powers of two keep it all exact.
    given = wrappers.Statistics(
        wrappers.Moments(mean, np.full((3, 2), 4.0), 9.0), wrappers.Moments(0.0, 16.0, 9.0)
    )
    stored = buffer.init()
    for chunk in chunks_of(random_stream(seed, sum(chunks), 3), chunks):
        raw = {"raw_obs": chunk.obs, "next_raw_obs": chunk.next_obs, "raw_reward": chunk.reward}
        stale = {name: getattr(chunk, name) + 7 for name in ("obs", "next_obs", "reward")}
        stored = buffer.add(stored, chunk.replace(**raw, **stale))
        reference.add(chunk)
    for row in (row for rows in reference.rows for row in rows):
        step = row.step
        scaled = {name: ((getattr(step, name) - mean) / 2).clip(-2, 2) for name in OBS}
        row.step = step.replace(**scaled, reward=min(step.reward / 4, np.float32(1)))
    if live := reference.live():
        batch = distinct(jax.device_get(buffer.sample(stored, KEY(), 1500, stats=given)))
        assert_rows(batch, [reference.n_steps(live[id_], 4) for id_ in sorted(live)])
        chunk = buffer.sample_sequences(stored, KEY(), 1500, 2, within_episode=True, stats=given)
        chunk = jax.device_get(chunk)
        batch = distinct(chunk[0])
        assert_rows(batch, [reference.n_steps(live[id_], 1) for id_ in sorted(live)])
        assert not chunk.obs[~chunk.valid].any()
    assert_steps_are_drawn(buffer, stored, reference, 4, stats=given)


@functools.cache
def normalized_buffer():
    envs = jaxenvs.make_vec(Blank(depth=3), COUNT)
    envs = wrappers.NormalizeObservation(envs, epsilon=0, clip=2)
    envs = wrappers.NormalizeReward(envs, epsilon=0, clip=1)
    options = {"info_keys": ["id"], "aux_example": AUX, "stacked_frames": 3, "gamma": GAMMA}
    return replay.Buffer(envs, COUNT * SLOTS, n_step=4, **options)
