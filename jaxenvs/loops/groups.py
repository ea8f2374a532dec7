"""`rollout(groups=)`: some of a host batch's envs step while the policy acts for the others."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.timestep import Transition, VecTimeStep
from jaxenvs.core.vec_env import VecEnv, layers
from jaxenvs.loops import policies
from jaxenvs.vector import guards


class _Group(NamedTuple):
    """What a group's policy last saw and gave. Its step is in flight."""

    ts: VecTimeStep
    carry: tuple[PyTree, ...]
    actions: PyTree = None
    aux: PyTree = None


def check(envs: VecEnv, groups: object, carry: PyTree) -> int:
    """The number of groups, if this batch can be stepped in so many."""
    count = whole_number("groups", groups, 1, max(envs.num_envs, 1))
    if count == 1:
        return count
    if not envs.capabilities.can_overlap or any(map(guards.is_patched, layers(envs))):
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


def members(num_envs: int, groups: int) -> list[np.ndarray]:
    """Each group's envs. They alternate, so that every worker and every task has some of each."""
    return [np.arange(group, num_envs, groups, dtype=np.int32) for group in range(groups)]


def example(tree: PyTree, env_ids: np.ndarray) -> PyTree:
    """The shapes of a group's rows."""
    return jax.eval_shape(lambda tree: trees.rows(tree, env_ids), tree)


def scan(
    envs: VecEnv,
    each_policy: Sequence[policies.Policy],
    keep: Callable[[Transition], PyTree],
    start: Any,
    keys: jax.Array,
    plan: Any,
) -> tuple[tuple[Any, jax.Array], PyTree]:
    """The next start and the faults, and what `keep` gives for each step. `plan` is `rollout`'s."""
    ids = members(envs.num_envs, len(each_policy))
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
