"""A sum tree for each env's rows, to draw them in proportion to their masses.

A node has 16 children, which lie in one cache line, so a draw makes few random reads. A parent is
always summed afresh from its children, so no rounding error builds up.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float32

from jaxenvs.numerics.fusion import once

_SHIFT = 4
_FAN = 1 << _SHIFT
# A stored row's mass is never 0, which marks an empty slot, and no sum of masses overflows.
_LEAST, _MOST = 1e-30, 1e29


class Priorities(struct.PyTreeNode):
    """A row's mass is its priority to the power alpha."""

    levels: tuple[Float32[Array, "envs nodes 16"], ...]  # From the rows up, to a single node.
    totals: Float32[Array, " envs"]
    highest: Float32[Array, " envs"]  # The largest of these is the highest mass so far.

    @classmethod
    def empty(cls, num_envs: int, slots: int) -> "Priorities":
        """Trees with no mass."""
        levels = tuple(jnp.zeros((num_envs, nodes, _FAN), np.float32) for nodes in _sizes(slots))
        return cls(levels, jnp.zeros(num_envs, np.float32), jnp.ones(num_envs, np.float32))

    def with_masses(
        self, env: jax.Array, slot: jax.Array, mass: jax.Array, is_meant: jax.Array
    ) -> "Priorities":
        """Set the masses of some slots. All the arguments are vectors."""
        env, node = env.astype(np.int32), slot.astype(np.int32)
        target, levels = jnp.where(is_meant, env, len(self.totals)), []
        for level in self.levels:
            child, node = node & (_FAN - 1), node >> _SHIFT
            levels.append(level.at[target, node, child].set(mass, mode="drop"))
            mass = _running_sums(levels[-1].at[env, node].get(mode="clip"))[-1]
        totals = self.totals.at[target].set(mass, mode="drop")
        return self.replace(levels=tuple(levels), totals=totals)

    def updated(
        self, env: jax.Array, slot: jax.Array, mass: jax.Array, is_meant: jax.Array
    ) -> "Priorities":
        """`with_masses`, for masses that may be the highest so far."""
        mass = jnp.where(is_meant, mass, 0)
        tree = self.with_masses(env, slot, mass, is_meant)
        return tree.replace(highest=jnp.maximum(tree.highest, mass.max(initial=0)))

    def masses(self, env: jax.Array, slot: jax.Array) -> jax.Array:
        """Those of some slots."""
        return self.levels[0].at[env, slot >> _SHIFT, slot & (_FAN - 1)].get(mode="clip")

    def draw(self, env: jax.Array, words: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """A slot of each of these envs and its mass, from random words for each level."""
        env = env.astype(np.int32)
        slot = _descend(self.levels, env, words)
        return slot.astype(np.uint32), self.masses(env, slot)


def mass_of(priority: jax.Array, alpha: float) -> jax.Array:
    """The mass of a finite priority."""
    return jnp.clip(jnp.abs(priority) ** alpha, _LEAST, _MOST)


def height(count: int) -> int:
    """The levels of a tree over this many leaves."""
    return len(_sizes(count))


def draw_env(totals: jax.Array, words: Sequence[jax.Array]) -> jax.Array:
    """Envs in proportion to their totals, from random words for each level of a tree over them."""
    levels = []
    for nodes in _sizes(len(totals)):
        levels.append(jnp.pad(totals, (0, nodes * _FAN - len(totals))).reshape(1, nodes, _FAN))
        totals = levels[-1][0].sum(-1)
    return _descend(levels, jnp.zeros(len(words[0]), np.int32), words).astype(np.uint32)


def _sizes(count: int) -> list[int]:
    nodes = -(-count // _FAN)
    return [nodes] if nodes == 1 else [nodes, *_sizes(nodes)]


def _running_sums(children: jax.Array) -> list[jax.Array]:
    """In order, so that a child with no mass repeats the sum before it exactly."""
    return list(itertools.accumulate(children[:, child] for child in range(_FAN)))


def _descend(levels: Sequence[jax.Array], env: jax.Array, words: Sequence[jax.Array]) -> jax.Array:
    """Each level has its own random number: one float32 could not tell a million rows apart."""
    node = jnp.zeros_like(env)
    for level, word in zip(reversed(levels), words, strict=True):
        *sums, total = _running_sums(level.at[env, node].get(mode="clip"))
        point = (word >> 8).astype(np.float32) * 2.0**-24 * total
        # With the second test, no rounding can lead past the last child that has any mass.
        passed = (((one <= point) & (one < total)).astype(np.int32) for one in sums)
        node = once(functools.reduce(jnp.add, passed, node << _SHIFT))
    return node
