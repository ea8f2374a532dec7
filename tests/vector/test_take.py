import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from tests.fakes import Wanderer
from tests.tiers import slow


@pytest.mark.parametrize("keep", [slow([0, 1, 2, 3]), slow([0, 2, 3]), [3, 1], []])
def test_dropping_envs_from_an_evaluation_loop(keep):
    envs = jaxenvs.make_vec(Wanderer(), 4)
    state, ts = envs.reset(jax.random.key(0))
    ids = np.arange(4.0, dtype=np.float32)
    held = {
        "hidden": jnp.broadcast_to(ids[None, :, None], (4, 4, 512)),
        "columns": (ids[:, None], ids[:, None] + 10, np.int32(ids[:, None])),
        "images": {"rgb": np.broadcast_to(ids[:, None, None, None], (4, 3, 256, 256))},
        "frames": [[np.full((2, 2), i)] * i for i in range(4)],
        "step": 7,
        "ts": ts,
    }
    axes = {"hidden": 1, "columns": 0, "images": 0, "frames": "items", "step": None, "ts": 0}
    kept = jaxenvs.take(held, keep, axis=axes)
    smaller, small_state = envs.take(state, keep)

    assert kept["hidden"].shape == (4, len(keep), 512)
    assert kept["hidden"][2, :, 5].tolist() == kept["images"]["rgb"][:, 0, 0, 0].tolist() == keep
    assert [column[:, 0].tolist() for column in kept["columns"]] == [
        keep,
        [i + 10 for i in keep],
        keep,
    ]
    assert [len(frames) for frames in kept["frames"]] == keep
    assert (kept["step"], smaller.num_envs, smaller.spec.num_envs) == (7, len(keep), (len(keep),))
    np.testing.assert_array_equal(kept["ts"].obs, np.asarray(ts.obs)[keep])
    for _ in range(6):  # Long enough for autoresets, which must use the same seeds.
        state, ts = envs.step(state, np.zeros((4, 2), np.float32))
        small_state, small_ts = smaller.step(small_state, np.zeros((len(keep), 2), np.float32))
        np.testing.assert_allclose(small_ts.obs, np.asarray(ts.obs)[keep], atol=1e-6)
    again = smaller.reset(jax.random.key(0))[1].obs
    np.testing.assert_array_equal(again, kept["ts"].obs)


def test_recurrent_state_is_cut_on_its_own_axis():
    hidden = np.arange(36).reshape(3, 3, 4)
    for keep in ([0, 2], np.array([True, False, True])):
        np.testing.assert_array_equal(jaxenvs.take(hidden, keep, axis=1), hidden[:, [0, 2]])


@pytest.mark.parametrize(
    ("tree", "indices", "axis", "message"),
    [
        (jnp.zeros(3), [3], 0, "out of range"),
        (jnp.zeros(3), [0.5], 0, "list of ints"),
        (jnp.zeros(3), [True], 0, "mask of 3"),
        ({"a": np.zeros(3), "b": np.zeros((2, 3))}, [0], 0, r"disagree.*\['b'\] has 2"),
        ({"a": [1, 2]}, [0], 0, r"\['a'\]\[0\].*items"),
        ({"a": np.zeros(3)}, [0], {"b": 0}, "not a prefix"),
        (np.zeros(3), [0], "rows", "Use an int"),
    ],
)
def test_bad_input(tree, indices, axis, message):
    with pytest.raises(jaxenvs.Error, match=message):
        jaxenvs.take(tree, indices, axis)


def test_a_batch_refuses_repeats_and_jit():
    envs = jaxenvs.make_vec(Wanderer(), 2)
    state, _ = envs.reset(jax.random.key(0))
    with pytest.raises(jaxenvs.Error, match="twice"):
        envs.take(state, [0, 0])
    with pytest.raises(jaxenvs.Error, match="outside jit"):
        jax.jit(lambda state: envs.take(state, [0]))(state)
    with pytest.raises(jaxenvs.Error, match="was not made by"):
        envs.take(state, [0])[0].step(state, np.zeros((1, 2), np.float32))


def test_a_list_for_each_env_and_a_mask_of_ints_do_not_pass_unnoticed():
    with pytest.raises(jaxenvs.Error, match='"items"'):
        jaxenvs.take((np.arange(4), [[] for _ in range(4)]), [0, 3])
    with pytest.raises(jaxenvs.Error, match="looks like a mask"):
        jaxenvs.take(np.arange(4), [1, 0, 0, 1])


def test_per_env_fields_with_several_parts_follow_their_envs():
    rewards = (np.arange(4.0), np.zeros(4), np.zeros(4))
    envs = jaxenvs.make_vec(["FrozenLake-v1"] * 2, 2, per_env={"reward_schedule": rewards})
    smaller, _ = envs.take(envs.reset(jax.random.key(0))[0], [3, 0])
    assert smaller.spec.options["per_env"]["reward_schedule"][0].tolist() == [0, 3]
