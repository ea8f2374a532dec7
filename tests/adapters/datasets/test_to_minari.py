import functools
import json
import tracemalloc

import gymnasium
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import jaxenvs
from jaxenvs import EnvWarning, UsageError
from jaxenvs.adapters import MinariWriter, from_minari
from jaxenvs.adapters.datasets.reader import read_info_dicts
from jaxenvs.core import spaces
from jaxenvs.wrappers import FrameStack
from tests.adapters.datasets.recordings import (
    ID,
    KEY,
    both_formats,
    counters,
    observations,
    part,
    record,
    run,
)
from tests.fakes import Counter


@both_formats
@pytest.mark.parametrize("cuts", [[slice(5)], [slice(1), slice(1, 1), slice(1, 4), 4], range(5)])
def test_episodes_join_across_chunks_and_tails_are_truncated(data_format, cuts):
    envs, traj = counters()
    dataset = record(envs, *(part(traj, cut) for cut in cuts), data_format=data_format)
    assert (dataset.total_episodes, dataset.total_steps) == (5, 10)
    for task, lengths in enumerate([[2, 2, 1], [3, 2]]):
        episodes = [episode for episode in dataset if episode.infos[":task"][0] == task]
        assert [len(episode) for episode in episodes] == lengths
        assert (
            np.concatenate([e.actions for e in episodes]).tolist() == traj.action[:, task].tolist()
        )
        for episode in episodes:
            steps, is_tail = len(episode), episode is episodes[-1]
            assert episode.observations.tolist() == list(range(steps + 1))
            assert episode.terminations.tolist() == [False] * (steps - 1) + [not is_tail]
            assert episode.truncations.tolist() == [False] * (steps - 1) + [is_tail]
            assert episode.infos["start"].tolist() == [1] + [0] * steps
            assert episode.infos["_start"].tolist() == [True] + [False] * steps
            assert episode.infos["_score"].tolist() == [False] * steps + [not is_tail]
    assert dataset.env_spec is None
    assert dataset.storage.metadata["jaxenvs"]["format_version"] == 1


def test_pauses_partial_resets_timeouts_and_faults():
    envs = jaxenvs.make_vec(Counter(limit=9), 2, max_episode_steps=3)
    step = jax.jit(envs.step)
    state, ts = envs.reset(KEY)
    with MinariWriter(ID, envs) as writer:

        def advance(actions, active=(True, True)):
            nonlocal state, ts
            state, after = step(state, np.int32(actions), np.array(active))
            transition, ts = jaxenvs.Transition.between(ts, np.int32(actions), after), after
            writer.add(transition)

        advance([0, 0])
        advance([0, 7], active=[True, False])
        state, ts = envs.reset_where(state, np.array([True, False]))
        with pytest.warns(EnvWarning, match="1 faulted steps of env 1"):
            advance([0, 7])
        advance([0, 0])
        advance([0, 0], active=[True, False])
    dataset = minari.load_dataset(ID)
    assert observations(dataset) == [[0, 1], [0, 1, 2], [0, 1, 2, 3], [2, 3]]
    assert all(e.truncations[-1] and not e.terminations.any() for e in dataset)
    assert not any(episode.actions.any() for episode in dataset)


class Anything(jaxenvs.Env):
    """Has any spaces. Tests make up its transitions, so nothing is compiled."""

    spaces: tuple = jaxenvs.static()

    @property
    def observation_space(self):
        return self.spaces[0]

    @property
    def action_space(self):
        return self.spaces[1]

    def reset(self, key):
        return 0, jaxenvs.TimeStep(spaces.zeros(self.observation_space))

    def step(self, state, action):
        return self.reset(None)


def made_up(obs, action, steps, info=None):
    """One env's first steps, from `steps + 1` observations."""
    no, count = np.zeros(steps, bool), np.arange(steps, dtype=np.int32)
    info = info or jaxenvs.Info({}, {}, np.zeros(steps + 1, bool))
    traj = jaxenvs.Transition(
        **dict.fromkeys(["terminated", "truncated", "episode_done"], no),
        **dict.fromkeys(["reward", "episode_return"], np.zeros(steps, np.float32)),
        obs=part(obs, slice(-1)),
        next_obs=part(obs, slice(1, None)),
        reset_info=part(info, slice(-1)),
        info=part(info, slice(1, None)),
        action=action,
        first=count == 0,
        valid=~no,
        episode_length=count + 1,
        fault=0 * count,
    )
    return part(traj, (slice(None), None))


def draw(space, rows):
    space.seed(0)
    return jax.tree.map(lambda *x: np.stack(x), *(space.sample() for _ in range(rows)))


