"""`rollout`: a policy and a batch in one `scan`."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from jaxenvs.core import faults, memory, trees
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.info import bundles
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import Transition, VecTimeStep
from jaxenvs.core.vec_env import VecEnv, jit_for
from jaxenvs.loops import policies
from jaxenvs.numerics import varying

Start = TypeVar("Start", bound=tuple[PyTree, ...])  # `(state, ts)` or `(state, ts, carry)`.

_POLICY_STREAM = 2**31 - 1  # No env has this index.


class _Plan(NamedTuple):
    steps: int
    has_aux: bool
    is_nested: bool
    is_wide: bool  # Looking for wide infos would double the time of a short call.

    def closed(self, tree: PyTree) -> PyTree:
        return bundles.closed(tree) if self.is_wide else tree

    def opened(self, tree: PyTree) -> PyTree:
        return bundles.opened(tree) if self.is_wide else tree


def rollout(
    envs: VecEnv,
    policy: policies.Policy,
    start: Start,
    key: PRNGKeyArray,
    steps: int,
    *,
    has_aux: bool = False,
) -> tuple[Start, Transition]:
    """Run a policy for `steps` steps, in one compiled loop.

    Args:
        envs: the batch.
        policy: `(key, ts) -> actions`, or with a carry `(key, ts, carry) -> (actions, carry)`.
            It clears its own carry where `ts.first` is true.
        start: `(state, ts)`, as `envs.reset` or an earlier rollout gave, or `(state, ts, carry)`.
        key: gives a key for each call of the policy. It may be the one given to `reset`.
        steps: how many steps to take.
        has_aux: the policy returns one more value, last, which is stacked into `traj.aux`.

    Returns:
        The next `start`, and a `Transition` with leading axes `[steps, num_envs]`.

    Raises:
        UsageError: if the trajectory would not fit in memory.
        FaultError: when called directly, if this run had faults other than restarts. What it
            would have returned is in `error.result`.

    Examples:
        >>> import jaxenvs
        >>> envs, key = jaxenvs.make_vec("CartPole-v1", 2), jax.random.key(0)
        >>> (state, ts), traj = rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, 5)
        >>> traj.obs.shape, traj.reward.shape
        ((5, 2, 4), (5, 2))
    """
    if not (
        isinstance(start, tuple) and len(start) in (2, 3) and isinstance(start[1], VecTimeStep)
    ):
        raise UsageError(
            "rollout's third argument must be (state, ts), as envs.reset(key) returns it, or "
            "(state, ts, carry)."
        )
    key, steps = as_key(key), whole_number("steps", steps, minimum=0)
    policy = policies.as_pytree(policy, key, *start[1:])
    run = jit_for(envs, _rollout, "plan")
    plan = _Plan(steps, has_aux, trees.is_tracing(), bundles.is_wide(start[1].info))
    result, flags = plan.opened(run(policy, plan.closed(start), key, plan=plan))
    if not trees.is_traced(flags):
        faults.raise_any(flags, repr(envs), ignore=faults.Fault.RESTARTED, result=result)
    return result


def _rollout(
    envs: VecEnv, policy: policies.Policy, start: Start, key: jax.Array, plan: _Plan
) -> tuple[tuple[Start, Transition], jax.Array]:
    def advance(loop: Any, key: jax.Array) -> tuple[Any, Transition]:
        (state, ts, *carry), flags = plan.opened(loop)
        actions, carry, aux = policies.act(envs, policy, key, ts, tuple(carry), plan.has_aux)
        state, next_ts = envs.step(state, actions)
        transition = Transition.between(ts, actions, next_ts).replace(aux=aux)
        loop, transition = plan.closed(
            (((state, next_ts, *carry), flags | next_ts.fault), transition)
        )
        return varying.alike(loop), transition

    # The key may also have reset the envs, whose seeds are the keys that it splits into.
    key = jax.random.fold_in(key, _POLICY_STREAM)
    first = start, jnp.zeros_like(start[1].fault)
    first = varying.for_loop(first, lambda loop: advance(loop, key))
    (end, flags), traj = jax.lax.scan(advance, first, jax.random.split(key, plan.steps))
    # Inside a caller's jit, XLA stores only the fields that are used. The keys always are.
    stored = 8 * plan.steps + (0 if plan.is_nested else memory.size_of(traj))
    remedy = "Take fewer steps in each call, and pass on the start that it returns."
    memory.check_fits(f"A rollout of {plan.steps:,} steps", stored, remedy, mesh=envs.mesh)
    return (end, traj), flags
