"""Calling a user's policy, and passing it into a cached `jit` safely."""

import dataclasses
import dis
import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import jax
from gymnasium.spaces import Space, Tuple
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped

from jaxenvs.core import spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import describe, same_shapes
from jaxenvs.core.vec_env import VecEnv, row_shape
from jaxenvs.numerics import jaxprs, varying
from jaxenvs.vector import guards
from jaxenvs.vector.legal_actions import Rules, masked_space

Policy = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Holds the space and not the batch, which JAX's caches would then keep alive."""

    identity: int  # A space has no hash.
    space: Space[Any] = dataclasses.field(compare=False)
    masked_space: Space[Any] = dataclasses.field(compare=False)
    row_axes: int

    def __call__(self, key: PRNGKeyArray, ts: VecTimeStep, *carry: PyTree) -> PyTree[Array]:
        if (mask := getattr(ts, "action_mask", None)) is None:
            actions = spaces.sample(self.space, key)
        else:
            actions = Rules(self.masked_space, mask.shape[self.row_axes :]).sample(
                mask, as_key(key)
            )
        return (actions, *carry) if carry else actions


def random_policy(
    envs: VecEnv,
) -> Callable[[PRNGKeyArray, VecTimeStep], PyTree[Shaped[Array, "envs ..."]]]:
    """The policy `(key, ts) -> actions` that samples each env's own action space.

    It draws only actions that `ts.action_mask` allows. Given a carry, it returns that unchanged
    beside the actions.

    Args:
        envs: the batch to act in.
    """
    space, axes = envs.action_space, len(row_shape(envs, 0))
    return Partial(_Sampler(id(space), space, masked_space(envs), axes))


def act(
    envs: VecEnv,
    policy: Policy,
    key: PRNGKeyArray,
    ts: VecTimeStep,
    carry: tuple[PyTree, ...],
    has_aux: bool,
) -> tuple[PyTree, tuple[PyTree, ...], PyTree]:
    """The policy's actions, its next carry (in a tuple, empty if it has none) and its aux."""
    result = policy(key, ts, *carry)
    names = ["actions", *["carry"] * len(carry), *["aux"] * has_aux]
    if len(names) == 1:
        if isinstance(result, tuple) and not isinstance(guards.space_of(envs), Tuple):
            raise UsageError(
                f"The policy returned {len(result)} values, but only actions were expected. Pass "
                "has_aux=True to keep another, or a first carry if the policy is recurrent."
            )
        return result, (), None
    if not isinstance(result, tuple) or len(result) != len(names):
        found = f"{len(result)} values" if isinstance(result, tuple) else "one value"
        raise UsageError(f"The policy must return ({', '.join(names)}), but returned {found}.")
    if carry and not same_shapes(result[1], carry[0]):
        before, after = jax.tree.map(describe, (carry[0], result[1]))
        raise UsageError(
            f"The policy was given the carry {before} and returned {after}. Keep its structure "
            "and shapes, with a row for each env from the start."
        )
    return result[0], result[1 : 1 + len(carry)], result[-1] if has_aux else None


def as_pytree(policy: Policy, *example_args: object) -> Policy:
    """The policy as an argument for `jit`: new weights neither compile again nor go unseen.

    A `Partial` already is one. A plain function may read weights from a variable that has been
    assigned since the last call, which a cache keyed on the function would miss. So it is traced
    each time, and the arrays that it reads become the leaves.
    """
    if not callable(policy):
        raise UsageError(f"The policy must be a function (key, ts) -> actions, not {policy!r}.")
    return without_tracing(policy) or by_tracing(policy, *example_args)


def without_tracing(fn: Callable[..., Any]) -> Partial | None:
    """`as_pytree` for a function that hides no array, or else None."""
    if isinstance(fn, Partial):
        return fn
    is_plain = isinstance(fn, FunctionType) and not (fn.__defaults__ or fn.__kwdefaults__)
    return Partial(_Code(fn.__code__, fn)) if is_plain and _reads_no_variable(fn.__code__) else None


@dataclasses.dataclass(frozen=True)
class _Code:
    """A function that is known by its code alone, so that a fresh `lambda` is an old one."""

    code: CodeType
    fn: Callable[..., Any] = dataclasses.field(compare=False)

    def __call__(self, *args: PyTree) -> PyTree:
        return self.fn(*args)


@functools.lru_cache(maxsize=256)
def _reads_no_variable(code: CodeType) -> bool:
    outside = ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME", "MAKE_FUNCTION")
    return not code.co_freevars and all(i.opname not in outside for i in dis.get_instructions(code))


def by_tracing(policy: Callable[..., Any], *example_args: object) -> Partial:
    """`as_pytree` for any function."""
    program, arrays = jaxprs.hoist(policy, *example_args)
    if not varying.is_manual():
        return Partial(program, arrays)
    program, arrays = jaxprs.hoist(policy, *varying.alike(example_args, arrays))
    return Partial(_OnEachDevice(program), arrays)


@dataclasses.dataclass(frozen=True)
class _OnEachDevice:
    """Inside `shard_map`: a program that was traced with all its arguments differing by device."""

    program: jaxprs.Program

    def __call__(self, arrays: list[Array], *args: PyTree) -> PyTree:
        return self.program(arrays, *varying.alike(args, arrays))