@both_formats
def test_frames_and_every_kind_of_space_reload_exactly(data_format):
    shapes = [(4, 84, 84), (84, 84), (64, 64, 3)]
    frames = Tuple([Box(0, 255, shape, np.uint8) for shape in shapes])
    obs_space = Dict(frames=frames, on=Box(0, 1, (2,), bool), n=Discrete(5, start=-2))
    action_space = Tuple([MultiBinary(3), MultiDiscrete([2, 9]), Box(-1, 1, (), np.float32)])
    envs = jaxenvs.make_vec(Anything((obs_space, action_space)), 1)
    obs, action = draw(obs_space, 3), draw(action_space, 2)
    (episode,) = record(envs, made_up(obs, action, 2), data_format=data_format)
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(same, (episode.observations, episode.actions), (obs, action))


@both_formats
def test_awkward_keys_and_values_reload(data_format):
    dicts = [
        {"": 1, ".": 2, "_": 3, "%2F": 4, ":task": 5, "empty": {}, "none": np.float32([])},
        {"half": jnp.bfloat16(1.5), "a/b": {"_c": {"d": "text"}}, "grid": np.int8([[1], [2]])},
    ]
    envs = jaxenvs.make_vec(Counter(), 1)
    traj = made_up(np.float32([0, 1]), np.int32([0]), 1, jaxenvs.stack_infos(dicts))
    (episode,) = record(envs, traj, data_format=data_format)
    dicts[1]["half"] = 1.5
    np.testing.assert_equal(read_info_dicts(episode), dicts)


def test_arrow_takes_its_longest_episode_and_refuses_a_longer_one():
    envs, steps = jaxenvs.make_vec(Counter(), 1), 32_768
    traj = made_up(np.arange(steps + 1, dtype=np.float32), np.zeros(steps, np.int32), steps)
    with MinariWriter(ID, envs, data_format="arrow") as writer:
        writer.add(part(traj, slice(-1)))
        with pytest.raises(UsageError, match=r"32,768 steps.*hdf5"):
            writer.add(part(traj, slice(-1, None)))
        writer.add(part(traj, slice(5)))
    assert [len(episode) for episode in minari.load_dataset(ID)] == [32_767, 5]


def test_what_minari_cannot_hold_is_refused_and_leaves_nothing(root):
    long = jaxenvs.make_vec(Counter(), 1, max_episode_steps=40_000)
    slash = jaxenvs.make_vec(Anything((Dict({"a/b": Discrete(2)}), Discrete(2))), 1)
    for name, envs, options, message in [
        (ID, long, {"data_format": "arrow"}, "time limit allows 40,000"),
        (ID, slash, {}, "hdf5 format cannot hold the spaces"),
        (ID, long, {"data_format": "hdf"}, "Did you mean 'hdf5'"),
        (ID, long, {"author": 3}, "author must be"),
        (ID, long, {"append": True, "overwrite": True}, "not both"),
        (ID, "CartPole-v1", {}, "needs a batch, not a str"),
        ("tests/set", long, {}, "no Minari dataset id"),
        ("t/set-v0", long, {}, "no Minari dataset id"),
    ]:
        with pytest.raises(UsageError, match=message):
            MinariWriter(name, envs, **options)
    assert not list(root.iterdir())


def test_a_bad_chunk_is_refused_whole():
    envs, traj = counters()
    with MinariWriter(ID, envs) as writer:
        writer.add(part(traj, 0))
        rest = part(traj, slice(1, None))
        for chunk, message in [
            (part(traj, slice(2, None)), "is step 3 of its episode, but follows step 1"),
            (rest.replace(obs=rest.obs + 1), "obs is not the next_obs"),
            (rest.replace(action=rest.action + 0.5), "action is float64"),
            (part(rest, (slice(None), slice(1))), r"shape \[T, 2\]"),
            (rest.replace(relabeled=rest.valid), "Relabeled"),
            ((None, rest), "takes a Transition"),
        ]:
            with pytest.raises(UsageError, match=message):
                writer.add(chunk)
        with pytest.raises(UsageError, match="concrete"):
            jax.eval_shape(writer.add, rest)
        writer.add(rest)
    assert minari.load_dataset(ID).total_steps == 10
    with pytest.raises(UsageError, match="closed"):
        writer.add(traj)


def test_steps_can_be_skipped_after_end_episodes():
    envs, traj = counters()
    with MinariWriter(ID, envs) as writer:
        writer.add(part(traj, 0))
        writer.end_episodes()
        writer.add(part(traj, 2))
    assert observations(minari.load_dataset(ID)) == [[0, 1], [0, 1], [0, 1], [2, 3]]


@both_formats
def test_an_existing_dataset_is_kept_appended_to_or_replaced(data_format):
    envs, traj = counters()
    record(envs, traj, data_format=data_format, append=True, author="A. Author")
    with pytest.raises(UsageError, match="already exists"):
        MinariWriter(ID, envs)
    with pytest.raises(UsageError, match="its tasks are"):
        MinariWriter(ID, jaxenvs.make_vec(Counter(), 2), append=True)
    with pytest.raises(UsageError, match="its observation_space is"):
        MinariWriter(ID, jaxenvs.make_vec(Anything((Discrete(2), Discrete(2)))), append=True)
    dataset = record(envs, traj, append=True)
    assert [episode.id for episode in dataset] == list(range(10))
    assert dataset.total_steps == sum(map(len, dataset)) == 20
    assert minari.list_local_datasets()[ID]["author"] == ["A. Author"]
    assert record(envs, overwrite=True).total_episodes == 0


