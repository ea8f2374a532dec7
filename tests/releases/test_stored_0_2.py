"""What was stored with release 0.2 opens, and goes on with the same numbers."""

import json
import lzma
import pickle
import re
import shutil

import cv2
import jax
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from flax import serialization

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.adapters import MinariWriter
from jaxenvs.adapters.atari import console
from jaxenvs.adapters.atari.game import Game
from jaxenvs.adapters.atari.options import Options
from jaxenvs.adapters.atari.stepper import COUNTS
from tests.releases import make_scaled_rows_0_2 as scaled_rows
from tests.releases.make_fixtures import play
from tests.releases.make_fixtures_0_2 import USERS_OWN
from tests.releases.runs import NEXT_KEY, START_KEY, STEPS, make
from tests.releases.runs_0_2 import ATARI, DATASETS, RUNS, SPECS, run_of
from tests.releases.stored import (
    FIXTURES,
    assert_as_released,
    assert_close,
    assert_same,
    by_orbax,
    released,
    shapes_of,
    upgraded,
)

ON_HOST = ["gymnasium", "host_mixed", "host_runs", "in_flight", "atari"]
NATIVE = [name for name in RUNS if name not in ON_HOST]


@pytest.fixture(scope="module", autouse=True)
def _close_runs():
    yield
    for name in ON_HOST:
        run_of(name).envs.close()
    run_of.cache_clear()


def by_pickle(path):
    return pickle.loads(path.with_suffix(".pickle").read_bytes())


def by_flax(path, like):
    return serialization.from_bytes(like, path.with_suffix(".msgpack").read_bytes())


def raw_checkpoints(folder, name):
    """By pickle, by flax and by Orbax."""
    run, path = run_of(name), folder / name / "raw"
    like = (run.start() if run.envs.mesh else shapes_of(run.start)) | USERS_OWN
    return by_pickle(path), by_flax(path, like), upgraded(path.with_suffix(".orbax"), like)


def run_in(checkpoint):
    assert_same({name: checkpoint[name] for name in USERS_OWN}, USERS_OWN)
    return {name: part for name, part in checkpoint.items() if name not in USERS_OWN}


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.sample(7)
def test_a_raw_checkpoint_resumes(release_0_2, name):
    run = run_of(name)
    pickled, flaxed, restored = map(run_in, raw_checkpoints(release_0_2, name))
    assert_same(flaxed, pickled)
    assert_same(restored, pickled)
    raw = restored if run.envs.mesh else pickled
    if run.envs.is_learning:  # Its own scan needs the upgrade step, which adds the raw fields.
        raw = run.load(run.save(raw))
    assert_as_released(release_0_2, f"{name}/faults", run.faults(raw))
    assert_as_released(release_0_2, f"{name}/after", run.advance(raw, NEXT_KEY)[1])


@pytest.mark.parametrize("name", ON_HOST)
def test_a_raw_host_state_gives_its_statistics_and_cannot_step(release_0_2, name):
    run = run_of(name)
    for raw in map(run_in, raw_checkpoints(release_0_2, name)):
        state, _ = raw["envs"]
        assert_as_released(release_0_2, f"{name}/statistics", wrappers.statistics(state))
        assert_as_released(release_0_2, f"{name}/faults", run.faults(raw))
        if name in ("gymnasium", "atari"):
            with pytest.raises((jaxenvs.UsageError, jax.errors.JaxRuntimeError), match="stale"):
                jax.block_until_ready(run.envs.step(state, np.zeros(2, np.int32)))


def assert_goes_on(folder, name, loaded):
    run, (state, ts) = run_of(name), loaded["envs"]
    assert_as_released(folder, f"{name}/faults", run.faults(loaded))
    ours, theirs = run.advance(loaded, NEXT_KEY)[1], released(folder, f"{name}/after")
    if name == "atari":
        assert_as_released(folder, "atari/statistics", wrappers.statistics(state))
        steps = [
            jax.tree.unflatten(jax.tree.structure(ts._with_only(())), one) for one in (ours, theirs)
        ]
        assert_games_follow_from_the_same_seeds(run.envs, ts, *steps)
        by_chance = dict.fromkeys(("obs", "next_obs", "info", "reset_info"))
        ours, theirs = (
            (x.replace(**by_chance), dict(x.info.mask), dict(x.reset_info.mask)) for x in steps
        )
    assert_close(ours, theirs)


