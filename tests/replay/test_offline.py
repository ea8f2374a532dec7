"""Offline data: arrays as people save them, `extend` through wrappers, and `from_data`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs import Transition, her, replay, wrappers

KEY = functools.partial(jax.random.key, 0)
NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def play(envs, steps=12, policy=None):
    policy = policy or jaxenvs.random_policy(envs)
    return jax.device_get(jaxenvs.rollout(envs, policy, envs.reset(KEY()), KEY(), steps)[1])


@functools.cache
def poles():
    envs = jaxenvs.make_vec("CartPole-v1", 2, max_episode_steps=5)
    return envs, replay.Buffer(envs, 60, n_step=2), play(envs)


def arrays(**changes):
    """One env's twelve steps. The last episode is unfinished."""
    traj = poles()[2]
    return {name: getattr(traj, name)[:, 0] for name in NAMES} | changes


def rows_of(buffer, stored, **options):
    """Each stored row once, in an order that the buffer has no say in."""
    batch = jax.device_get(buffer.sample(stored, KEY(), 999, **options))
    batch = batch[np.unique(batch.index, return_index=True)[1]].replace(index=None)
    assert len(batch.valid) == buffer.size(stored)
    return batch[np.lexsort((batch.episode_return, batch.episode_length))]


def test_arrays_give_the_transitions_that_they_came_from():
    traj, data = poles()[2][:, :1], Transition.from_arrays(**arrays())
    ends = traj.truncated | (np.arange(12) == 11)[:, None]
    chex.assert_trees_all_equal(data, traj.replace(truncated=ends, episode_done=ends), strict=True)


def test_arrays_as_people_save_them_give_the_same_rows():
    clean = arrays()
    saved = {name: values.astype(np.float64) for name, values in clean.items()}
    saved |= {name: saved[name][:, None] for name in ("reward", "terminated")}
    saved |= {"action": clean["action"].astype(np.int64)[:, None], "obs": saved["obs"].tolist()}
    saved |= {"truncated": np.zeros(12, np.uint8), "next_obs": saved["next_obs"].astype(">f8")}
    data = Transition.from_arrays(**clean)
    chex.assert_trees_all_equal(Transition.from_arrays(**saved), data, strict=True)

    one_env = {name: values[:, None] for name, values in clean.items()}
    one_env["action"] = one_env["action"][:, None]
    chex.assert_trees_all_equal(Transition.from_arrays(**one_env), data, strict=True)

    # These are right or wrong only for some env, so they are mended when the env is known.
    saved |= {"action": clean["action"][:, None] * 1.0, "obs": clean["obs"][:, None]}
    saved |= {"next_obs": clean["next_obs"][:, None]}
    buffer = poles()[1]
    chex.assert_trees_all_equal(
        buffer.extend(buffer.init(), Transition.from_arrays(**saved)),
        buffer.extend(buffer.init(), data),
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((13, 4))}, r"obs has the shape \(13, 4\), but reward has 12 rows"),
        ({"next_obs": np.zeros((12, 3))}, r"next_obs is float32\[12,3\]"),
        ({"terminated": np.full(12, 0.99)}, r"terminated holds 0\.99"),
        ({"reward": np.zeros((12, 2))}, "put the envs end to end"),
        ({"reward": np.zeros(0)}, "a step at least"),
        ({"reward": np.where(np.arange(12) == 7, np.nan, 0)}, "reward is not finite in row 7"),
        ({"reward": np.full(12, 1e300)}, "reward does not fit float32"),
        ({"action": np.full(12, 2**40)}, "action does not fit int32"),
        ({"obs": [np.zeros((5, 4)), np.zeros((7, 4))]}, "join them with np.concatenate"),
        ({"obs": [{"x": 0}] * 12}, "make a dict of arrays"),
        ({"next_obs": None}, "next_obs is None"),
    ],
)
def test_bad_arrays_are_refused(changes, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        Transition.from_arrays(**arrays(**changes))


def test_rows_out_of_order_warn_unless_each_is_called_an_episode():
    backwards = {name: values[::-1] for name, values in arrays().items()}
    with pytest.warns(jaxenvs.EnvWarning, match="Put each episode's steps in order") as seen:
        assert Transition.from_arrays(**backwards).first.all()
    assert seen[0].filename == __file__
    assert Transition.from_arrays(**backwards | {"truncated": True}).first.all()


def test_data_of_another_env_is_refused_and_nothing_is_lost():
    envs, buffer, traj = poles()
    stored = buffer.add(buffer.init(), traj)
    for data, message in (
        (Transition.from_arrays(**arrays(action=np.full(12, 2))), r"holds 2, which is outside"),
        (Transition.from_arrays(**arrays(action=np.full(12, 0.5))), r"holds 0\.5, but must be"),
        (traj.replace(action=np.zeros((12, 2, 3))), r"A row of data\.action is float64\[3\]"),
        (traj.replace(reward=traj.reward * np.inf), r"of data\[0, 0\] is not finite"),
        (traj.replace(valid=~traj.valid), "no row that is valid"),
        (traj[0], r"takes \[T, N\] transitions"),
        (arrays(), r"Expected a jaxenvs\.Transition"),
    ):
        with pytest.raises(jaxenvs.UsageError, match=message):
            buffer.extend(stored, data, donate=True)
    with pytest.raises(jaxenvs.UsageError, match="outside jit"):
        jax.jit(buffer.extend)(stored, traj)
    sticky = replay.Buffer(wrappers.StickyAction(envs), 60)
    with pytest.raises(jaxenvs.UsageError, match="StickyAction cannot be applied"):
        sticky.extend(stored, traj)
    assert buffer.size(stored) == 24


def test_a_running_episode_is_cut_and_never_joined_to_the_data():
    _, buffer, traj = poles()
    middle = jax.tree.map(lambda leaf: np.repeat(leaf, 6, 0), traj[1:2])
    middle = middle.replace(valid=middle.valid & (np.arange(6) == 0)[:, None])
    before = buffer.add(buffer.init(), traj[0])
    stored = buffer.add(buffer.extend(before, middle), traj[2])  # It would fit right in.
    assert rows_of(buffer, stored).reward.tolist() == [1] * 6
    assert buffer.size(before) == 2


def frozen(envs):
    stats = wrappers.Statistics(
        wrappers.Moments(np.ones(3), np.full(3, 4.0), 9), wrappers.Moments(0.0, 9.0, 9)
    )
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, stats), stats=stats)


