"""A million steps in which workers are killed, hang and raise."""

import contextlib
import os
import threading
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxenvs
from tests.adapters.host.test_host_pool import shared_files
from tests.host_fakes import Fragile

COUNT, WORKERS, TURNS, ROUNDS = 32, 4, 2000, 8


def make_env():
    class Tally(Fragile):
        """Shows its episode's length, drawn at reset, and its steps so far."""

        def __init__(self):
            super().__init__()
            self.observation_space = gymnasium.spaces.Box(0, 99, (2,), np.float32)

        def reset(self, *, seed=None, options=None):
            _, info = super().reset(seed=seed)
            self.limit = int(self.np_random.integers(1, 30))
            return np.float32([self.limit, 0]), info

        def step(self, action):
            _, *rest, _ = super().step(action)
            return np.float32([self.limit, self.n]), *rest, {"word": "last"} if rest[1] else {}

    return Tally()


def check(ts, shown):
    """One env's time steps follow from what it last showed. Gives what it shows now."""
    before = np.concatenate([shown[None], ts.obs[:-1]])
    restarted = ts.fault == jaxenvs.Fault.RESTARTED
    assert (ts.valid == ~restarted).all()
    assert (ts.next_obs == before + np.float32([0, 1]))[ts.valid].all()
    assert (ts.terminated == ts.valid & (ts.next_obs[:, 0] == ts.next_obs[:, 1])).all()
    assert (ts.first == ts.terminated | restarted).all()
    assert (ts.obs[:, 1] == np.where(ts.first, 0, ts.next_obs[:, 1])).all()
    assert (ts.obs == ts.next_obs)[~ts.first].all()
    assert (ts.episode_return == ts.next_obs[:, 1]).all()
    assert (ts.info.mask["word"] == ts.terminated).all()
    return ts.obs[-1]


@pytest.mark.slow
def test_every_episode_is_right_and_nothing_leaks():
    jaxenvs.make_vec(Fragile, probe_steps=0).close()  # The first opens files to listen for Ctrl-C.
    me, rng = psutil.Process(), np.random.default_rng(0)
    others, files, mappings = set(me.children()), me.num_fds(), shared_files()
    options = {"workers": WORKERS, "timeout": 1, "on_error": "restart", "probe_steps": 0}
    envs = jaxenvs.make_vec(make_env, COUNT, info_spec={"word": "", "pid": 0}, **options)
    everyone = jnp.arange(COUNT)

    def step(state, actions):
        state, ts = envs.step(state, actions)
        return state, (ts, everyone)

    def quarter(state, actions):
        state, ts, env_ids = envs.recv(state, COUNT // 4, order="ready")
        return envs.send(state, actions, env_ids), (ts, env_ids)

    @jax.jit
    def play(state, actions):
        state, stepped = jax.lax.scan(step, state, actions[0])
        state = envs.send(state, jnp.zeros(COUNT, int), everyone)
        state, received = jax.lax.scan(quarter, state, actions[1].reshape(-1, COUNT // 4))
        state, *last = envs.recv(state, COUNT)
        parts = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (stepped, received))
        return state, jax.tree.map(lambda *x: jnp.concatenate(x), *parts, tuple(last))

    def kill_one():
        with contextlib.suppress(psutil.Error):
            rng.choice([one for one in me.children() if one not in others]).kill()

    with envs, warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxenvs.EnvWarning)
        state, ts = envs.reset(jax.random.key(0))
        shown, restarts, steps, sizes = list(np.asarray(ts.obs)), 0, 0, []
        for _ in range(ROUNDS):
            actions = np.zeros((2, TURNS, COUNT), np.int32)
            for half in actions:
                mishaps = [Fragile.RAISE] * 5 + [Fragile.EXIT, Fragile.HANG]
                half.flat[rng.choice(half.size, len(mishaps), replace=False)] = mishaps
            killer = threading.Timer(rng.uniform(0, 8), kill_one)
            killer.start()
            state, (ts, env_ids) = play(state, actions)
            ts, env_ids = jax.device_get((ts, env_ids))
            killer.join()
            shown = [check(ts[env_ids == env], shown[env]) for env in range(COUNT)]
            restarts, steps = restarts + (~ts.valid).sum(), steps + ts.valid.sum()
            sizes.append((me.memory_info().rss, me.num_fds(), len(os.listdir("/proc/self/task"))))
    assert steps > 1_000_000
    assert restarts >= ROUNDS * 4 * COUNT // WORKERS
    assert (np.subtract(sizes[-1], sizes[len(sizes) // 4]) <= (20e6, 0, 0)).all()
    assert (set(me.children()), shared_files()) == (others, mappings)
    assert me.num_fds() == files
