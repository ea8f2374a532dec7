"""A buffer's checkpoint holds only its filled rows, and loads at any size."""

import functools
import pickle

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxenvs
from jaxenvs import her, replay
from jaxenvs.core import memory

KEY = functools.partial(jax.random.key, 0)


def play(envs, steps):
    policy = jaxenvs.random_policy(envs)
    return jax.device_get(jaxenvs.rollout(envs, policy, envs.reset(KEY()), KEY(), steps)[1])


def goals(count, **options):
    return jaxenvs.make_vec("PointReach-v0", count, **options)


@functools.cache
def pendulums():
    envs = jaxenvs.make_vec("Pendulum-v1", 4)
    return replay.Buffer(envs, 8000, alpha=0.5), play(envs, 500)


@pytest.mark.parametrize(("chunks", "active"), [(1, 4), (3, 4), (3, 1), (5, 4), (5, 3)])
@pytest.mark.sample(2)
def test_a_checkpoint_is_little_more_than_its_rows_and_never_a_second_buffer(chunks, active):
    buffer, traj = pendulums()
    add, stored = jax.jit(buffer.add, donate_argnums=0), buffer.init()
    for _ in range(chunks):
        stored = add(stored, traj.replace(valid=traj.valid & (np.arange(4) < active)))
    saved = buffer.state_dict(stored)
    filled = int(buffer.size(stored)) * buffer.nbytes / buffer.capacity
    assert memory.size_of(saved) < 1.2 * filled
    copied = [leaf for leaf in jax.tree.leaves(saved["stored"]) if leaf.flags.writeable]
    assert memory.size_of(copied) < 0.8 * buffer.nbytes
    assert (chunks, active) != (5, 4) or memory.size_of(copied) < 1000

    expected = jax.tree.map(np.array, stored)
    jax.block_until_ready(add(stored, traj))  # That must not write into the checkpoint.
    loaded = buffer.load_state_dict(saved)
    chex.assert_trees_all_equal(loaded, expected)
    jax.block_until_ready(add(loaded, traj))
    chex.assert_trees_all_equal(buffer.load_state_dict(saved), expected)


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [0, 1, 3])
def test_each_serialiser_holds_it(chunks, tmp_path):
    buffer, traj = pendulums()
    stored = functools.reduce(buffer.add, [traj] * chunks, buffer.init())
    saved = buffer.state_dict(stored)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        copies = [checkpointer.restore(tmp_path / "run"), pickle.loads(pickle.dumps(saved))]
    for copy in (*copies, serialization.msgpack_restore(serialization.msgpack_serialize(saved))):
        chex.assert_trees_all_equal(buffer.load_state_dict(copy), stored)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [replay.Buffer, her.Buffer])
def test_a_run_goes_on_in_a_larger_buffer_as_if_it_had_always_had_one(kind):
    envs = goals(4, mesh=jax.make_mesh((2,), ("envs",)))
    small, large, traj = kind(envs, 400), kind(envs, 800), play(goals(4), 140)
    moved = large.load_state_dict(small.state_dict(small.add(small.init(), traj[:70])))
    expected = large.add(large.add(large.init(), traj[:70]), traj[70:])
    chex.assert_trees_all_equal(large.add(moved, traj[70:]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [replay.Buffer, her.Buffer])
def test_a_smaller_buffer_of_other_envs_keeps_every_envs_newest_rows(kind):
    large, small, traj = kind(goals(4), 800), kind(goals(2), 80), play(goals(4), 90)
    runs = jax.vmap(lambda _: large.add(large.init(), traj))(np.arange(2))
    with pytest.warns(jaxenvs.EnvWarning, match="transitions do not fit") as seen:
        moved = small.load_state_dict(large.state_dict(runs))
    assert seen[0].filename == __file__
    batch = small.sample(jax.tree.map(lambda leaf: leaf[1], moved), KEY(), 2000)
    kept = np.isin(traj.action[..., 0], batch.action[:, 0])
    assert kept[-19:].all()
    assert not kept[:-20].any()
