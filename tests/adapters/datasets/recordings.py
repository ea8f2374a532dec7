"""A short run that the tests share, and ways to record it."""

import functools

import jax
import minari
import pytest

import jaxenvs
from jaxenvs.adapters import MinariWriter
from tests.fakes import Counter

ID = "tests/set-v0"
KEY = jax.random.key(0)
COUNTERS = [Counter(limit=2), Counter(limit=3)]
both_formats = pytest.mark.parametrize("data_format", ["hdf5", "arrow"])


def run(envs, steps):
    traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, steps)[1]
    return jax.device_get(traj)


@functools.cache
def counters():
    envs = jaxenvs.make_vec(COUNTERS, 1)
    return envs, run(envs, 5)


def part(traj, index):
    return jax.tree.map(lambda leaf: leaf[index], traj)


def record(envs, *chunks, **options):
    with MinariWriter(ID, envs, **options) as writer:
        for chunk in chunks:
            writer.add(chunk)
    return minari.load_dataset(ID)


def observations(dataset):
    return sorted(episode.observations.tolist() for episode in dataset)
