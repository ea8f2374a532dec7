"""Speed trick: three ways to give ended envs their next start. All give the same results.

- `Select` resets every env on every step, and keeps the starts that it needs.
- `Prefetch` keeps each env's next start ready, and refills all when one is needed twice.
- `Gather` resets only the ended envs, a small chunk at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, PyTree, Shaped

from jaxenvs.core import trees
from jaxenvs.core.trees import Tree
from jaxenvs.numerics import fusion, jaxprs, varying
from jaxenvs.numerics.across_runs import any_of_all_runs

Inputs = tuple[PyTree, jax.Array]  # What stays fixed for an env, and an episode's number.
# From one env's inputs to that episode's start, and a flag that must be None for `Prefetch`.
Start = Callable[[PyTree, jax.Array], tuple[PyTree, jax.Array | None]]


class Select:
    """Best where a reset is nearly free, or a branch is expensive."""

    def restart(
        self, start: Start, kept: PyTree, rows: Tree, mask: jax.Array, inputs: Inputs
    ) -> tuple[PyTree, Tree]:
        """Replace the `rows` in `mask` with `start` of their inputs."""
        starts: Any = jax.vmap(start)(*inputs)

        def pick(start: jax.Array, row: jax.Array) -> jax.Array:
            return (fusion.where_flat if fusion.is_board(row) else trees.where)(mask, start, row)

        return kept, jax.tree.map(pick, starts, rows)


class Branch(Select):
    """For fused kernels, whatever the batch's own strategy: a thread resets only if it must."""

    def restart(
        self, start: Start, kept: PyTree, rows: Tree, mask: jax.Array, inputs: Inputs
    ) -> tuple[PyTree, Tree]:
        # A loop of one turn or none, since `vmap` would turn a `cond` into a `select`.
        def restart_one(row: Any, has_ended: jax.Array, origin: PyTree, episode: jax.Array) -> Any:
            last = episode + has_ended.astype(episode.dtype)
            return lax.while_loop(
                lambda loop: loop[0] != last,
                lambda loop: varying.alike((loop[0] + 1, start(origin, loop[0])), loop),
                (episode, row),
            )[1]

        return kept, jax.vmap(restart_one)(rows, mask, *inputs)


class Prefetched(struct.PyTreeNode):
    """A start for each env, and the episode that it belongs to."""

    slots: PyTree[Shaped[Array, "envs ..."]]
    episode: jax.Array

    def spent(self, next_episode: jax.Array) -> "Prefetched":
        """These starts, marked so that none is used."""
        return self.replace(episode=next_episode - 1)


class Prefetch(Select):
    """Best for cheap random resets on CPU, and costly ones on a GPU: most steps touch no key.

    Args:
        checksum: of all that a start depends on besides its inputs. It is mixed into the episode's
            number, so that a start drawn by a batch with other fields is never used.
    """

    def __init__(self, checksum: int = 0) -> None:
        self._checksum = np.uint32(checksum)

    def restart(
        self, start: Start, kept: Prefetched, rows: Any, mask: jax.Array, inputs: Inputs
    ) -> tuple[Prefetched, Any]:
        def refill() -> Prefetched:
            label = inputs[1] ^ self._checksum  # Passed in, it would cost every step a kernel.
            return varying.alike(Prefetched(jax.vmap(start)(*inputs)[0], label))

        is_spent = kept.episode != inputs[1] ^ self._checksum
        kept = lax.cond(any_of_all_runs(mask & is_spent), refill, lambda: kept)
        return kept, trees.where(mask, (kept.slots, None), rows)


class Gather(Select):
    """Best for costly resets, such as world generation."""

    def restart(
        self, start: Start, kept: PyTree, rows: Tree, mask: jax.Array, inputs: Inputs
    ) -> tuple[PyTree, Tree]:
        # A custom derivative cannot close over traced values, so hoist them all out.
        program, captured = jaxprs.hoist(start, *trees.rows(inputs, 0))
        chunk = _chunk_size(len(mask), jaxprs.traced_cost(program.jaxpr), jax.default_backend())
        return kept, _gather(program, chunk, rows, mask, inputs, captured)


