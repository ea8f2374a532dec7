"""Small envs whose right answers can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxenvs


class Counter(jaxenvs.Env):
    """Shows 0 at reset, adds 1 and pays 1 each step, and terminates at `limit`."""

    limit: int = 3

    @property
    def observation_space(self):
        return Box(0, np.inf, (), np.float32)

    @property
    def action_space(self):
        return Discrete(2)

    def reset(self, key):
        n = jnp.float32(0)
        return n, jaxenvs.TimeStep(obs=n, info={"start": 1})

    def step(self, state, action):
        n = state + 1
        done = n >= jnp.float32(self.limit)
        info = {"action": action, "score": jaxenvs.when(done, n)}
        return n, jaxenvs.TimeStep(obs=n, reward=1.0, terminated=done, info=info)


class Wanderer(jaxenvs.Env):
    """A noisy walk from a random start, which ends at random."""

    spread: float = 1.0
    end_chance: float = 0.3

    @property
    def observation_space(self):
        return Box(-np.inf, np.inf, (2,), np.float32)

    @property
    def action_space(self):
        return Box(-1, 1, (2,), np.float32)

    def reset(self, key):
        key, start_key = jax.random.split(key)
        position = self.spread * jax.random.uniform(start_key, (2,), jnp.float32)
        return (position, key), jaxenvs.TimeStep(obs=position)

    def step(self, state, action):
        position, key = state
        key, noise_key, end_key = jax.random.split(key, 3)
        position = position + action + 0.1 * jax.random.normal(noise_key, (2,), jnp.float32)
        done = jax.random.uniform(end_key, (), jnp.float32) < self.end_chance
        return (position, key), jaxenvs.TimeStep(position, position.sum(), terminated=done)
