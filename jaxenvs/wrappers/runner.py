"""Applying a `Transformation` before and after the batch inside a wrapper.

The rules that every wrapper must keep are here: a paused env's row does not change, a row that
is no transition has no reward, and a bad action or a non-finite result is a fault.
"""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import PyTree

from jaxenvs.core import conform, faults, old_formats, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.keys import serializing_keys
from jaxenvs.core.timestep import RAW_FIELDS, VecTimeStep
from jaxenvs.numerics import fusion, gradients, jaxprs, placement, threefry, varying
from jaxenvs.numerics.columns import all_finite
from jaxenvs.vector import guards, snapshots
from jaxenvs.vector.action_masks import Rules
from jaxenvs.wrappers import changes
from jaxenvs.wrappers.hooks import Memory, Transformation


@old_formats.converted_by(old_formats.wrapper_rows)
class Rows(struct.PyTreeNode):
    """What a wrapper keeps for each env. Fields that it does not need are None."""

    memory: PyTree
    faults: jax.Array  # The flags that this wrapper raised since `reset`.
    stopped: jax.Array | None  # Without autoreset: ended, so that an action for it is ignored.
    shown: tuple[PyTree, PyTree] | None = None  # The last `obs` and `obs_mask` that it gave.
    action_mask: jax.Array | None = None  # If this wrapper changes it.
    acting: jax.Array | None = None  # With several agents, like the next.
    finished: jax.Array | None = None
    # The step under way had its action replaced. Only `send` makes that outlast a call.
    rejected: jax.Array | None = None

    @property
    def tracks_stops(self) -> bool:
        """Whether it has `stopped`."""
        return self.stopped is not None

    def of_episodes(self) -> dict[str, PyTree]:
        """The part that a snapshot holds."""
        names = ("memory", "shown", "action_mask", "finished")
        return {name: getattr(self, name) for name in names if jax.tree.leaves(getattr(self, name))}


@serializing_keys
class WrapperState(struct.PyTreeNode):
    """A wrapped batch's state. Treat it as opaque."""

    inner: PyTree
    rows: Rows
    shared: PyTree
    owner: str = struct.field(pytree_node=False)


