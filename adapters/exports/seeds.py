"""Gymnasium's seeds and reset options, for envs that a batch seeds from one key."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree, UInt32

from jaxenvs.core import faults
from jaxenvs.core.attributes import Access
from jaxenvs.core.compiles import jit_for
from jaxenvs.core.errors import UsageError
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.numerics import threefry
from jaxenvs.vector.native.state import NativeState

from . import batches

Seed: TypeAlias = int | list[int | None] | None
Options: TypeAlias = Mapping[int, Any]  # By row, for the envs that have some.


def as_seed(seed: object) -> int | None:
    """One seed as a Python int, or None."""
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise UsageError(f"seed must be one int of at least 0, or None, not {seed!r}.")
    return int(seed)


def as_seeds(seed: Any, count: int) -> Seed:
    """One seed for a batch, or a list with a seed or None for each env."""
    if isinstance(seed, str) or not np.iterable(seed):
        return as_seed(seed)
    seeds = [as_seed(one) for one in seed]
    if len(seeds) != count:
        raise UsageError(f"seed has {len(seeds)} items, for {count} envs. Give one for each.")
    return None if seeds == [None] * count else seeds


def check_options(envs: VecEnv, options: Options) -> None:
    """Refuse options for an env that would not get them."""
    takes_them = batches.rows_on(envs, "gymnasium")
    for row, own in options.items():
        if not takes_them[row]:
            raise UsageError(
                f"Only Gymnasium envs take reset options, so {own!r} would be ignored by env "
                f"{row} of {envs!r}. Set the env's fields when you make it, draw them for each "
                "episode with randomize=, or pass backend='gymnasium' to make_vec."
            )


class ResetPlan:
    """What one call of an export's `reset` asks of each env.

    A Gymnasium env is given its very seed and options. A native env is given the stream that its
    seed stands for. Any other takes a seed only with the key of a whole reset.

    Attributes:
        mask: the envs to reset.
        seeded: those of them that have a seed.
        has_arguments: those that have a seed or options, so that no earlier start can serve.
    """

    def __init__(self, envs: VecEnv, mask: np.ndarray, seed: Seed, options: Options) -> None:
        self._envs, self.mask, self.seed = envs, mask, seed
        self._options = {row: own for row, own in options.items() if mask[row]}
        check_options(envs, self._options)
        given = [one is not None for one in seed] if isinstance(seed, list) else seed is not None
        self.seeded = mask & np.array(given)
        self.has_arguments = self.seeded.copy()
        self.has_arguments[list(self._options)] = True

        self.gymnasium, self.native = (batches.rows_on(envs, one) for one in ("gymnasium", "jax"))
        self.others = ~self.gymnasium & ~self.native
        need_one_seed = self.others & self.seeded
        if need_one_seed.any() and not (self.seeded.all() and self._are_consecutive()):
            raise UsageError(
                f"One int seeds the whole batch of {envs!r}, and it cannot seed "
                f"{faults.name_envs(np.flatnonzero(need_one_seed))} in another way. "
                "Pass one int with no reset_mask, or make the batch with backend='gymnasium'."
            )

    def key(self, generator: np.random.Generator) -> jax.Array:
        """The key for a whole reset: from the seed, or else from the generator's next draw."""
        if not self.seeded.all():
            words = _words(int(generator.integers(2**64, dtype=np.uint64)))
        elif self._are_consecutive():
            words = _words(self._seed_of(0))
        else:
            words = np.random.SeedSequence(self.seed).generate_state(2)  # type: ignore[arg-type]
        return jax.random.wrap_key_data(jnp.asarray(words, jnp.uint32), impl="threefry2x32")

    def pass_seeds(self, rows: np.ndarray) -> None:
        """Give the Gymnasium envs among `rows` their seed, None too, for the coming reset."""
        accesses = {}
        for row in np.flatnonzero(rows & self.gymnasium).tolist():
            keywords = {"seed": self._seed_of(row), "options": self._options.get(row)}
            accesses[row] = Access("next_reset", "reset", kwargs=keywords)
        if accesses:
            self._envs._access(accesses)

    def rewind(self, state: PyTree, rows: np.ndarray) -> PyTree:
        """`state`, with each seeded native env among `rows` just before its seed's first start."""
        rows = rows & self.native & self.seeded
        if not rows.any():
            return state
        if isinstance(self.seed, list):  # Each as a batch of its own, so equal seeds start alike.
            words, ids = [_words(one or 0) for one in self.seed], np.zeros(len(rows))
        else:
            words, ids = [_words(self._seed_of(0))], batches.seed_ids(self._envs)
        arrays = np.array(words, np.uint32), ids.astype(np.uint32)
        return jit_for(self._envs, _rewound)(state, rows, *arrays)

    def _seed_of(self, row: int) -> Any:
        if isinstance(self.seed, list):
            return self.seed[row]
        return None if self.seed is None else self.seed + row

    def _are_consecutive(self) -> bool:
        """Whether the seeds, of which none is None, are `s + i`."""
        first = self._seed_of(0)
        return self.seed == first or self.seed == list(range(first, first + len(self.mask)))


def _words(seed: int) -> Sequence[int] | np.ndarray:
    """The two words of the key for `seed`. With x64 off, `jax.random.key` keeps only 32 bits."""
    return divmod(seed, 2**32) if seed < 2**64 else np.random.SeedSequence(seed).generate_state(2)


def _rewound(
    envs: VecEnv,
    state: PyTree,
    mask: Bool[Array, " envs"],
    words: UInt32[Array, "#envs 2"],
    ids: UInt32[Array, " envs"],
) -> PyTree:
    left, right = jnp.broadcast_to(words, (len(ids), 2)).T
    seeds = threefry.fold_in(left, right, ids)
    tasks = (task for task, backend in enumerate(envs.spec.backends) if backend == "jax")

    def rewind(node: Any) -> Any:
        if not isinstance(node, NativeState):
            return node
        rows = np.flatnonzero(envs.task_ids == next(tasks))
        pairs = zip(seeds, node.seed, strict=True)
        seed = tuple(jnp.where(mask[rows], new[rows], old) for new, old in pairs)
        episode = jnp.where(mask[rows], jnp.uint32(0), node.next_episode)
        prefetched = node.prefetched and node.prefetched.spent(episode)
        return node.replace(seed=seed, next_episode=episode, prefetched=prefetched)

    return jax.tree.map(rewind, state, is_leaf=lambda node: isinstance(node, NativeState))
