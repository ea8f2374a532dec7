"""Snapshots and checkpoints of running games."""

import lzma

import ale_py
import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization, traverse_util
from gymnasium.spaces import Box, Discrete

import jaxenvs
from jaxenvs import Fault, wrappers
from jaxenvs.adapters.atari import backend, console
from tests.adapters.atari.games import every_game
from tests.adapters.atari.test_from_ale import KEY, play, random_actions
from tests.adapters.host.direct import Direct
from tests.releases.stored import FIXTURES
from tests.tiers import slow

OPTIONS = {"episodic_life": True, "ram_info": True, "img_height": 42, "img_width": 42}
ACTIONS = np.random.default_rng(0).integers(4, size=(60, 1), dtype=np.int32).repeat(2, axis=1)


def breakouts(**options):
    return jaxenvs.make_vec("ALE/Breakout-v5", 2, **OPTIONS | options)


@pytest.fixture(scope="module")
def envs():
    with breakouts() as envs:
        yield envs


def midgame(envs):
    return play(envs, envs.reset(KEY)[0], ACTIONS)[0]


def column(steps, env):
    return jax.tree.map(lambda leaf: leaf[:, env], steps)


# ALE's own state would not do for the quick games here and below: the console's module says why.
@every_game(quick=[("qbert",)])
def test_each_of_a_games_first_frames_can_be_saved(game):
    source, copy, actions = console.load(game), console.load(game), np.arange(18).tolist()
    saved, later = np.zeros((2, source.saved_bytes), np.uint8)

    def frames(one, actions):
        return [(one.act(x, 1.0), one.screen.tobytes(), bytes(one.ale.getRAM())) for x in actions]

    source.reset()
    never_saved = frames(source, actions)
    source.save(later)
    source.reset(afresh=True)
    for t in range(12):
        source.save(saved)
        copy.restore(later)
        copy.act(console.FIRE, 1.0)
        copy.restore(saved)
        assert frames(copy, actions[t:]) == never_saved[t:], t
        assert frames(source, [actions[t]]) == [never_saved[t]], t


@every_game(quick=[("yars_revenge",), ("miniature_golf",)])
def test_a_restored_game_goes_on_exactly_in_another_slot_and_process(game, monkeypatch):
    def make(count, workers):
        monkeypatch.setattr(backend, "_count_workers", lambda *_: workers)
        return Direct(game, count, backend="ale", ram_info=True, frameskip=3, grayscale=False)

    def seen(results, row):
        flags = results.reward, results.terminated, results.truncated
        arrays = results.obs, *flags, *(results.info[key] for key in results.info)
        return b"".join(one[row].tobytes() for one in arrays)

    with make(2, workers=0) as here, make(1, workers=1) as there:
        rng, source = np.random.default_rng(0), np.array([True, False])
        actions = random_actions(there.envs, 80).repeat(3)  # Held, so that the player gets about.
        at_limit = np.arange(len(actions)) == 180
        here.reset()
        steps = zip(actions, at_limit, strict=True)
        never_saved = [seen(here.step(action, source, last), 0) for action, last in steps]

        here.reset()
        there.reset(seed=1)
        archive = []
        for t, action in enumerate(actions):
            if t % 5 == 0:
                archive.append({name: x[[0, 0]] for name, x in here.pool.snapshot().items()})
                # First another moment, so that nothing of the right one is left in the consoles.
                for saved in (archive[rng.integers(len(archive))], archive[-1]):
                    here.step(active=~source), there.step()
                    here.pool.restore(saved, ~source)
                    there.pool.restore(saved, source[:1])
                np.testing.assert_array_equal(here.pool.render(1), here.pool.render(0))
            near, far = (one.step(action, at_limit=at_limit[t]) for one in (here, there))
            copies = seen(near, 0), seen(near, 1), seen(far, 0)
            assert [one == never_saved[t] for one in copies] == [True] * 3, t


@pytest.mark.parametrize("compile_it", [slow(lambda fn: fn), jax.jit], ids=["eager", "jit"])
def test_a_copy_has_its_sources_chance_stack_lives_and_totals(envs, compile_it):
    def branch(state, action):
        state, ts = envs.step(state, action)
        snapshot = envs.snapshot(state)
        later, _ = envs.step(state, action)  # Nothing but the program's order puts this second.
        return ts, *envs.restore(later, jaxenvs.take(snapshot, [1, 1]))

    before, state, ts = compile_it(branch)(midgame(envs), ACTIONS[0])
    assert (ts.first.all(), ts.valid.any(), ts.fault.any()) == (True, False, False)
    assert (before.obs[0] != before.obs[1]).any()
    assert (ts.obs == before.obs[1:]).all()
    assert not before.first.any()
    np.testing.assert_equal(ts.reset_info.to_list(), before.info.to_list()[1:] * 2)
    _, copies = play(envs, state, ACTIONS)

    _, steps = play(envs, envs.step(midgame(envs), ACTIONS[0])[0], ACTIONS)
    assert steps.terminated[:, 1].any()
    assert not steps.episode_done[:, 1].any()
    for env in (0, 1):
        chex.assert_trees_all_equal(column(copies, env), column(steps, 1))


