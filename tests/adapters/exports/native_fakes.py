"""A random native env that compiles quickly."""

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

import jaxenvs


class Drifter(jaxenvs.Env):
    """Starts at the words of its key, and drifts by them, so every step shows its seed."""

    ends: bool = jaxenvs.static(False)

    observation_space = Box(-9e9, 9e9, (2,))
    action_space = Box(-1, 1, (2,))

    def reset(self, key):
        drift = jax.random.key_data(key).astype(jnp.float32) / 2.0**32
        return (drift, drift), jaxenvs.TimeStep(drift)

    def step(self, state, action):
        position, drift = state
        position = position + action + drift
        return (position, drift), jaxenvs.TimeStep(position, position.sum(), terminated=self.ends)
