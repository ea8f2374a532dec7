"""How `rollout` and `evaluate` run their steps: as a lean loop, or as one fused kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import PyTree

from jaxenvs import fused as kernels
from jaxenvs import lean
from jaxenvs.core import trees
from jaxenvs.core.compiles import jit_for
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.trees import Tree
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.lean import outermost


class Engine(NamedTuple):
    """The choices for one call. They are static arguments of its `jit`."""

    fused: bool
    unroll: int | None
    is_transformed: bool  # Under a caller's `jit`, `vmap` or the like.
    is_nested: bool  # In a caller's `jit`.
    is_small: bool = False

    @classmethod
    def choose(cls, envs: VecEnv, *, fused: object, unroll: object) -> Self:
        """Check what the caller asked for, and see what is around the call."""
        if not isinstance(fused, bool | np.bool_):
            raise UsageError(f"fused must be True or False, not {fused!r}.")
        turn = None if unroll is None else whole_number("unroll", unroll)
        if fused and turn is not None:
            raise UsageError(
                "unroll= is for XLA's loop, and a fused kernel has none. Leave it out."
            )
        if fused:
            kernels.check_batch(envs)
        is_transformed = not outermost.is_outermost()
        return cls(bool(fused), turn, is_transformed, is_transformed and trees.is_tracing())

    def sized(self, envs: VecEnv, start: PyTree, policy: PyTree) -> Self:
        """For a loop over these arrays."""
        return self._replace(is_small=outermost.is_small(start, policy, envs.num_envs))

    def jit(self, envs: VecEnv, fn: Callable[..., Any]) -> Any:
        """`fn(envs, ..., plan=)`, compiled."""
        return jit_for(envs, fn, "plan", **outermost.options() if self.is_small else {})

    def scan(
        self,
        envs: VecEnv,
        step: Callable[[Tree, jax.Array], tuple[Tree, PyTree]],
        carry: Tree,
        keys: jax.Array,
        rows_of: Callable[[Tree], PyTree],
    ) -> tuple[Tree, PyTree]:
        """`jax.lax.scan`. `rows_of(carry)` is the batch's state and time step."""
        if self.fused:
            return kernels.scan(step, carry, keys, len(keys), envs.num_envs, rows_of)
        is_sharded = envs.mesh is not None
        settings = lean.Settings(envs.num_envs, is_sharded, self.is_transformed, self.unroll)
        return lean.scan(step, carry, keys, settings)

    def scan_splitting(
        self,
        envs: VecEnv,
        step: Callable[[Tree, jax.Array], tuple[Tree, PyTree]],
        start: tuple[jax.Array, Tree],
        length: int,
        rows_of: Callable[[Tree], PyTree],
    ) -> tuple[tuple[jax.Array, Tree], PyTree]:
        """`scan` from a key and a carry. Each step's key is split off the last one's remainder."""
        if not self.fused:
            key, keys = jax.lax.scan(_split_off, start[0], length=length)
            carry, ys = self.scan(envs, step, start[1], keys, rows_of)
            return (key, carry), ys

        def splitting(loop: Any, _: None) -> tuple[Any, PyTree]:
            key, own = _split_off(loop[0])
            carry, y = step(loop[1], own)
            return (key, carry), y

        return kernels.scan(
            splitting, start, None, length, envs.num_envs, lambda loop: rows_of(loop[1])
        )


def _split_off(key: jax.Array, _: None = None) -> tuple[jax.Array, jax.Array]:
    rest, own = jax.random.split(key)
    return rest, own
