"""Calling a user's policy, and passing it into a cached `jit` safely."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend
import numpy as np
from gymnasium.spaces import Space, Tuple
from jax.tree_util import Partial

from jaxenvs.core import guards, spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree, describe
from jaxenvs.core.vec_env import VecEnv

Policy = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Holds the space and not the batch, which JAX's caches would then keep alive."""

    identity: int  # A space has no hash.
    space: Space[Any] = dataclasses.field(compare=False)

    def __call__(self, key: jax.Array, ts: VecTimeStep) -> PyTree:
        return spaces.sample(self.space, key)


def random_policy(envs: VecEnv) -> Policy:
    """The policy `(key, ts) -> actions` that samples each env's own action space."""
    return Partial(_Sampler(id(envs.action_space), envs.action_space))


def act(
    envs: VecEnv,
    policy: Policy,
    key: jax.Array,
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
    if carry and _shapes(result[1]) != _shapes(carry[0]):
        before, after = jax.tree.map(describe, (carry[0], result[1]))
        raise UsageError(
            f"The policy was given the carry {before} and returned {after}. Keep its structure "
            "and shapes, with a row for each env from the start."
        )
    return result[0], result[1 : 1 + len(carry)], result[-1] if has_aux else None


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(np.shape, tree)


def as_pytree(policy: Policy, *example_args: Any) -> Policy:
    """The policy as an argument for `jit`: new weights neither compile again nor go unseen.

    A `Partial` already is one. A plain function may read weights from a variable that has been
    assigned since the last call, which a cache keyed on the function would miss. So it is traced
    each time, and the arrays that it reads become the leaves.
    """
    if not callable(policy):
        raise UsageError(f"The policy must be a function (key, ts) -> actions, not {policy!r}.")
    if isinstance(policy, Partial):
        return policy
    traced, shapes = jax.make_jaxpr(lambda *args: policy(*args), return_shape=True)(*example_args)
    identity = (str(traced.jaxpr), tuple(map(id, _hidden_objects(traced.jaxpr))))
    return Partial(_Program(identity, jax.tree.structure(shapes), traced.jaxpr), traced.consts)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function, equal to any other that computes the same."""

    identity: Any
    results: Any
    jaxpr: Any = dataclasses.field(compare=False)  # It also keeps the ids in `identity` alive.

    def __call__(self, consts: list[Any], *args: Any) -> Any:
        run = jax.extend.core.jaxpr_as_fun(jax.extend.core.ClosedJaxpr(self.jaxpr, consts))
        return self.results.unflatten(run(*jax.tree.leaves(args)))


def _hidden_objects(jaxpr: Any) -> Iterator[Any]:
    """What a jaxpr's text leaves out: inner constants, callbacks, and arrays held inline."""
    for equation in jaxpr.eqns:
        for var in equation.invars:
            if isinstance(var, jax.extend.core.Literal) and np.ndim(var.val):
                yield var.val
        if "callback" in equation.params:
            yield equation.params["callback"]
        for param in equation.params.values():
            for inner in param if isinstance(param, tuple) else (param,):
                yield from getattr(inner, "consts", ())
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _hidden_objects(inner)
