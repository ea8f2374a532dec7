"""Random mixes of restores, levels, pauses and endings, and what is stored of them."""

import copy
import functools
import itertools

import jax
import minari
import numpy as np
import pytest

import jaxenvs
from jaxenvs import her, replay, wrappers
from jaxenvs.adapters import MinariWriter, from_minari
from tests.episodes.ladder import LIMIT, Ladder, Slot, heights, legal, spend
from tests.tiers import slow

KEY, COUNT, STEPS = jax.random.key(0), 4, 40
OPTIONS = {
    "select": {"reset_strategy": "select"},
    "prefetch": {"reset_strategy": "prefetch"},
    "gather": {"reset_strategy": "gather", "autoreset": False},
    "mesh": {"mesh": jax.make_mesh((2,), ("envs",))},
}


@functools.cache
def starts():
    """For each env, the height and tag of its episodes. No other call may change them."""
    envs = jaxenvs.make_vec(Ladder(), COUNT, randomize=heights)
    (state, ts), rows = envs.reset(KEY), []
    for _ in range(4 * STEPS):
        rows.append(np.stack([ts.obs["desired_goal"], np.asarray(ts.obs["observation"])[:, 1]], -1))
        state, ts = envs.reset_where(state, np.ones(COUNT, bool))
    return np.stack(rows, 1).astype(int).tolist()


@functools.cache
def batch(name, stacked):
    envs = jaxenvs.make_vec(
        Ladder(), COUNT, randomize=heights, max_episode_steps=LIMIT, **OPTIONS[name]
    )
    return spend(wrappers.FrameStack(envs, 2) if stacked else envs)


def compare(ts, rows, stacked):
    ts = jax.device_get(ts)
    found = vars(ts) | {name: getattr(ts, name)["observation"] for name in ("obs", "next_obs")}
    found["height"] = ts.obs["desired_goal"].reshape(COUNT, -1)[:, -1]
    for name in rows[0]:
        is_cut = not stacked and name.endswith("obs")
        assert found[name].tolist() == [row[name][-1] if is_cut else row[name] for row in rows], (
            name
        )
    assert [bool(info) for info in ts.reset_info.to_list()] == ts.first.tolist()


def play(name, stacked, seed):
    """Check a random run call by call. Gives its transitions, and each env's pieces."""
    envs, rng = batch(name, stacked), np.random.default_rng(seed)
    slots = [Slot(own, envs.autoreset) for own in starts()]
    (state, ts), steps = envs.reset(KEY), []
    rows, saved = [slot.reset() for slot in slots], []
    while len(steps) < STEPS:
        compare(ts, rows, stacked)
        saved.append((envs.snapshot(state), [copy.copy(slot.episode) for slot in slots]))
        call, mask = (
            rng.choice(["reset", "level", "restore", *["step"] * 5]),
            rng.random(COUNT) < 0.4,
        )
        if call == "step":
            actions = [rng.choice(np.flatnonzero(legal(slot.episode.rung))) for slot in slots]
            before, mask, arguments = ts, ~mask | (rng.random() < 0.5), actions
            state, ts = envs.step(state, np.int32(actions), mask)
            steps.append(jax.device_get(jaxenvs.Transition.between(before, np.int32(actions), ts)))
        elif call == "restore":
            snapshot, episodes = saved[rng.integers(len(saved))]
            sources = rng.integers(COUNT, size=COUNT)
            arguments = [episodes[source] for source in sources]
            state, ts = envs.restore(state, jaxenvs.take(snapshot, sources), mask)
        else:
            arguments = rng.integers(6, 9, COUNT) if call == "level" else [None] * COUNT
            fields = {"height": arguments} if call == "level" else None
            (state, ts), call = envs.reset_where(state, mask, fields=fields), "reset"
        calls = zip(slots, mask, arguments, strict=True)
        rows = [getattr(slot, call)(value) if hit else slot.idle() for slot, hit, value in calls]
    traj = jax.tree.map(lambda *leaves: np.stack(leaves), *steps)
    return envs, traj, [[piece for piece in slot.pieces if piece] for slot in slots]


@pytest.mark.parametrize("name", ["prefetch", *map(slow, ["select", "gather", "mesh"])])
def test_a_batch_follows_the_model_and_replay_stops_at_every_cut(name):
    envs = batch(name, True)
    buffer = replay.Buffer(envs, 1024, n_step=3, gamma=0.5, aux_example=np.int32(0))
    for seed in range(3):
        _, traj, pieces = play(name, True, seed)
        ids = np.arange(STEPS * COUNT, dtype=np.int32).reshape(STEPS, COUNT)
        stored = buffer.add(buffer.init(), traj.replace(aux=ids))
        sample = jax.device_get(buffer.sample(stored, KEY, 4096))
        sample = sample[np.unique(sample.aux, return_index=True)[1]]
        assert sample.aux.tolist() == ids[traj.valid].tolist()
        np.testing.assert_equal(sample.obs, traj[traj.valid].obs)
        np.testing.assert_equal(sample.action_mask, traj[traj.valid].action_mask)
        for env in range(COUNT):
            own = sample[sample.aux % COUNT == env]
            spans = [piece[at : at + 3] for piece in pieces[env] for at in range(len(piece))]
            assert own.next_obs["achieved_goal"][:, -1].tolist() == [x[-1][0] for x in spans]
            assert own.next_action_mask.tolist() == [legal(x[-1][0] % 10).tolist() for x in spans]
            assert own.discount.tolist() == [0 if x[-1][2] else 0.5 ** len(x) for x in spans]
            sums = [sum(0.5**k * step[1] for k, step in enumerate(span)) for span in spans]
            assert own.reward.tolist() == sums


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_hindsight_and_datasets_stop_at_every_cut(seed, tmp_path, monkeypatch):
    envs, traj, pieces = play("select", False, seed)
    goals = np.asarray(her.relabel(envs, traj, KEY, "final").obs["desired_goal"])
    finals = [piece[-1][0] for own in pieces for piece in own for _ in piece]
    assert goals.T[traj.valid.T].tolist() == finals

    buffer = her.Buffer(envs, 1024, "final", relabel_ratio=1)
    sample = jax.device_get(buffer.sample(buffer.add(buffer.init(), traj), KEY, 4096))
    pairs = zip(traj.next_obs["achieved_goal"].T[traj.valid.T], finals, strict=True)
    found = zip(sample.next_obs["achieved_goal"], sample.obs["desired_goal"], strict=True)
    assert set(found) == set(pairs)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with MinariWriter("tests/ladder-v0", envs) as writer:
        for chunk in (traj[:7], traj[7:]):
            writer.add(chunk)
    recorded = [
        (episode.observations["achieved_goal"][1:].tolist(), bool(episode.terminations[-1]))
        for episode in minari.load_dataset("tests/ladder-v0")
    ]
    expected = [([x[0] for x in piece], piece[-1][2]) for piece in itertools.chain(*pieces)]
    assert sorted(recorded) == sorted(expected)
    loaded = jax.device_get(from_minari("tests/ladder-v0")[:, 0])
    for prefix in ("", "next_"):
        rungs = getattr(loaded, f"{prefix}obs")["observation"][:, :1].astype(np.int32)
        np.testing.assert_array_equal(getattr(loaded, f"{prefix}action_mask"), legal(rungs))