def test_a_key_gives_each_copy_its_own_chance_and_a_mask_spares_the_rest(envs):
    state = midgame(envs)
    copies = jaxenvs.take(envs.snapshot(state), [0, 0])
    state, untouched = play(envs, state, ACTIONS)
    state, steps = play(envs, envs.restore(state, copies, key=KEY)[0], ACTIONS)
    assert (steps.obs[:, 0] != steps.obs[:, 1]).any()
    _, again = play(envs, envs.restore(state, copies, key=KEY)[0], ACTIONS)
    np.testing.assert_array_equal(again.obs[:10], steps.obs[:10])

    state, ts = envs.restore(midgame(envs), copies, np.array([True, False]))
    assert ts.first[0]
    chex.assert_trees_all_equal(play(envs, state, ACTIONS)[1], untouched)


def test_later_games_come_from_the_seed_of_the_env_that_was_replaced(envs):
    def idle_starts(state):
        starts = []
        for _ in range(5):
            state, ts = envs.reset_where(state, np.ones(2, bool))
            starts.append(ts.info["episode_frame_number"].tolist())
        return starts

    own, state = idle_starts(envs.reset(KEY)[0]), envs.reset(KEY)[0]
    assert idle_starts(envs.restore(state, jaxenvs.take(envs.snapshot(state), [0, 0]))[0]) == own
    assert any(first != second for first, second in own)


def test_a_damaged_row_never_reaches_the_emulator(envs):
    state = midgame(envs)
    snapshot = envs.snapshot(state)
    data = snapshot.env.data
    for place in (0, 70, 5000, data.shape[1] - 10):
        damaged = snapshot.replace(env=snapshot.env.replace(data=data.at[1, place].add(1)))
        with pytest.raises(jaxenvs.UsageError, match=r"row for env 1 .* is damaged"):
            envs.restore(state, damaged)
    with pytest.raises(jaxenvs.UsageError, match=r"snapshot.env.data.*shape"):
        envs.restore(state, snapshot.replace(env=snapshot.env.replace(data=data[:, :-3])))
    with pytest.raises(jaxenvs.UsageError, match="does not fit this batch"):
        envs.restore(state, snapshot.replace(env=(snapshot.env,)))  # As a mixed batch's is.
    state, ts = jax.jit(envs.restore)(state, damaged)
    assert ts.fault.tolist() == [0, Fault.BAD_SNAPSHOT]
    _, steps = play(envs, state, ACTIONS)
    np.testing.assert_array_equal(steps.obs, play(envs, midgame(envs), ACTIONS)[1].obs)


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    ("game", "options", "message", "can_be_meant"),
    [
        ("ALE/Pong-v5", {}, "is of breakout .* takes pong", False),
        slow("ALE/Breakout-v5", {"mode": 4}, "mode=None.* takes .*mode=4", False),
        slow("ALE/Breakout-v5", {"stack_num": 2}, r"\(4, 42, 42\).* takes .*\(2, 42", False),
        slow("ALE/Breakout-v5", {"ram_info": False}, "ram_info=True.* takes .*=False", False),
        ("ALE/Breakout-v5", {"frameskip": 2}, "frameskip was 4, and is here 2", True),
    ],
)
def test_a_snapshot_of_another_game_or_options_is_refused(
    envs, game, options, message, can_be_meant
):
    snapshot = envs.snapshot(midgame(envs))
    with jaxenvs.make_vec(game, 2, **OPTIONS | options) as other:
        state, _ = other.reset(KEY)
        with pytest.raises(jaxenvs.UsageError, match=message) as refusal:
            other.restore(state, snapshot)
        assert ("strict=False" in str(refusal.value)) == can_be_meant
        if can_be_meant:
            assert (other.restore(state, snapshot, strict=False)[1].obs == snapshot.obs).all()
        else:
            with pytest.raises(jaxenvs.UsageError, match=message):
                other.restore(state, snapshot, strict=False)


