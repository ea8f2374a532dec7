"""Calling a batch's pool in NumPy. Compiling would be most of a test's time."""

import types

import jax
import numpy as np

import jaxenvs


class Direct:
    """The pool that `make_vec` builds. Each call gives a copy of its `HostResults`."""

    def __init__(self, *args, **options):
        self.envs = jaxenvs.make_vec(*args, **options)
        self.pool = self.envs._backend._session.envs

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pool.close()
        self.envs.close()

    def reset(self, seed=0):
        shape = len(self.pool.rows), 2
        self.pool.reset(np.random.default_rng(seed).integers(2**32, size=shape, dtype=np.uint32))
        return self._results()

    def step(self, actions=0, active=True, at_limit=False):
        self.pool._step(*self._for_each(actions, active, at_limit), True)
        return self._results()

    def send(self, action, rows, at_limit=False):
        self.pool.send(*self._for_each(action, np.isin(self.pool.rows, rows), at_limit), True)

    def recv(self, rows):
        self.pool.recv(np.isin(self.pool.rows, rows))
        return self._results()

    def take(self, rows):
        self.pool = self.pool.take(np.array(rows, np.intp))

    def play(self, steps, seed=0):
        """Reset, and take action 0: the results with a time axis, by name."""
        self.reset(seed)
        return stack([self.step() for _ in range(steps)])

    def _for_each(self, actions, *flags):
        (column,) = self.pool._buffers.action_leaves
        actions = np.broadcast_to(actions, column.shape).astype(column.dtype)
        return actions, *(np.broadcast_to(flag, len(column)) for flag in flags)

    def _results(self):
        results = self.pool.results.take(self.pool.rows)
        if results.restarted is not None:
            self.pool.results.restarted[:] = False  # As the backend does, once it has read them.
        return results


def stack(results):
    names = ("obs", "final_obs", "reward", "terminated", "truncated", "info", "reset_info")
    columns = [{name: getattr(one, name) for name in names} for one in results]
    return types.SimpleNamespace(**jax.tree.map(lambda *rows: np.stack(rows), *columns))
