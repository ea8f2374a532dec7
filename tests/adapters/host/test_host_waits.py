"""No wait for a worker lasts for ever, however small the sockets are; and counting cores."""

import os
import socket
import stat
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxenvs
from jaxenvs.adapters.host import cores
from tests.host_fakes import FRAGILE, Fragile, Gated

KEY = jax.random.key(0)
LONG = 100_000


@pytest.fixture(autouse=True)
def _small_sockets(monkeypatch):
    """As on macOS."""
    make_pair = socket.socketpair

    def small_pair():
        pair = make_pair()
        for end in pair:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        return pair

    monkeypatch.setattr(socket, "socketpair", small_pair)


def test_a_restart_with_long_messages_both_ways():
    class Wordy(Fragile):
        def __init__(self):
            super().__init__()
            self.action_space.manual = "x" * LONG  # It comes back in the reply to "build".

    keys = {"k" * LONG: 0} | FRAGILE["info_spec"]  # They go out in "attach", which is next.
    options = {"workers": 1, "on_error": "restart", "probe_steps": 0, "info_spec": keys}
    with jaxenvs.make_vec(Wordy, 1, **options) as envs:
        envs.set_attr("notes", "y" * LONG)
        state, _ = envs.reset(KEY)
        with pytest.warns(jaxenvs.EnvWarning, match="Restarted env 0"):
            state, _ = jax.block_until_ready(envs.step(state, [Fragile.EXIT]))
        assert envs.step(state, [Fragile.FINE])[1].obs.tolist() == [1]
        assert list(envs.get_attr("notes")) == ["y" * LONG]


def test_timeout_holds_while_calls_queue_up_for_a_worker_that_does_not_read():
    with jaxenvs.make_vec(Fragile, 60, workers=1, timeout=1, **FRAGILE) as envs:
        state, _ = envs.reset(KEY)
        for env in range(60):
            state = envs.send(state, [Fragile.FINE if env else Fragile.HANG], [env])
        with pytest.raises(jax.errors.JaxRuntimeError, match="env 0 of Fragile hung past timeout"):
            jax.block_until_ready(envs.recv(state, 60))


def test_a_worker_is_still_woken_after_its_socket_was_full(tmp_path):
    with jaxenvs.make_vec(lambda: Gated(tmp_path), 120, workers=2, timeout=5, **FRAGILE) as envs:
        state, _ = envs.reset(KEY)
        for env in range(60):
            state = envs.send(state, [0 if env else 4], [env])
        jax.block_until_ready(state)
        (tmp_path / "4").touch()
        state = envs.recv(state, 60)[0]
        assert envs.recv(envs.send(state, [0], [0]), 1)[1].obs.tolist() == [2]


def test_half_a_reply_from_a_dead_worker_whose_child_holds_the_socket():
    class CutShort(Fragile):
        def step(self, action):
            channel = next(
                fd
                for fd in map(int, sys.orig_argv[-3:-1])  # What the worker was given.
                if stat.S_ISSOCK(os.fstat(fd).st_mode)
            )
            os.write(channel, b"\0\0\0")
            if os.fork() == 0:
                time.sleep(600)
            os._exit(7)

    with jaxenvs.make_vec(CutShort, 1, workers=1, **FRAGILE) as envs:
        state, _ = envs.reset(KEY)
        with pytest.raises(jax.errors.JaxRuntimeError, match="died with exit code 7"):
            jax.block_until_ready(envs.step(state, np.zeros(1, np.int32)))


V2 = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1 = "31 25 0:27 /docker/a /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


def v1_files(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "mount", "files", "expected"),
    [
        ("", "", {}, 8),
        ("0::/", V2, {"cpu.max": "max 100000\n"}, 8),
        ("0::/", V2, {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", V2, {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/a/b", V2, {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/a/b", V2, {"a/b/cpu.max": "10000 100000", "c/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/docker/a", V1, v1_files("cpu,cpuacct", -1), 8),
        ("3:cpu,cpuacct:/docker/a", V1, v1_files("cpu,cpuacct", 200000), 2),
        ("3:cpu,cpuacct:/docker/a/b", V1, v1_files("cpu,cpuacct/b", 300000), 3),
        ("", "", v1_files("cpu", 400000), 4),
    ],
)
def test_usable_cores_takes_the_tightest_limit(monkeypatch, group, mount, files, expected):
    texts = {Path("/sys/fs/cgroup", name): text for name, text in files.items()}
    texts |= {Path("/proc/self/cgroup"): group, Path("/proc/self/mountinfo"): mount}
    monkeypatch.setattr(cores, "_read", lambda file: texts.get(file, ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert cores.usable_cores() == expected