def everything(envs):
    envs = wrappers.ClipAction(wrappers.RescaleAction(frozen(envs), 0, 1))
    envs = wrappers.TransformReward(wrappers.TransformObservation(envs, jnp.tanh), jnp.sin)
    envs = wrappers.FrameStack(wrappers.PreviousStep(wrappers.FrameStack(envs, 2)), 3)
    return wrappers.NormalizeObservation(wrappers.FlattenObservation(envs))


@pytest.mark.parametrize("mesh", [None, 2])
@pytest.mark.sample(1)
def test_data_of_the_bare_batch_gives_the_rows_of_the_wrapped_one(mesh):
    def make(count, mesh=None):
        return jaxenvs.make_vec("Pendulum-v1", count, max_episode_steps=5, mesh=mesh)

    def uniform(key, ts):
        return jax.random.uniform(key, (3, 1))

    data = play(make(3), policy=lambda key, ts: 4 * uniform(key, ts) - 2)
    envs = everything(make(3))
    stats = wrappers.Moments(np.ones(24), np.full(24, 4.0), 9)
    online = replay.Buffer(envs, 99, n_step=2)
    expected = rows_of(online, online.add(online.init(), play(envs, policy=uniform)), stats=stats)
    buffer = replay.Buffer(everything(make(2, mesh and jax.make_mesh((2,), ("e",)))), 99, n_step=2)
    ours = rows_of(buffer, buffer.extend(buffer.init(), data), stats=stats)
    chex.assert_trees_all_close(ours, expected, atol=1e-5)


