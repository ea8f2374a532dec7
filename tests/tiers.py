"""Sharing a test's cases between `make test` and `make test-slow`."""

import itertools

import pytest


def slow(*values):
    """A case of `parametrize` that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def each_once(*, indirect=False, **axes):
    """Parametrize over a product. `make test` has each value once, and the other cases are slow."""
    axes = {name: list(values) for name, values in axes.items()}
    sizes = [len(values) for values in axes.values()]
    diagonal = {tuple(n % size for size in sizes) for n in range(max(sizes))}
    indices, cases = itertools.product(*map(range, sizes)), itertools.product(*axes.values())
    pairs = zip(indices, cases, strict=True)
    params = [case if index in diagonal else slow(*case) for index, case in pairs]
    return pytest.mark.parametrize(list(axes), params, indirect=indirect)
