"""`rollout`: a policy and a batch in one `scan`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxenvs.core import faults, memory, trees
from jaxenvs.core.compiles import jit_for
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.info import bundles
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import Transition, VecTimeStep, raw_fields_in
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.loops import policies
from jaxenvs.loops.engine import Engine
from jaxenvs.numerics import varying

Start = TypeVar("Start", bound=tuple[PyTree, ...])  # `(state, ts)` or `(state, ts, carry)`.

_POLICY_STREAM = 2**31 - 1  # No env has this index.
_EXPECTED = faults.Fault.RESTARTED  # The caller asked for restarts.


class _RolloutPlan(NamedTuple):
    steps: int
    has_aux: bool
    is_wide: bool  # Looking for wide infos would double the time of a short call.
    engine: Engine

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
    keep: Callable[[Transition], PyTree] | None = None,
    unroll: int | None = None,
    fused: bool = False,
    groups: int = 1,
) -> tuple[Start, Transition | Any]:
    """Run a policy for `steps` steps, in one compiled loop.

    Args:
        envs: the batch.
        policy: `(key, ts) -> actions`, or with a carry `(key, ts, carry) -> (actions, carry)`.
            It clears its own carry where `ts.first` is true.
        start: `(state, ts)`, as `envs.reset` or an earlier rollout gave, or `(state, ts, carry)`.
        key: gives a key for each call of the policy. It may be the one given to `reset`.
        steps: how many steps to take.
        has_aux: the policy returns one more value, last, which is stacked into `traj.aux`.
        keep: a function of one step's `Transition`, which has a row for each env. Only what it
            returns is stored, and that takes the trajectory's place.
        unroll: the steps in one turn of the compiled loop. By default 1 on a CPU, and up to 4 on
            an accelerator.
        fused: run all the steps as one kernel, with a GPU thread for each env. What cannot be
            served in that way is refused.
        groups: for a host batch, step it in this many parts, so that the envs of one run while
            the policy acts for another. The policy then sees the rows of one part at a time.

    Returns:
        The next `start`, and a `Transition` with leading axes `[steps, num_envs]`.

    Raises:
        UsageError: if the trajectory would not fit in memory, or `fused=True` cannot run it.
        FaultError: when called directly, if this run had faults other than restarts. What it
            would have returned is in `error.result`.

    Examples:
        >>> import jaxenvs
        >>> envs, key = jaxenvs.make_vec("CartPole-v1", 2), jax.random.key(0)
        >>> (state, ts), traj = rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, 5)
        >>> traj.obs.shape, traj.reward.shape
        ((5, 2, 4), (5, 2))
        >>> policy, keep = jaxenvs.random_policy(envs), lambda step: step.reward
        >>> _, rewards = rollout(envs, policy, (state, ts), key, 5, keep=keep)
        >>> rewards.shape
        (5, 2)
    """
    if not (
        isinstance(start, tuple) and len(start) in (2, 3) and isinstance(start[1], VecTimeStep)
    ):
        raise UsageError(
            "rollout's third argument must be (state, ts), as envs.reset(key) returns it, or "
            "(state, ts, carry)."
        )
    key, steps = as_key(key), whole_number("steps", steps, minimum=0)
    groups = _check_groups(envs, groups, start[2:])
    # The policy of each group, which may have been traced for its number of rows.
    each = _as_pytrees(policy, key, start[1:], groups if steps else 1)
    engine = Engine.choose(envs, fused=fused, unroll=unroll).sized(envs, start, each)
    plan = _RolloutPlan(steps, has_aux, bundles.is_wide(start[1].info), engine)
    if keep is not None:
        if not callable(keep):
            raise UsageError(
                f"keep must be a function of one step's Transition, not {keep!r}. "
                "Write keep=lambda step: (step.obs, step.reward)."
            )
        example = functools.partial(jit_for(envs, _transition, "plan").eval_shape, plan=plan)
        keep = policies.as_pytree(keep, lambda: (example(each, start, key),))
    run = engine.jit(envs, _rollout)
    result, flags = plan.opened(run(each, keep, plan.closed(start), key, plan=plan))
    if not trees.is_traced(flags):
        locate = functools.partial(_first_fault, result[1])
        faults.raise_any(flags, repr(envs), ignore=_EXPECTED, result=result, locate=locate)
    return result


def _first_fault(traj: object) -> str:
    """Where to start looking. Later faults often only follow from this one."""
    if not isinstance(traj, Transition) or traj.fault is None:
        return "To learn the step and the value that went wrong first, leave out keep=."
    step, env = np.argwhere(np.asarray(traj.fault) & ~int(_EXPECTED))[0].tolist()
    # A start that an autoreset gave shows only as the next step's `obs`.
    later = {"the next obs": (traj.obs, step + 1)} if step + 1 < len(traj.fault) else {}
    names = ("obs", "action", "next_obs", "reward", "episode_totals")
    places = {name: (getattr(traj, name), step) for name in names} | later
    for name, (tree, row) in places.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            values = np.asarray(leaf[row, env])
            for at in np.argwhere(~np.isfinite(values))[:1].tolist():
                part = f"{name}{jax.tree_util.keystr(path)}{at or ''}"
                return f"The first was in step {step} of env {env}, where {part} is {values[*at]}."
    return f"The first was in step {step} of env {env}: see error.result[1][{step}, {env}]."


def _step(
    envs: VecEnv, policy: policies.Policy, start: Any, key: jax.Array, plan: _RolloutPlan
) -> tuple[Any, Transition]:
    state, ts, *carry = start
    actions, carry, aux = policies.act(envs, policy, key, ts, tuple(carry), plan.has_aux)
    state, next_ts = envs.step(state, actions)
    next_ts = next_ts._with_only(raw_fields_in(ts))  # The start may have lost some.
    return (state, next_ts, *carry), Transition.between(ts, actions, next_ts).replace(aux=aux)


def _as_pytrees(policy: policies.Policy, key: jax.Array, seen: Any, groups: int) -> list[Any]:
    if groups == 1:
        return [policies.as_pytree(policy, lambda: (key, *seen))]
    ids = _group_members(len(seen[0].first), groups)

    def for_group(own: np.ndarray) -> policies.Policy:
        rows = functools.partial(jax.eval_shape, lambda tree: trees.rows(tree, own), seen)
        return policies.as_pytree(policy, lambda: (key, *rows()))

    by_size = {size: for_group(own) for size, own in {len(own): own for own in ids}.items()}
    return [by_size[len(own)] for own in ids]


def _transition(
    envs: VecEnv, each: Any, start: Any, key: jax.Array, plan: _RolloutPlan
) -> Transition:
    if len(each) == 1:
        return _step(envs, each[0], start, key, plan)[1]
    _, traj = _scan_groups(envs, each, lambda step: step, plan.closed(start), key[None], plan)
    return plan.opened(trees.rows(traj, 0))


def _rollout(
    envs: VecEnv,
    each: list[policies.Policy],
    keep: Callable[[Transition], PyTree] | None,
    start: Start,
    key: jax.Array,
    plan: _RolloutPlan,
) -> tuple[tuple[Start, PyTree], jax.Array]:
    kept_of = (lambda step: step) if keep is None else keep

    def advance(loop: Any, key: jax.Array) -> tuple[Any, PyTree]:
        start, flags = plan.opened(loop)
        start, transition = _step(envs, each[0], start, key, plan)
        loop, kept = plan.closed(((start, flags | start[1].fault), kept_of(transition)))
        return varying.alike(loop), kept

    # The key may also have reset the envs, whose seeds are the keys that it splits into.
    key = jax.random.fold_in(key, _POLICY_STREAM)
    keys = jax.random.split(key, plan.steps)
    if len(each) > 1:
        (end, flags), traj = _scan_groups(envs, each, kept_of, start, keys, plan)
    else:
        first = start, jnp.zeros_like(start[1].fault)
        first = varying.for_loop(first, lambda loop: advance(loop, key))
        (end, flags), traj = plan.engine.scan(envs, advance, first, keys, lambda loop: loop[0][:2])
    # Inside a caller's jit, XLA stores only the fields that are used. The keys always are.
    stores_all = plan.engine.fused or not plan.engine.is_nested
    stored = 8 * plan.steps + (memory.size_of(traj) if stores_all else 0)
    remedy = "Take fewer steps in each call and pass on the start that it returns, or pass keep=."
    memory.check_fits(f"A rollout of {plan.steps:,} steps", stored, remedy, mesh=envs.mesh)
    return (end, traj), flags


class _Group(NamedTuple):
    """What a group's policy last saw and gave. Its step is in flight."""

    ts: VecTimeStep
    carry: tuple[PyTree, ...]
    actions: PyTree = None
    aux: PyTree = None


