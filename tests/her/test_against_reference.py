"""The buffer and `relabel`, held against a plain-Python buffer and against Stable-Baselines3."""

import collections
import functools
import types

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxenvs
from jaxenvs import her
from jaxenvs.replay import Sample
from tests.her.goal_fakes import KEYS, NO_GOAL, Line, assert_same, goals_by_row, transitions
from tests.tiers import slow

STRATEGIES = ["future", "final", "episode"]
NUM_ENVS, SLOTS, CHUNKS = 3, 6, (1, 4, 15)


class Reference:
    """Keeps each env's latest `(episode, id)` pairs."""

    def __init__(self, slots):
        self.rows = [collections.deque(maxlen=slots) for _ in range(NUM_ENVS)]
        self.episode, self.last = [0] * NUM_ENVS, [(0, 0)] * NUM_ENVS

    def add(self, traj):
        for row in np.ndindex(traj.valid.shape):
            env = row[-1]
            if traj.valid[row] and not traj.fault[row]:
                start, end = (obs["achieved_goal"][row] for obs in (traj.obs, traj.next_obs))
                place, length = self.last[env]
                follows = abs(start - place) < 0.01 and traj.episode_length[row] == length + 1
                self.episode[env] += int(traj.first[row] or not follows)
                self.rows[env].append((self.episode[env], end))
                self.last[env] = end, traj.episode_length[row]
            is_done = traj.valid[row] and (traj.terminated[row] or traj.truncated[row])
            self.episode[env] += int(is_done or traj.fault[row])

    def allowed(self, strategy):
        allowed = {}
        for rows in self.rows:
            for episode, own in rows:
                ids = [other for its_episode, other in rows if its_episode == episode]
                start = {"future": ids.index(own), "final": -1, "episode": 0}[strategy]
                allowed[own] = set(ids[start:])
        return allowed


def random_stream(seed, steps):
    """Episodes of random lengths, with pauses, faults, gaps, rounding and unannounced resets."""
    rng, shape = np.random.default_rng(seed), (steps, NUM_ENVS)

    def chance(*choices):
        return rng.random(shape) < rng.choice(choices, NUM_ENVS)

    return transitions(
        ids=1 + np.arange(steps * NUM_ENVS).reshape(shape),
        first=chance(0, 0.1, 0.3),
        terminated=chance(0, 0, 0.2, 1),
        truncated=chance(0, 0, 0.1),
        valid=~chance(0, 0.3, 0.9),
        fault=chance(0, 0.2),
        skipped=chance(0, 0.2),
        moved=chance(0, 0.2) * rng.choice([0.5, 4e-6], shape),
    )


def assert_rows_are_right(batch, stream, is_drawn=True):
    """Each row is the stored one, but for its goal and what follows from that."""
    batch = jax.device_get(batch)
    achieved, goal = (batch.next_obs[key] for key in KEYS[1:])
    index = np.unravel_index(achieved.astype(int) - 1, stream.valid.shape)
    stored = jax.tree.map(lambda leaf: leaf[index], stream)
    assert ((goal != NO_GOAL) == batch.relabeled).all()
    expected = stored.replace(
        obs={**stored.obs, "desired_goal": goal},
        next_obs={**stored.next_obs, "desired_goal": goal},
        reward=stored.reward + (achieved == goal),
        terminated=np.where(batch.relabeled, achieved == goal, stored.terminated),
        relabeled=batch.relabeled,
    )
    if is_drawn:
        discount = np.where(expected.terminated, 0, np.float32(0.99))
        expected = Sample(**vars(expected), discount=discount, weight=np.ones_like(discount))
    assert_same(batch, expected)


@functools.cache
def envs():
    return jaxenvs.make_vec(Line(), NUM_ENVS)


@functools.cache
def buffer_for(strategy):
    return her.Buffer(envs(), NUM_ENVS * SLOTS, strategy)


