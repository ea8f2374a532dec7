import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxenvs
from jaxenvs import stack_infos, when
from jaxenvs.core.info import spill_ids_of
from jaxenvs.core.info.columns import columns, from_columns

infos = st.fixed_dictionaries(
    {},
    optional={
        "count": st.integers(-(2**31), 2**31 - 1),
        "flag": st.booleans(),
        "name": st.text(max_size=3),
        "path": st.lists(st.integers(0, 9), min_size=1, max_size=3),
        "episode": st.fixed_dictionaries({}, optional={"r": st.floats(-9, 9, width=32)}),
    },
)


@settings(max_examples=40)
@given(st.lists(infos, min_size=4, max_size=4))
def test_to_list_undoes_stack_infos(dicts):
    nested = [dicts[:2], dicts[2:]]
    np.testing.assert_equal(stack_infos(nested).to_list(), nested)


def test_from_columns_undoes_columns():
    info = jax.device_get(
        stack_infos([{"a": 1, "d": {"s": "x", "e": {}}, "v": [1]}, {"d": {"s": "y"}, "v": [2, 3]}])
    )
    found = {column.path: column for column in columns(info)}
    assert [(path, column.kind) for path, column in found.items()] == [
        (("a",), "array"),
        (("d",), "dict"),
        (("d", "e"), "dict"),
        (("d", "s"), "text"),
        (("v",), "ragged"),
    ]
    assert found["d", "e"].mask.tolist() == [True, False]
    items = [found[path].item(0) for path in [("a",), ("d", "s"), ("v",)]]
    np.testing.assert_equal(items, [1, "x", [1]])
    blank, ids = np.zeros(2, bool), np.int32([0, 7])
    chex.assert_trees_all_equal(from_columns(reversed(found.values()), blank), info)
    assert spill_ids_of(from_columns(found.values(), blank, ids)) is ids
    assert from_columns([], blank).to_list() == [{}, {}]


def test_columns_are_zero_where_absent():
    info = stack_infos([{"a": 1}, {"a": 2, "b": 0.0}, {"c": 7, "episode": {"r": 3.0}}])
    info = pickle.loads(pickle.dumps(jax.jit(lambda x: x)(info)))
    assert list(info) == ["a", "b", "c", "episode"]
    assert info["a"].tolist() == [1, 2, 0]
    assert {key: mask.tolist() for key, mask in info.mask.items()} == {
        "a": [True, True, False],
        "b": [False, True, False],
        "c": [False, False, True],
        "episode": [False, False, True],
    }
    assert info["episode"].mask["r"].tolist() == [False, False, True]
    assert jax.tree.map(lambda x: x[1], info).to_list() == {"a": 2, "b": 0.0}


def test_a_column_does_not_take_the_type_of_its_first_value():
    assert stack_infos([{"k": 1}, {"k": 0.5}])["k"].tolist() == [1.0, 0.5]


def test_infos_with_no_keys_keep_their_shape():
    assert stack_infos([[{}, {}]]).to_list() == [[{}, {}]]
    assert stack_infos([]).to_list() == []


def test_when_and_traced_values():
    @jax.jit
    def build(x):
        return stack_infos([{"a": when(x > 0, {"b": x}), "v": jnp.ones(1)}, {"v": jnp.ones(2)}])

    np.testing.assert_equal(build(2).to_list(), [{"a": {"b": 2}, "v": [1]}, {"v": [1, 1]}])
    hidden = build(-2)
    assert "a" not in hidden.to_list()[0]
    assert hidden["a"]["b"].tolist() == [0, 0]
    assert not hidden["a"].mask["b"].any()


@pytest.mark.parametrize(
    ("dicts", "message"),
    [
        ([{"k": 2**40}], "too large"),
        ([{"k": 1e300}], "too large"),
        ([{"k": object()}], "holds numbers"),
        ([{"k": 1}, {"k": "one"}], "different keys"),
        ([{"k": 1}, {"k": {"a": 1}}], "different keys"),
        ([{"k": 1}, {"k": [1]}], "different keys"),
        ([{"k": when(np.ones(2, bool), 1)}], "one bool"),
    ],
)
def test_what_cannot_be_held_is_refused_by_key(dicts, message):
    with pytest.raises(jaxenvs.Error, match=rf"info\['k'\].*{message}"):
        stack_infos(dicts)


def test_a_misspelt_key_suggests_the_right_one():
    with pytest.raises(KeyError, match="Did you mean 'score'"):
        stack_infos([{"score": 1}])["scor"]