def _chunk_size(count: int, reset_cost: float, platform: str) -> int:
    """A small chunk wastes few resets on padding; a large one takes fewer turns if all envs end."""
    most, share = 64, count // 128
    if platform == "cpu":  # A huge reset fills the vector units alone, and batching it is slower.
        most = min(most, int(_CHUNK_COST / max(reset_cost, 1)))
        share = max(share, min(count // 16, int(_TURN_COST / max(reset_cost, 1))))
    return max(min(share, most), 1)


def _start_rows(start: jaxprs.Program, inputs: Inputs, captured: list[jax.Array]) -> PyTree[Array]:
    if len(inputs[1]) == 1:  # Even a batch of one can compile to far slower kernels than none.
        row = start(captured, *trees.rows(inputs, 0))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row)
    return jax.vmap(functools.partial(start, captured))(*inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gather(
    start: jaxprs.Program,
    chunk: int,
    slots: Tree,
    mask: jax.Array,
    inputs: Inputs,
    captured: list[jax.Array],
) -> Tree:
    count = len(mask)
    ended_so_far = jnp.cumsum(mask, dtype=jnp.int32)

    def restart_chunk(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        handled, slots = carry
        ranks = handled + 1 + jnp.arange(chunk, dtype=jnp.int32)
        rows = jnp.searchsorted(ended_so_far, ranks)  # `count`, once the ended envs run out.
        fresh = _start_rows(start, trees.rows(inputs, jnp.minimum(rows, count - 1)), captured)
        slots = jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), slots, fresh)
        return handled + chunk, slots

    def any_left(carry: tuple[jax.Array, PyTree]) -> jax.Array:
        return any_of_all_runs(carry[0] < ended_so_far[-1])

    return lax.while_loop(any_left, restart_chunk, varying.alike((jnp.int32(0), slots)))[1]


@_gather.defjvp
def _gather_jvp(
    start: jaxprs.Program, chunk: int, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[PyTree, PyTree]:
    """A `while_loop` has no reverse mode, so differentiate the equal `Select`."""

    def select(slots: Tree, inputs: Inputs, captured: list[jax.Array]) -> Tree:
        return trees.where(primals[1], _start_rows(start, inputs, captured), slots)

    return jax.jvp(select, primals[:1] + primals[2:], tangents[:1] + tangents[2:])


STRATEGIES: dict[str, type[Select]] = {"select": Select, "prefetch": Prefetch, "gather": Gather}

# Costs count the array elements that one env's reset computes, as `jaxprs.traced_cost` does.
_TRIVIAL = 50
_COSTLY = 5_000
_CHUNK_COST = 2_000_000
_TURN_COST = 400_000  # What one turn of the loop costs on CPU, however few envs it resets.
LARGE_STATE = 256  # It decides what a state holds, so old raw checkpoints depend on it.


def choose(reset_cost: float, state_size: int, platform: str) -> str:
    """The strategy for an env's reset, from its cost, its state's elements and the device."""
    if platform != "cpu":
        # A branch waits for the device once in a step, and a loop at least twice.
        if reset_cost > 100 * _COSTLY:
            return "gather"
        return "prefetch" if reset_cost > _COSTLY and state_size <= LARGE_STATE else "select"
    if reset_cost > _COSTLY or state_size > LARGE_STATE:
        return "gather"
    return "select" if reset_cost <= _TRIVIAL else "prefetch"


def keeps_prefetched(strategy: str, state_size: int) -> bool:
    """Whether a batch's state has a `Prefetched`.

    A small one always does, so that its checkpoints open whatever is chosen on another device.
    """
    return strategy == "prefetch" or state_size <= LARGE_STATE