@settings(max_examples=80)
@given(st.integers(0, 2**31), st.lists(st.sampled_from(CHUNKS), min_size=1, max_size=7))
def test_the_buffer_gives_exactly_the_allowed_goals(seed, chunks):
    stream, reference = random_stream(seed, sum(chunks)), Reference(SLOTS)
    stored = buffer_for("future").init()
    # Start just short of the wrap of the 32-bit row count.
    late = np.full(NUM_ENVS, 2**32 - 1 - seed % 20, np.uint32)
    cursor = stored.episodes.cursor.replace(clock=jax.numpy.asarray(late))
    stored = stored.replace(episodes=stored.episodes.replace(cursor=cursor))
    for end, length in zip(np.cumsum(chunks), chunks, strict=True):
        rows = end - 1 if length == 1 else slice(end - length, end)
        chunk = jax.tree.map(lambda leaf, rows=rows: leaf[rows], stream)
        stored = buffer_for("future").add(stored, chunk)
        reference.add(chunk)
    for strategy in STRATEGIES:
        buffer, allowed = buffer_for(strategy), reference.allowed(strategy)
        batch = buffer.sample(stored, jax.random.key(seed), 4_000)
        assert goals_by_row(batch) == allowed
        assert buffer.size(stored) == len(allowed)
        assert (np.asarray(batch.valid) == bool(allowed)).all()
        if allowed:
            assert_rows_are_right(batch, stream)


@pytest.mark.parametrize("strategy", ["future", slow("final"), slow("episode")])
def test_relabel_gives_exactly_the_allowed_goals(strategy):
    run = jax.jit(jax.vmap(lambda s, key: her.relabel(envs(), s, key, strategy), (None, 0)))
    keys = jax.random.split(jax.random.key(0), 300)
    for seed in range(25):
        stream, reference = random_stream(seed, 12), Reference(12)
        reference.add(stream)
        relabeled = run(stream, keys)
        assert goals_by_row(relabeled) == reference.allowed(strategy)
        assert (np.asarray(relabeled.relabeled) == stream.valid & (stream.fault == 0)).all()
        assert_rows_are_right(relabeled, stream, is_drawn=False)


def pair_counts(achieved, desired):
    pairs = (np.asarray(goals).ravel().tolist() for goals in (achieved, desired))
    return collections.Counter(zip(*pairs, strict=True))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rows_and_goals_are_uniform_after_pauses_and_a_wrap(strategy):
    ids = 1 + np.arange(45).reshape(15, NUM_ENVS)
    stream = transitions(ids, first=ids % 7 == 0, valid=(ids % 3 > 0) | (ids < 8))
    buffer, reference = buffer_for(strategy), Reference(SLOTS)
    reference.add(stream)
    stored = buffer.add(buffer.init(), stream)
    batches = [buffer.sample(stored, jax.random.key(seed), 4_000) for seed in range(10)]
    batch = jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)
    assert stats.binomtest(int(batch.relabeled.sum()), 40_000, 0.8).pvalue > 1e-3
    counts = pair_counts(*(batch.next_obs[key][batch.relabeled] for key in KEYS[1:]))
    allowed = reference.allowed(strategy)
    chances = np.array([1 / len(allowed) / len(allowed[row]) for row, _ in counts])
    observed = np.array(list(counts.values()))
    assert stats.chisquare(observed, chances * observed.sum()).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_goals_are_distributed_as_in_stable_baselines3(strategy):
    from stable_baselines3 import HerReplayBuffer

    ids = 1 + np.arange(12).reshape(4, NUM_ENVS)
    ends = np.isin(ids, [1, 5, 10, 11, 12])  # Episodes of 1 and 3, of 2 and 2, and of 4.
    stream = transitions(ids, first=False, truncated=ends)
    buffer = buffer_for(strategy)
    stored = buffer.add(buffer.init(), stream)
    batches = [buffer.sample(stored, jax.random.key(seed), 4_000) for seed in range(5)]
    ours = sum(
        (pair_counts(*map(b.next_obs.get, KEYS[1:])) for b in batches), collections.Counter()
    )

    space = Dict({key: Box(-np.inf, np.inf, (1,)) for key in KEYS})
    env = types.SimpleNamespace(env_method=lambda _, goals, *args, indices: [np.zeros(len(goals))])
    peer = HerReplayBuffer(
        30, space, Discrete(2), env, "cpu", NUM_ENVS, goal_selection_strategy=strategy
    )
    for t in range(len(ids)):
        obs, next_obs = jax.tree.map(lambda x, t=t: x[t, :, None], (stream.obs, stream.next_obs))
        peer.add(obs, next_obs, stream.action[t], stream.reward[t], ends[t], [{}] * NUM_ENVS)
    np.random.seed(0)
    sampled = peer.sample(20_000).next_observations
    theirs = pair_counts(*(sampled[key].numpy() for key in KEYS[1:]))

    assert ours.keys() == theirs.keys()
    assert stats.chi2_contingency([[ours[pair], theirs[pair]] for pair in ours]).pvalue > 1e-3