@pytest.mark.usefixtures("in_this_process")
def test_the_same_game_and_options_in_other_words_are_the_same(envs):
    state, ts = envs.step(midgame(envs), ACTIONS[0])
    saved, snapshot = envs.state_dict(state, ts), envs.snapshot(state)
    _, expected = envs.step(state, ACTIONS[0])
    spelt = {"mode": 0, "difficulty": 0, "frameskip": 4, "num_threads": 1, "life_loss_info": True}
    with breakouts(**spelt, episodic_life=False) as other:
        state, _ = other.load_state_dict(saved)
        chex.assert_trees_all_equal(other.step(state, ACTIONS[0])[1], expected)
    with jaxenvs.make_vec("breakout", 2, backend="ale", **OPTIONS, **spelt) as other:
        assert (other.restore(other.reset(KEY)[0], snapshot)[1].obs == ts.obs).all()


@pytest.mark.parametrize("given", ["shuffled", "sorted", "half", "old", "stepped"])
def test_a_checkpoint_shows_each_env_in_its_own_row_whatever_time_step_it_was_given(envs, given):
    state, old = envs.step(midgame(envs), ACTIONS[0])
    state = envs.send(state, ACTIONS[0], np.array([1, 0]))
    for size in [1, 1] if given == "half" else [2]:
        state, ts, env_ids = envs.recv(state, size)
    if given in ("old", "stepped"):
        state, ts = envs.step(state, ACTIONS[0])
    ts = jaxenvs.take(ts, env_ids.argsort()) if given == "sorted" else old if given == "old" else ts
    saved, now = envs.state_dict(state, ts), envs.snapshot(state)
    assert (now.obs[0] != now.obs[1]).any()
    _, steps = play(envs, state, ACTIONS)

    state, loaded = envs.load_state_dict(saved)
    assert (loaded.obs == now.obs).all()
    assert (loaded.episode_length == now.episode_length).all()
    assert not loaded.first.any()
    if given == "stepped":
        chex.assert_trees_all_equal(loaded, ts)
    chex.assert_trees_all_equal(play(envs, state, ACTIONS)[1], steps)


def test_a_snapshot_needs_the_live_state_and_a_whole_restore_does_not(envs):
    old = midgame(envs)
    snapshot = envs.snapshot(old)
    _, steps = play(envs, old, ACTIONS[:5])
    with pytest.raises(jax.errors.JaxRuntimeError, match="stale"):
        jax.block_until_ready(envs.snapshot(old))
    state, again = play(envs, envs.restore(old, snapshot)[0], ACTIONS[:5])
    chex.assert_trees_all_equal(again, steps)

    state = envs.send(state, ACTIONS[0], np.arange(2))
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"snapshot.*in flight|in flight.*snapshot"
    ):
        jax.block_until_ready(envs.snapshot(state))


@pytest.mark.slow
def test_an_ended_game_stays_ended_or_starts_anew(envs):
    with breakouts(autoreset=False) as stopping:
        state = midgame(stopping)
        snapshot = stopping.snapshot(state)
        assert snapshot.ended.all()
        state, _ = stopping.restore(stopping.reset(KEY)[0], snapshot)
        assert not stopping.step(state, ACTIONS[0])[1].valid.any()
    _, ts = envs.restore(midgame(envs), snapshot)
    assert (ts.reset_info["lives"].tolist(), ts.episode_length.tolist()) == ([5, 5], [0, 0])


def wrapped():
    envs = breakouts(max_episode_steps=45)
    return wrappers.NormalizeReward(wrappers.StickyAction(envs))


def mixed():
    return jaxenvs.make_vec(["ALE/Pong-v5", "ALE/Carnival-v5"], 1, max_episode_steps=45)


class Screen(jaxenvs.Env):
    observation_space = Box(0, 255, (4, 128), np.uint8)
    action_space = Discrete(4)

    def reset(self, key):
        return self.step(jax.random.bits(key, (4, 128), np.uint8), jnp.int32(0))

    def step(self, state, action):
        return state + action.astype(np.uint8), jaxenvs.TimeStep(state)


def with_a_native_env():
    options = [{}, {"obs_type": "ram"}]
    return jaxenvs.make_vec([Screen(), "ALE/Pong-v5"], 1, env_kwargs=options, max_episode_steps=45)