def test_only_hdf5_appends_other_infos():
    envs, traj = counters()
    extra = traj.replace(info=jaxenvs.stack_infos([[{"logp": -0.5}] * 2] * 5))
    record(envs, traj, data_format="arrow")
    with pytest.raises(UsageError, match="differ in their infos"):
        record(envs, extra, append=True)
    record(envs, traj, overwrite=True)
    loaded = from_minari(record(envs, extra, append=True))
    assert loaded.info.mask["logp"].ravel().tolist() == [False] * 10 + [True] * 10


@both_formats
def test_finished_episodes_are_readable_at_once_and_after_an_exception(data_format):
    envs, traj = counters()

    def fail():
        with MinariWriter(ID, envs, data_format=data_format) as writer:
            writer.add(traj)
            assert observations(minari.load_dataset(ID)) == [[0, 1, 2], [0, 1, 2], [0, 1, 2, 3]]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert sum(map(len, minari.load_dataset(ID))) == 10


def test_memory_holds_only_the_open_episodes():
    space = Box(0, 255, (100, 100), np.uint8)
    envs = jaxenvs.make_vec(Anything((space, Discrete(2))), 1)
    traj = made_up(np.zeros((201, 100, 100), np.uint8), np.zeros(200, np.int32), 200)
    last = np.arange(200)[:, None] == 199
    traj = traj.replace(first=traj.first | last, terminated=np.roll(last, -1))
    with MinariWriter(ID, envs) as writer:
        writer.add(traj)
        tracemalloc.start()
        for _ in range(3):
            writer.add(traj)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < traj.obs.nbytes / 4


def test_unequal_tasks_share_the_widest_spaces():
    tasks = (Anything((Box(0, 1, (size,)), Discrete(count))) for size, count in [(4, 2), (2, 3)])
    envs = jaxenvs.make_vec(list(tasks), 1)
    traj = run(envs, 2)
    dataset = record(envs, traj, data_format="arrow")
    assert dataset.action_space == Discrete(3)
    masks = from_minari(dataset).obs_mask[:, 0]
    assert masks.tolist() == [[True] * 4] * 2 + [[True, True, False, False]] * 2


def test_a_wrapped_batch_is_recorded_as_seen_and_offers_no_wrong_env():
    envs = FrameStack(jaxenvs.make_vec(Counter(9), 1), 2)
    traj = run(envs, 3)
    dataset = record(envs, traj)
    np.testing.assert_array_equal(dataset[0].observations[1:], traj.next_obs[:, 0])
    assert "wrapped" in dataset.storage.metadata["jaxenvs"]["why_no_env_spec"]
    with pytest.raises(ValueError, match="cannot be recovered"):
        dataset.recover_environment()


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 4), ({"action_repeat": 2}, 2), ({"backend": "gymnasium"}, 4)]
)
def test_recover_environment_keeps_the_options(options, steps):
    host = {"workers": 0, "probe_steps": 0} if "backend" in options else {}
    with jaxenvs.make_vec("Pendulum-v1", 2, max_episode_steps=4, g=0.0, **options, **host) as envs:
        dataset = record(envs)
    with dataset.recover_environment() as env:
        assert env.observation_space == dataset.observation_space
        speed = env.reset(seed=0)[0][2]
        results = [env.step(np.zeros(1, np.float32)) for _ in range(steps)]
    assert [result[3] for result in results] == [False] * (steps - 1) + [True]
    assert results[-1][0][2] == pytest.approx(speed)
    with pytest.raises(UsageError, match="another env"):
        MinariWriter(ID, jaxenvs.make_vec("Pendulum-v1"), append=True)


@pytest.mark.parametrize("options", [{}, {"backend": "gymnasium", "workers": 0, "probe_steps": 0}])
def test_a_batch_with_no_time_limit_is_recovered_with_none(options):
    with jaxenvs.make_vec("Pendulum-v1", max_episode_steps=-1, **options) as envs:
        dataset = record(envs)
        with dataset.recover_environment() as env:
            assert env.spec.max_episode_steps is None

        old_spec = json.loads(dataset.storage.metadata["env_spec"]) | {"max_episode_steps": -1}
        path = dataset.storage.data_path / "metadata.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"env_spec": json.dumps(old_spec)})
        )
        MinariWriter(ID, envs, append=True).close()


@pytest.mark.parametrize("action_repeat", [1, 2])
def test_a_batch_from_an_env_spec_is_recovered(action_repeat):
    spec = gymnasium.make("Pendulum-v1", g=0.0).spec
    host = {"backend": "gymnasium", "workers": 0, "probe_steps": 0}
    with jaxenvs.make_vec(spec, action_repeat=action_repeat, **host) as envs:
        dataset = record(envs)
    with dataset.recover_environment() as env:
        assert env.unwrapped.g == 0.0