@pytest.mark.slow
def test_a_stack_whose_frames_the_data_lacks_is_left_out_unless_it_comes_stacked():
    envs, _, traj = poles()
    envs = wrappers.FrameStack(envs, 3)
    buffer, stacked = replay.Buffer(envs, 99), play(envs)
    expected = rows_of(buffer, buffer.add(buffer.init(), stacked[3:]))
    for data, wraps in ((traj[1:], True), (stacked[3:], False)):
        ours = rows_of(buffer, buffer.extend(buffer.init(), data, apply_wrappers=wraps))
        for name in ("obs", "next_obs"):
            ours_, theirs = (np.unique(getattr(x, name), axis=0) for x in (ours, expected))
            np.testing.assert_array_equal(ours_, theirs)
    with pytest.raises(jaxenvs.UsageError, match="pass apply_wrappers=False"):
        buffer.extend(buffer.init(), stacked)


@pytest.mark.slow
def test_pieces_fill_the_emptiest_rings_and_an_episode_is_split_rather_than_lost():
    envs = jaxenvs.make_vec("CartPole-v1", 4)
    buffer, traj = replay.Buffer(envs, 24), poles()[2]
    stored = buffer.init()
    for piece in (traj[:5, :1], traj[:5, 1:], traj[5:10]):
        stored = buffer.extend(stored, piece, donate=True)
    assert stored.frames.live.tolist() == [5] * 4
    with pytest.warns(jaxenvs.EnvWarning, match="5 transitions do not fit"):
        buffer.extend(stored, traj[:5, :1])
    tight = replay.Buffer(poles()[0], 20)
    stored = tight.extend(tight.extend(tight.init(), traj[:5]), traj[5:10, :1])
    assert tight.size(stored) == 15
    small = replay.Buffer(envs, 16)
    assert small.size(small.extend(small.init(), traj[:5])) == 10
    with pytest.warns(jaxenvs.EnvWarning, match="10 transitions do not fit") as seen:
        kept = rows_of(small, small.extend(small.init(), traj[:10]))
    assert seen[0].filename == __file__
    assert set(kept.obs[:, 0].tolist()) <= set(traj.obs[3:10, :, 0].ravel().tolist())


@pytest.mark.slow
def test_from_data_needs_no_batch_and_its_draws_join_those_of_one():
    _, online, traj = poles()
    buffer, stored = replay.Buffer.from_data(traj, n_step=2)
    assert buffer.capacity == 24 + 6
    expected = rows_of(online, online.add(online.init(), traj))
    ours = rows_of(buffer, buffer.load_state_dict(buffer.state_dict(stored)))
    rows = jax.tree.map(lambda *x: np.concatenate(x), ours, expected)
    assert len(np.unique(np.c_[rows.obs, rows.next_obs, rows.discount], axis=0)) == 24
    wrapped = replay.Buffer(wrappers.TransformReward(poles()[0], jnp.sign), 60)
    with pytest.raises(jaxenvs.UsageError, match="the stack of wrappers was none"):
        wrapped.load_state_dict(buffer.state_dict(stored))
    assert buffer.sample_steps(stored, KEY(), 4, 29).is_last.sum(0).min() >= 5


@pytest.mark.slow
def test_hindsight_takes_data_with_its_totals_and_refuses_other_rewards():
    def make(count, **options):
        return jaxenvs.make_vec("PointReach-v0", count, max_episode_steps=4, **options)

    data, buffer = play(make(3)), her.Buffer(make(2, totals=["is_success"]), 40, "final", 1.0)
    batch = jax.device_get(buffer.sample(buffer.extend(buffer.init(), data), KEY(), 200))
    finals = data.next_obs["achieved_goal"][data.done].tolist()
    assert {tuple(x) for x in batch.obs["desired_goal"].tolist()} == set(map(tuple, finals))
    bare = data.replace(info=jaxenvs.Info({"is_success": data.valid}, {"is_success": data.valid}))
    batch = buffer.sample(buffer.extend(buffer.init(), bare), KEY(), 200)
    assert batch.episode_totals["is_success"].tolist() == batch.episode_length.tolist()
    with pytest.raises(jaxenvs.UsageError, match="but the data has no such info"):
        buffer.extend(buffer.init(), data.replace(info=jaxenvs.stack_infos([[{}] * 3] * 12)))
    audited = her.Buffer(wrappers.ClipAction(make(2)), 40)
    with pytest.raises(jaxenvs.UsageError, match="cannot recompute the reward"):
        audited.extend(audited.init(), data.replace(reward=data.reward + 3))