@pytest.mark.parametrize("make", [wrapped, slow(mixed), slow(with_a_native_env)])
def test_a_checkpoint_and_a_snapshot_go_on_exactly_in_new_processes(make):
    with make() as envs, make() as later:
        state, ts = envs.step(midgame(envs), ACTIONS[0])
        stored = serialization.msgpack_serialize(envs.state_dict(state, ts))
        snapshot = envs.snapshot(state)
        state, steps = play(envs, state, ACTIONS)
        assert steps.truncated.any(axis=0).all()

        loaded, loaded_ts = later.load_state_dict(serialization.msgpack_restore(stored))
        chex.assert_trees_all_equal(loaded_ts, ts)
        loaded, resumed = play(later, loaded, ACTIONS)
        chex.assert_trees_all_equal(resumed, steps)
        chex.assert_trees_all_equal(later.state_dict(loaded, ts), envs.state_dict(state, ts))

        _, copies = play(later, later.restore(loaded, snapshot)[0], ACTIONS)
        np.testing.assert_array_equal(copies.obs[:20], steps.obs[:20])


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: wrappers.FrameStack(wrapped(), 2), mixed])
def test_a_checkpoint_after_recv_goes_on_exactly_under_wrappers_and_in_a_mix(make):
    with make() as envs:
        state, ts, _ = envs.recv(envs.send(midgame(envs), ACTIONS[0], np.array([1, 0])), 2)
        saved = envs.state_dict(state, ts)
        _, steps = play(envs, state, ACTIONS)
        state, loaded = envs.load_state_dict(saved)
        np.testing.assert_array_equal(loaded.obs, ts.obs[::-1])
        chex.assert_trees_all_equal(play(envs, state, ACTIONS)[1], steps)


@pytest.mark.slow
def test_vmapped_runs_are_saved_and_restored_each_by_itself():
    with breakouts(runs=2, max_episode_steps=45) as envs:

        def advance(state):
            return jax.lax.scan(envs.step, state, ACTIONS)

        def detour(state):
            snapshot = envs.snapshot(state)
            return envs.restore(advance(state)[0], snapshot)[0]

        advance_all = jax.jit(jax.vmap(advance))
        state, steps = advance_all(jax.vmap(envs.reset)(jax.random.split(KEY))[0])
        saved = envs.state_dict(state, jax.tree.map(lambda leaf: leaf[:, -1], steps))
        _, steps = advance_all(state)
        assert (steps.obs[0] != steps.obs[1]).any()
        chex.assert_trees_all_equal(advance_all(envs.load_state_dict(saved)[0])[1], steps)
        _, copies = advance_all(jax.jit(jax.vmap(detour))(envs.load_state_dict(saved)[0]))
        np.testing.assert_array_equal(copies.obs[:, :20], steps.obs[:, :20])


def test_a_stored_checkpoint_still_resumes(envs):
    data = lzma.decompress((FIXTURES / "atari-v3.msgpack.xz").read_bytes())
    stored = serialization.msgpack_restore(data)
    state, _ = envs.load_state_dict(stored["checkpoint"])
    _, steps = play(envs, state, ACTIONS.repeat(3, axis=0))
    assert steps.episode_done.any()
    np.testing.assert_array_equal(steps.next_obs[:, :, -1], stored["frames"])


def assert_only_restarts(envs, saved, message):
    with pytest.raises(jaxenvs.UsageError, match=f"{message}.*restart_episodes=True"):
        envs.load_state_dict(saved)
    assert envs.load_state_dict(saved, restart_episodes=True)[1].info["lives"].tolist() == [5, 5]


def test_a_damaged_checkpoint_loads_only_with_new_games(envs):
    saved = envs.state_dict(*envs.step(midgame(envs), ACTIONS[0]))
    arrays = traverse_util.flatten_dict(saved)
    max(arrays.values(), key=np.size)[0, 100] += 1
    assert_only_restarts(envs, saved, "are damaged")


@pytest.mark.slow
def test_a_checkpoint_of_another_ale_py_loads_only_with_new_games(envs, monkeypatch):
    saved = envs.state_dict(*envs.reset(KEY))
    monkeypatch.setattr(ale_py, "__version__", "0.13.0")
    monkeypatch.setattr(backend, "ALE_PY", "0.13.0")
    with breakouts() as newer:
        assert_only_restarts(newer, saved, "version of the emulator")


def test_a_checkpoint_that_cannot_hold_the_games_says_so(envs):
    state, ts = envs.reset(KEY)
    in_flight = envs.send(state, ACTIONS[0], np.arange(2))
    for given, cause in ((in_flight, "in flight"), (state, "stale")):
        with pytest.warns(jaxenvs.EnvWarning, match=f"only with restart_episodes=True.*{cause}"):
            saved = envs.state_dict(given, ts)
    assert_only_restarts(envs, saved, "not in the checkpoint")