@pytest.mark.parametrize("gamma", [slow(0), 0.6, slow(1)])
def test_geometric_goals_fall_off_by_gamma_within_the_episode(gamma):
    ids = 1 + np.arange(18).reshape(6, NUM_ENVS)
    stream, reference = transitions(ids, first=ids % 7 == 0), Reference(SLOTS)
    reference.add(stream)
    buffer = her.Buffer(envs(), NUM_ENVS * SLOTS, "geometric", 1, gamma=gamma)
    batch = buffer.sample(buffer.add(buffer.init(), stream), jax.random.key(0), 40_000)
    counts, chances = pair_counts(*map(batch.next_obs.get, KEYS[1:])), {}
    for row, goals in reference.allowed("future").items():
        masses = float(gamma) ** np.arange(len(goals))
        chances |= zip(
            [(row, goal) for goal in sorted(goals)], masses / masses.sum() / 18, strict=True
        )
    assert counts.keys() == {pair for pair in chances if chances[pair]}
    expected = [40_000 * chances[pair] for pair in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > 1e-3


def by_randint(key, step, length):
    return jax.random.randint(key, (), step, length)


def by_remainder(key, step, length):
    """It compiles in a fraction of the time."""
    return step + (jax.random.key_data(key)[0] >> 1).astype(np.int32) % (length - step)


def past_the_end(key, step, length):
    return np.uint32(2**32 - 1)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("future", by_remainder),
        pytest.param("future", by_randint, marks=pytest.mark.slow),
        pytest.param("final", past_the_end, marks=pytest.mark.slow),
    ],
)
def test_a_strategy_of_your_own_gets_each_rows_place_in_its_stored_episode(name, strategy):
    buffer = her.Buffer(envs(), NUM_ENVS * SLOTS, strategy)
    run = jax.jit(jax.vmap(lambda s, key: her.relabel(envs(), s, key, strategy), (None, 0)))
    for seed in range(10):
        stream, kept, whole = random_stream(seed, 15), Reference(SLOTS), Reference(15)
        kept.add(stream)
        whole.add(stream)
        batch = buffer.sample(buffer.add(buffer.init(), stream), jax.random.key(seed), 4_000)
        assert goals_by_row(batch) == kept.allowed(name)
        keys = jax.random.split(jax.random.key(seed), 300)
        assert goals_by_row(run(stream, keys)) == whole.allowed(name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": lambda key: 0}, "must take"),
        ({"strategy": "geometric", "gamma": 2}, "gamma must be"),
        ({"strategy": lambda key, step, length: 0.5}, "returns one integer"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused(options, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        her.Buffer(envs(), 30, **options)


def test_relabel_refuses_a_gamma_that_it_would_not_use():
    with pytest.raises(jaxenvs.UsageError, match="is for strategy="):
        her.relabel(envs(), random_stream(0, 2), jax.random.key(0), gamma=0.9)