class HookRunner:
    """One wrapper's compiled passes. Each takes and gives its shared memory and its `Rows`.

    Args:
        wrapper: the `Wrapper`, for its spaces, its mesh and the batch inside it.
        transformation: what the wrapper does.
        depth: how many wrappers inside it have its `key_stream`.
    """

    def __init__(self, wrapper: Any, transformation: Transformation, depth: int) -> None:
        self.wrapper, self.inner, self.transformation = wrapper, wrapper.envs, transformation
        self._name = type(wrapper).__name__
        self.attribute_values = wrapper._own_values()  # Those that it is compiled with.
        # Never 0, which is the envs' own stream.
        self._stream = np.uint32(zlib.crc32(f"{transformation.key_stream} {depth}".encode()) | 1)
        self.start, self.before = jax.jit(self._start), jax.jit(self._before)
        self.after, self.restore = jax.jit(self._after), jax.jit(self._restore)

    def _start(self, key: jax.Array, seed_ids: jax.Array, ts: VecTimeStep) -> Any:
        """After `reset`: the shared memory, and the rows, the time step and any added endings."""

        def start(root: tuple[jax.Array, jax.Array], ids: jax.Array, ts: VecTimeStep) -> Any:
            init, no = self.transformation.init, jnp.zeros_like(ts.first)
            keys = threefry.wrap(*threefry.block(*root, self._stream, ids))
            memory = init(keys, ts._with_only(())) if init else Memory()
            tracks_stops = self.transformation.on_actions and not self.wrapper.autoreset
            rows = Rows(memory.per_env, jnp.zeros_like(ts.fault), no if tracks_stops else None)
            rows = rows.replace(finished=ts.agent_terminated)
            return self._observe(memory.shared, rows, ts, ~no)

        return self._run(start, threefry.words(key), seed_ids.astype(np.uint32), ts)

    def _before(
        self,
        shared: PyTree,
        rows: Rows,
        actions: PyTree,
        active: jax.Array | None,
        env_ids: jax.Array | None,
    ) -> Any:
        """The shared memory, and the rows, the actions to pass on and which were rejected."""

        def act(shared: PyTree, rows: Rows, actions: PyTree, active: Any) -> Any:
            limits = env_ids, rows.action_mask, rows.acting
            actions, is_bad = guards.sanitize(self.wrapper, actions, *limits)
            running = jnp.ones_like(rows.faults, bool) if active is None else active
            running = running if rows.stopped is None else running & ~rows.stopped
            counts = is_bad & guards.among(running, rows.acting)
            per_env = rows.memory
            if (hook := self.transformation.on_actions) is not None:

                def apply(per_env: PyTree, actions: PyTree) -> tuple[PyTree, PyTree]:
                    memory, actions = hook(Memory(per_env, shared, rows.shown), actions, env_ids)
                    return memory.per_env, actions

                hoisted = jaxprs.hoist(apply, per_env, actions)
                per_env, actions = gradients.call_where(running, *hoisted, per_env, actions)
            if rows.action_mask is None:  # With its own mask, `sanitize` has chosen a legal one.
                actions = guards.conform(self.inner, actions, len(is_bad))
                actions = guards.replace(self.inner, actions, is_bad, env_ids)
            per_env = trees.where(running, per_env, rows.memory)
            return shared, ((per_env, guards.by_env(counts)), actions, counts)

        shared, (kept, actions, is_bad) = self._run(
            act, shared, _pick(rows, env_ids), actions, active
        )
        rejected = jnp.zeros_like(rows.faults, bool) if rows.rejected is None else rows.rejected
        return shared, (_put((rows.memory, rejected), kept, env_ids), actions, is_bad)

    def _after(
        self,
        shared: PyTree,
        rows: Rows,
        ts: VecTimeStep,
        reset_mask: jax.Array | None,
        env_ids: jax.Array | None,
        finished: jax.Array | None,
    ) -> Any:
        """After a step, a `recv` or a `reset_where`: as for `_start`."""
        updated = ts.valid if reset_mask is None else reset_mask
        updated |= faults.has(ts.fault, Fault.RESTARTED)
        if ts.was_reset is not None:  # An agent's row starts when its env does.
            updated = ts.valid | ts.was_reset
        shared, (chosen, *rest) = self._run(
            self._observe, shared, _pick(rows, env_ids), ts, updated
        )
        rows = _put(rows, chosen, env_ids)
        if finished is not None and rows.finished is not None:
            rows = rows.replace(finished=finished | rows.finished)
        return shared, (rows, *rest)

    def _restore(
        self, shared: PyTree, rows: Rows, ts: VecTimeStep, saved: PyTree, mask: Any, ended: Any
    ) -> Any:
        """After a `restore`, which moves no env: as for `_start`."""

        def restore(shared: PyTree, rows: Rows, ts: VecTimeStep, *given: PyTree) -> Any:
            saved, mask, ended = given
            no, own = jnp.zeros_like(ts.first), rows.of_episodes()
            restored = rows.replace(**snapshots.fitted(saved, own, f"snapshot's {self._name}"))
            if rows.stopped is not None:
                restored = restored.replace(stopped=ended)
            chosen = ~faults.has(ts.fault, Fault.BAD_SNAPSHOT) & (True if mask is None else mask)
            return self._observe(shared, trees.where(chosen, restored, rows), ts, no)

        return self._run(restore, shared, rows, ts, saved, mask, ended)

    def _observe(self, shared: PyTree, rows: Rows, ts: VecTimeStep, updated: jax.Array) -> Any:
        own, memory = self.transformation, Memory(rows.memory, shared, rows.shown, rows.finished)
        if rows.rejected is not None:
            ts, rows = self._report_actions(ts, rows, rows.rejected)
        # A hook gets no raw fields, so that its `replace` never changes the tree.
        old, before = ts._with_only(()), memory
        memory, new = own.on_timesteps(memory, old, updated) if own.on_timesteps else (memory, old)
        changed = changes.between(old, new, self.wrapper.single_observation_space, self._name)
        ts, fault, shown, added = ts.replace(**changed), jnp.zeros_like(ts.fault), None, None
        if "obs" in changed:
            ts, rows = self._narrow(ts, rows, updated)
        if changed.keys() & {"obs", "obs_mask"}:
            obs, mask, is_apart = ts.obs, ts.obs_mask, ts.valid
            if rows.shown is not None:
                obs, mask = trees.where(updated, (obs, mask), rows.shown)
            if not own.is_exact:  # Two computations of one observation might round differently.
                obs, is_apart = fusion.settled(obs), ts.valid & (ts.done | ts.first)
            ts = ts.replace(
                obs=obs, obs_mask=mask, next_obs=trees.where(is_apart, ts.next_obs, obs)
            )
            if own.keeps_shown or jax.tree.leaves(memory.per_env):
                shown = fusion.disguised((obs, mask), ts.episode_length)
            fault |= faults.flag(Fault.NONFINITE_OBS, updated & ~all_finite((ts.obs, ts.next_obs)))
        if "reward" in changed:
            ts = ts.replace(reward=trees.zero_unless(ts.valid, ts.reward))
            fault |= faults.flag(Fault.NONFINITE_REWARD, updated & ~all_finite(ts.reward))
        if not own.stays_finite:
            ts, rows = _raise(fault, ts, rows)
        if changed.keys() & changes.ENDINGS:
            if self.inner.has_lives and own.on_timesteps:
                # A lost life has set `terminated` already, and would hide the wrapper's own.
                alive = old.replace(terminated=old.terminated & old.episode_done)
                ends_game = own.on_timesteps(before, alive, updated)[1].terminated & old.terminated
                ts = ts.replace(episode_done=ts.episode_done | ends_game)
            ts, fault, added = changes.settle_endings(old, ts)
            ts, rows = _raise(fault, changes.settle_agents(old, ts, rows.finished), rows)
        if rows.finished is not None and ts.agent_terminated is not None:
            finished = trees.zero_unless(~(updated & ts.first), rows.finished | ts.agent_terminated)
            rows = rows.replace(finished=finished)
        if changed.keys() & changes.INFOS:
            ts = changes.settle_infos(ts, updated)
        if ts.action_mask is not None:
            ts, rows = self._keep_mask(ts, rows, updated, "action_mask" in changed)

        if rows.stopped is not None:
            rows = rows.replace(stopped=jnp.where(updated, ts.done, rows.stopped))
        per_env = trees.where(updated, memory.per_env, rows.memory)
        checks_actions = own.on_actions is not None or rows.action_mask is not None
        is_kept = checks_actions and self.inner.capabilities.is_on_host
        rejected = jnp.zeros_like(updated) if is_kept else None
        rows = rows.replace(memory=per_env, shown=shown, acting=ts.acting, rejected=rejected)
        ts = ts.replace(**{RAW_FIELDS[name]: getattr(old, name) for name in own.keeps_raw})
        return memory.shared, (rows, ts, added)

    def _report_actions(
        self, ts: VecTimeStep, rows: Rows, rejected: jax.Array
    ) -> tuple[VecTimeStep, Rows]:
        """Raise the faults of the actions that `before` replaced."""
        fault = faults.flag(Fault.INVALID_ACTION, ts.valid & rejected)
        if (mask := rows.action_mask) is not None:
            is_stuck = guards.has_no_action(self.wrapper, mask, rows.acting)
            fault |= faults.flag(Fault.NO_LEGAL_ACTION, ts.valid & is_stuck)
        return _raise(fault, ts, rows)

    def _keep_mask(
        self, ts: VecTimeStep, rows: Rows, updated: jax.Array, is_changed: bool
    ) -> tuple[VecTimeStep, Rows]:
        if not is_changed:
            if self.wrapper.single_action_space != self.inner.single_action_space:
                raise UsageError(
                    f"{self._name} changes the action space, but not the action masks. In "
                    "on_timestep, change action_mask and next_action_mask alike, or set both to "
                    "None."
                )
            return ts, rows
        Rules.of(self.wrapper, ts.action_mask)  # It refuses a shape that does not fit.
        ts = changes.settle_masks(ts, rows.action_mask, updated)
        stopped = ts.done if rows.stopped is None and not self.wrapper.autoreset else rows.stopped
        return ts, rows.replace(action_mask=ts.action_mask, stopped=stopped)

    def _narrow(self, ts: VecTimeStep, rows: Rows, updated: jax.Array) -> tuple[VecTimeStep, Rows]:
        """Cast the observations to their space's dtypes. One that does not fit is a fault."""
        space = self.wrapper.single_observation_space
        for name, counts in (("obs", updated), ("next_obs", ts.valid)):
            obs, overflowed = conform.narrow_to_space(getattr(ts, name), space, axes=1)
            ts = ts.replace(**{name: obs})
            if overflowed is not None:
                ts, rows = _raise(faults.flag(Fault.OBS_OVERFLOW, counts & overflowed), ts, rows)
        return ts, rows

    def _run(self, fn: Callable[..., Any], shared: PyTree, *by_env: PyTree) -> Any:
        """Call `fn`, which gives a shared part and a part with rows, on each device's rows."""
        in_axes, by_env = (None, *[0] * len(by_env)), guards.whole_for_host(self.wrapper, by_env)
        with jax.named_scope(self._name):
            on_device = placement.on_each_device(self.wrapper.mesh, fn, in_axes, (None, 0))
            result = varying.alike(on_device(shared, *by_env), shared, by_env)
        # What a hook sets while it is traced is no reason to trace it again.
        self.attribute_values = self.wrapper._own_values()
        return guards.whole_for_host(self.wrapper, result)


def _raise(fault: jax.Array, ts: VecTimeStep, rows: Rows) -> tuple[VecTimeStep, Rows]:
    return ts.replace(fault=ts.fault | fault), rows.replace(faults=rows.faults | fault)


def _pick(tree: PyTree, env_ids: jax.Array | None) -> PyTree:
    return tree if env_ids is None else trees.rows(tree, env_ids)


def _put(tree: PyTree, chosen: PyTree, env_ids: jax.Array | None) -> PyTree:
    if env_ids is None:
        return chosen
    return jax.tree.map(lambda whole, part: whole.at[env_ids].set(part), tree, chosen)