def assert_games_follow_from_the_same_seeds(envs, ts, ours, theirs):
    """A seed now gives other no-ops and sticky actions, so each release has its own reference.

    Release 0.2 ran ale-py's pool. If that gives its numbers, then the seeds are still its seeds.
    """
    seeds, policy = envs.envs._backend._session.envs._seeds.tolist(), jaxenvs.random_policy(envs)
    actions = np.array([policy(key, ts) for key in jax.random.split(NEXT_KEY, STEPS)])
    for env, seed in enumerate(seeds):
        for player, steps in ((by_ale_pys_pool, theirs), (by_todays_game, ours)):
            moments = player(seed, actions[steps.valid[:, env], env])
            stack, info = np.zeros(ts.obs.shape[1:], np.uint8), None
            for t, is_valid in enumerate([True, *steps.valid[:, env]], -1):
                if is_valid:
                    frame, info = next(moments)
                    stack = np.stack([*stack[1:], frame])
                if t >= 0:
                    shown = steps.info if is_valid else steps.reset_info
                    assert {key: shown[key][t, env] for key in COUNTS} == info
                    np.testing.assert_array_equal(steps.obs[t, env], stack)
                    np.testing.assert_array_equal(steps.next_obs[t, env], stack)


def by_ale_pys_pool(seed, actions):
    pool = AtariVectorEnv("breakout", 1, **ATARI | {"episodic_life": False})
    for obs, *_, info in [pool.reset(seed=seed), *map(pool.step, actions[:, None])]:
        yield obs[0, -1], {key: info[key][0] for key in COUNTS}


def by_todays_game(seed, actions):
    game = Game(console.load("breakout"), Options.from_keywords(ATARI), None)
    game.reset(seed)
    for action in [None, *actions]:
        if action is not None:
            game.step((game.actions[action], 1.0))
        ale, size = game.console.ale, (ATARI["img_width"], ATARI["img_height"])
        counts = ale.lives(), ale.getFrameNumber(), ale.getEpisodeFrameNumber()
        frame = cv2.resize(ale.getScreenGrayscale(), size, interpolation=cv2.INTER_AREA)
        yield frame, dict(zip(COUNTS, counts, strict=True))


@pytest.mark.parametrize("name", RUNS)
def test_a_state_dict_resumes(release_0_2, name):
    run, path = run_of(name), release_0_2 / name / "state_dict"
    saved = by_pickle(path)
    assert_same(by_flax(path, None), saved)
    assert_same(jax.device_get(by_orbax(path.with_suffix(".orbax"))), saved)
    loaded = run.load(saved)
    assert_goes_on(release_0_2, name, loaded)


def test_an_atari_state_dict_still_has_its_keywords_compared(release_0_2):
    saved = by_pickle(release_0_2 / "atari" / "state_dict")["envs"]
    with (
        jaxenvs.make_vec("ALE/Breakout-v5", 2, **ATARI | {"frameskip": 4}) as envs,
        pytest.raises(jaxenvs.UsageError, match=r"frameskip=3.*is now.*frameskip=4"),
    ):
        wrappers.NormalizeReward(envs).load_state_dict(saved, restart_episodes=True)


@pytest.fixture(scope="module")
def format_3():
    data = lzma.decompress((FIXTURES / "checkpoint-v3.msgpack.xz").read_bytes())
    return serialization.msgpack_restore(data)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_run_resumes_from_format_3(release_0_2, format_3, name):
    run = run_of(name)
    assert format_3[name]["envs"]["format_version"] == 3
    loaded = run.load(format_3[name])
    assert_goes_on(release_0_2, name, loaded)


def test_the_stored_residues_decide_the_final_returns(release_0_2):
    run = run_of("long_return")
    loaded = run.load(by_pickle(release_0_2 / "long_return" / "state_dict"))
    (_, ts), numbers = loaded["envs"], run.advance(loaded, NEXT_KEY)[1]
    steps = jax.tree.unflatten(jax.tree.structure(ts), numbers)
    assert sorted(steps.episode_return[steps.done].tolist()) == [-0.5, -0.5, 0.5, 0.5]


@pytest.mark.parametrize("name", RUNS)
def test_each_setting_of_a_state_dict_is_still_compared(release_0_2, name):
    """A setting that is renamed would otherwise be passed over in silence."""
    run, saved = run_of(name), by_pickle(release_0_2 / name / "state_dict")
    for part, own in saved.items():
        load = (run.envs if part == "envs" else run.buffer).load_state_dict
        settings = json.loads(own["settings"].tobytes())
        free = {"kind"} if part == "envs" else {"kind", "capacity", "num_envs"}
        for setting in settings.keys() - free:
            other = np.frombuffer(json.dumps(settings | {setting: "other"}).encode(), np.uint8)
            with pytest.raises(jaxenvs.UsageError, match=re.escape(f"{setting} was other, and")):
                load(own | {"settings": other})


@pytest.fixture(scope="module")
def scaled():
    data = (FIXTURES / "release-0.2" / "scaled-rows.pickle.xz").read_bytes()
    return pickle.loads(lzma.decompress(data))


