"""What the probe finds out about a factory, and that its muting ends with it."""

import builtins
import collections
import functools
import itertools
import sys
import types
import warnings

import pytest

from jaxenvs.adapters.gym import muting
from jaxenvs.adapters.gym.probe_env import counts_in


def module_with(source, **names):
    module = types.ModuleType("script")
    vars(module).update(names, itertools=itertools, collections=collections, sys=sys)
    exec(source, vars(module))
    return module


def seems_to_count(factory):
    before = counts_in(factory)
    factory()
    return counts_in(factory) != before


@pytest.mark.parametrize(
    "numbers",
    ["itertools.count()", "iter(range(9))", "(n for n in range(9))", "itertools.cycle([1, 2])"],
)
def test_an_iterator_is_found_wherever_the_factory_reaches_it(numbers):
    script = module_with(f"numbers = {numbers}\ndef make(): return next(numbers)")
    importer = module_with("factory = lambda: make()", make=script.make)
    held = script.numbers
    for factory in script.make, importer.factory, functools.partial(next, held), lambda: next(held):
        assert seems_to_count(factory)


@pytest.mark.parametrize(
    "source",
    [
        "n = 0\ndef make():\n global n\n n += 1",
        "seeds = [1, 2]\ndef make(): return [seeds.pop() for _ in range(1)]",
        "made = collections.Counter()\ndef make(): made['env'] += 1",
        "class Env:\n n = 0\n def __init__(self): Env.n += 1\ndef make(): return Env()",
    ],
)
def test_a_variable_that_a_call_changes_is_a_counter(source):
    assert seems_to_count(module_with(source).make)


def test_what_a_call_leaves_alone_is_no_counter():
    idle = "itertools.count(), iter([1]), (n for n in [1]), sys.stdout, [1], 3, {}"
    script = module_with(f"a, b, c, d, e, f, cache = {idle}\ndef make(): cache['model'] = [1]")
    assert not seems_to_count(script.make)


@pytest.mark.parametrize("call", ["__builtins__['_address'] = 1", "warnings.warn('old')"])
def test_what_python_keeps_in_a_module_is_no_counter(call, recwarn):
    script = module_with(f"def make(): {call}", warnings=warnings, __builtins__={})
    assert not seems_to_count(script.make)


def test_an_open_that_was_kept_during_the_probe_appends_afterwards(tmp_path):
    log = tmp_path / "log"
    with muting.muter(object())():
        kept = builtins.open  # As a module does that is first imported in the env's `reset`.
        with kept(log, "a") as file:
            file.write("probe")
    with kept(log, "a") as file:
        file.write("real")
    assert log.read_text() == "real"
