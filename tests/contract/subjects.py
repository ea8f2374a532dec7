"""The backends that the contract suite runs on. A new backend joins by adding a subject here."""

import dataclasses
import functools
import os
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np

import jaxenvs
from jaxenvs.registry import backends
from tests import own_backend
from tests.fakes import Counter
from tests.host_fakes import GymCounter
from tests.tiers import slow


@dataclasses.dataclass(frozen=True)
class Subject:
    """A family of batches, and what a plain-Python model needs to know of its env."""

    name: str
    make: Callable  # (num_envs, length, **options); episodes terminate after `length` steps.
    counts: bool = True  # It is a Counter. Otherwise it never terminates or pays this early.
    progress: Callable = lambda ts: np.asarray(ts.next_obs)  # Steps so far, by the env itself.
    is_variant: bool = False  # Another subject has the same backend, with other options.

    @property
    def __name__(self):  # pytest names a case by this.
        return self.name


def _native(**fixed):
    return lambda n, length, **options: jaxenvs.make_vec(Counter(length), n, **fixed, **options)


def _sharded(n, length, **options):
    mesh = jax.make_mesh((2 - n % 2,), ("envs",))
    return jaxenvs.make_vec(Counter(length), n, mesh=mesh, **options)


def _gymnasium(workers, callback="fast"):
    def make(n, length, **options):
        with mock.patch.dict(os.environ, JAXENVS_CALLBACK=callback):
            factory = functools.partial(GymCounter, length)
            return jaxenvs.make_vec(factory, n, workers=workers, **options)

    return make


def _mixed(n, length, **options):
    entries = [Counter(length), functools.partial(GymCounter, length)]
    return jaxenvs.make_vec(entries, [n // 2, n - n // 2], workers=0, **options)


def _registered(n, length, **options):
    with mock.patch.dict(backends.BACKENDS):
        jaxenvs.register_backend("own", own_backend.make_backend, prefix="own/")
        return jaxenvs.make_vec("own/Counter", n, limit=length, **options)


def _pong(n, length, **options):
    return jaxenvs.make_vec("ALE/Pong-v5", n, noop_max=0, use_fire_reset=False, **options)


SUBJECTS = [
    Subject("select", _native(reset_strategy="select"), is_variant=True),
    Subject("prefetch", _native(reset_strategy="prefetch"), is_variant=True),
    Subject("gather", _native(reset_strategy="gather")),
    Subject("sharded", _sharded),
    Subject("gymnasium", _gymnasium(workers=0), is_variant=True),
    Subject("gymnasium-workers", _gymnasium(workers=2)),
    Subject("gymnasium-portable", _gymnasium(workers=0, callback="portable"), is_variant=True),
    Subject("native+gymnasium", _mixed),
    Subject("registered", _registered),
    Subject(
        "ale",
        _pong,
        counts=False,
        progress=lambda ts: np.asarray(ts.info["episode_frame_number"]) // 4,
    ),
]
COUNTERS = [subject for subject in SUBJECTS if subject.counts]


def each_backend_once(subjects):
    """The cases of a costly test, with the variants in `make test-slow`."""
    return [slow(subject) if subject.is_variant else subject for subject in subjects]
