"""Gymnasium envs with options and masks. Workers import this, so it does not import JAX."""

import numpy as np

from tests.host_fakes import GymCounter

TABLE = np.array([[0, 1], [1, 0], [1, 1], [0, 0]], bool)  # A counter's mask, by its count.


class Offset(GymCounter):
    """Starts at the sum of its options, and uses them up."""

    def reset(self, *, seed=None, options=None):
        _, info = super().reset(seed=seed)
        self.n = sum(np.sum(options.pop(name)) for name in list(options or {}))
        self.limit = self.n + 1
        return np.float32(self.n), info


class Method(GymCounter):
    def action_masks(self):
        return TABLE[self.n].tolist()