@pytest.mark.parametrize("name", scaled_rows.BUFFERS)
@pytest.mark.sample(1)
def test_a_buffer_of_scaled_rows_opens_in_that_of_the_frozen_batch_alone(scaled, name):
    make_buffer, (raw, saved, drawn) = scaled_rows.BUFFERS[name], scaled[name]
    frozen = make_buffer(scaled_rows.batch(wrappers.statistics(scaled["start"][0])))
    for stored in (raw, frozen.load_state_dict(saved)):
        rows = frozen.sample(stored, scaled_rows.KEY, 8)
        assert_close((rows.obs, rows.reward, rows.next_obs), drawn)
    learning = make_buffer(scaled_rows.batch())
    for load in (lambda: learning.load_state_dict(saved, strict=False), lambda: learning.size(raw)):
        with pytest.raises(jaxenvs.UsageError, match="batch with its normalisers frozen"):
            load()


@pytest.mark.slow
def test_a_time_step_gets_its_exact_raw_observation_from_the_upgrade_step(scaled):
    envs, policy = scaled_rows.batch(), jaxenvs.random_policy(scaled_rows.batch())
    start = jaxenvs.rollout(envs, policy, envs.reset(scaled_rows.KEY), scaled_rows.KEY, 6)[0]
    loaded = envs.load_state_dict(envs.state_dict(*scaled["start"]))
    assert_close(loaded[1].raw_obs, start[1].raw_obs)
    after = jaxenvs.rollout(envs, policy, loaded, scaled_rows.KEY, 1)[1]
    assert_close(after._with_only(()), scaled["after"])
    buffer = scaled_rows.BUFFERS["replay"](envs)
    assert buffer.size(buffer.add(buffer.init(), after)) == 2
    with pytest.raises(jaxenvs.UsageError, match=r"envs\.load_state_dict\(envs\.state_dict"):
        buffer.add(buffer.init(), jaxenvs.rollout(envs, policy, scaled["start"], START_KEY, 1)[1])


def test_snapshots_trajectories_and_evaluations_keep_their_trees(release_0_2):
    path = release_0_2 / "records"
    records = by_pickle(path)
    # A snapshot of a batch with autoresets had None for `ended`.
    assert records["snapshot"].ended.tolist() == [False] * 4
    stored = records | {"snapshot": records["snapshot"].replace(ended=None)}
    for name, record in stored.items():
        assert_as_released(release_0_2, f"records/{name}", record)
    assert_same(by_flax(path, records), records)
    assert_same(by_orbax(path.with_suffix(".orbax"), stored), stored)
    assert_same(upgraded(path.with_suffix(".orbax"), records), records)
    assert records["evaluation"].by_task()["BitFlip-v0"].shape == (4,)
    assert list(records["trajectory"].info.to_list()[0][0]) == ["is_success"]


def test_a_snapshot_restores(release_0_2):
    run, snapshot = run_of("restored"), by_pickle(release_0_2 / "records")["snapshot"]
    pair = run.envs.restore(run.envs.reset(NEXT_KEY)[0], snapshot)
    assert jax.tree.structure(jax.eval_shape(run.envs.snapshot, pair[0])) == jax.tree.structure(
        snapshot
    )
    assert_as_released(release_0_2, "snapshot/after", run.advance({"envs": pair}, NEXT_KEY)[1])


def test_every_built_in_env_and_its_state_unpickle(release_0_2):
    for name, (env, *pair) in by_pickle(release_0_2 / "envs").items():
        assert_same(env, jaxenvs.make(name))
        like = jax.eval_shape(env.reset, jax.random.key(0))
        assert jax.tree.structure(tuple(pair)) == jax.tree.structure(like)


@pytest.mark.parametrize("name", SPECS)
def test_a_spec_builds_the_same_batch(release_0_2, name):
    text = (release_0_2 / "specs" / f"{name}.json").read_text()
    with jaxenvs.make_vec(jaxenvs.Spec.from_json(text)) as envs, SPECS[name]() as expected:
        assert envs.spec == expected.spec == by_pickle(release_0_2 / "specs" / name)
        assert envs.observation_space == expected.observation_space
        assert json.loads(envs.spec.to_json()) == json.loads(text)


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_loads_recovers_its_env_and_takes_more(release_0_2, name, tmp_path, monkeypatch):
    import minari

    shutil.copytree(release_0_2 / "datasets" / name, tmp_path / name)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset(name)
    assert_as_released(release_0_2, f"{name}/stored", jaxenvs.adapters.from_minari(name))
    with dataset.recover_environment() as env:
        assert_as_released(release_0_2, f"{name}/recovered", play(env))

    with make(**DATASETS[name][0]) as envs, MinariWriter(name, envs, append=True) as writer:
        policy = jaxenvs.random_policy(envs)
        writer.add(jaxenvs.rollout(envs, policy, envs.reset(START_KEY), NEXT_KEY, 3)[1])
    assert minari.load_dataset(name).total_steps == 24