def _check_groups(envs: VecEnv, groups: object, carry: PyTree) -> int:
    """The number of groups, if this batch can be stepped in so many."""
    count = whole_number("groups", groups, 1, max(envs.num_envs, 1))
    if count == 1:
        return count
    if not envs.capabilities.can_overlap:
        raise UsageError(
            f"groups= needs send and recv, which {envs!r} lacks: every env must run on the host, "
            "with no action_repeat, and no step of your own that they would skip. Leave it out."
        )
    _check_rows("The carry", carry, envs.num_envs)
    return count


def _check_rows(what: str, tree: PyTree, count: int) -> None:
    if any(jnp.shape(leaf)[:1] != (count,) for leaf in jax.tree.leaves(tree)):
        raise UsageError(
            f"{what} is {jax.tree.map(trees.describe, tree)}. With groups=, the policy acts for "
            f"some envs at a time, so each array needs a first axis of {count}, with a row for "
            "each env. Broadcast it, or leave groups out."
        )


def _group_members(num_envs: int, groups: int) -> list[np.ndarray]:
    """Each group's envs. They alternate, so that every worker and every task has some of each."""
    return [np.arange(group, num_envs, groups, dtype=np.int32) for group in range(groups)]


def _scan_groups(
    envs: VecEnv,
    each_policy: Sequence[policies.Policy],
    keep: Callable[[Transition], PyTree],
    start: Any,
    keys: jax.Array,
    plan: _RolloutPlan,
) -> tuple[tuple[Any, jax.Array], PyTree]:
    """Step some groups of a host batch while the policy acts for the others.

    Returns the next start and the faults, and what `keep` gives for each step.
    """
    ids = _group_members(envs.num_envs, len(each_policy))
    places = np.argsort(np.concatenate(ids))

    def join(parts: Sequence[PyTree]) -> PyTree:
        return trees.rows(jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts), places)

    def launch(index: int, key: jax.Array, state: PyTree, group: _Group) -> tuple[PyTree, _Group]:
        own = ids[index]
        key, policy = jax.random.fold_in(key, index), each_policy[index]
        actions, carry, aux = policies.act(envs, policy, key, group.ts, group.carry, plan.has_aux)
        # A policy that ignores what it sees, as `random_policy` does, acts for the whole batch.
        actions = jax.tree.map(
            lambda leaf: leaf[own] if jnp.shape(leaf)[:1] == (envs.num_envs,) else leaf, actions
        )
        _check_rows("The policy's aux", aux, len(own))
        return envs.send(state, actions, own), _Group(group.ts, carry, actions, aux)

    def advance(loop: Any, next_step: tuple[jax.Array, jax.Array]) -> tuple[Any, PyTree]:
        state, groups, flags = plan.opened(loop)
        key, is_due = next_step
        before, groups = groups, list(groups)
        for index, own in enumerate(ids):
            state, ts, _ = envs.recv(state, len(own))
            state, groups[index] = jax.lax.cond(
                is_due,
                lambda *now, index=index: launch(index, key, *now),
                lambda *now: now,
                state,
                groups[index]._replace(ts=ts),
            )
        transition = join(
            [
                Transition.between(old.ts, old.actions, new.ts).replace(aux=old.aux)
                for old, new in zip(before, groups, strict=True)
            ]
        )
        flags |= join([group.ts.fault for group in groups])
        return plan.closed(((state, groups, flags), keep(transition)))

    state, ts, *carry = plan.opened(start)
    groups = [_Group(*trees.rows((ts, tuple(carry)), own)) for own in ids]
    for index, group in enumerate(groups):
        state, groups[index] = launch(index, keys[0], state, group)
    first = plan.closed((state, groups, jnp.zeros_like(ts.fault)))
    next_steps = jnp.roll(keys, -1), jnp.arange(1, len(keys) + 1) < len(keys)
    last, traj = jax.lax.scan(advance, first, next_steps, unroll=plan.engine.unroll or 1)
    state, groups, flags = plan.opened(last)
    ts, carry = join([(group.ts, group.carry) for group in groups])
    return (plan.closed((state, ts, *carry)), flags), traj
