"""What a wrapper runs before and after the batch inside it. Pure, and compiled by `Wrapper`.

The rules that every wrapper must keep are here: a paused env's row does not change, a row that
is no transition has no reward, and a bad action or a non-finite result is a fault.
"""

import functools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh

from jaxenvs.core import guards, placement, threefry, trees
from jaxenvs.core.faults import Fault
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree
from jaxenvs.wrappers import bad_actions
from jaxenvs.wrappers.hooks import is_same

if TYPE_CHECKING:
    from jaxenvs.wrappers.wrapper import Wrapper


class Rows(struct.PyTreeNode):
    """What a wrapper keeps for each env. Fields that it does not need are None."""

    memory: PyTree
    faults: jax.Array  # The flags that this wrapper raised since `reset`.
    stopped: Any  # Without autoreset: ended, so that an action for it is ignored.
    shown: Any = None  # The last `obs` and `obs_mask` that this wrapper gave.


class WrapperState(struct.PyTreeNode):
    """A wrapped batch's state. Treat it as opaque."""

    inner: PyTree
    rows: Rows
    shared: PyTree
    owner: str = struct.field(pytree_node=False)


def after_reset(wrapper: "Wrapper", key: jax.Array, ts: VecTimeStep) -> Any:
    """The wrapper's first shared part, rows and time step."""

    def start(root: Any, by_env: Any) -> Any:
        ids, ts = by_env
        keys = threefry.wrap(*threefry.block(*root, _stream(wrapper), ids))
        memory, shared = wrapper._start(keys, ts)
        no = jnp.zeros_like(ts.first)
        tracks_stops = wrapper._acts and not wrapper.autoreset
        rows = Rows(memory, jnp.zeros_like(ts.fault), no if tracks_stops else None)
        return _observe(wrapper, shared, (rows, ts, ~no))

    ids = jnp.arange(wrapper.num_envs) if wrapper._seed_ids is None else wrapper._seed_ids
    return _run(wrapper.mesh, start, threefry.words(key), (ids.astype(np.uint32), ts))


def _stream(wrapper: Any) -> np.uint32:
    """A word that parts a wrapper's keys from the envs' (0), and from any other wrapper's."""
    name, twins = type(wrapper).__name__, 0
    while hasattr(wrapper := wrapper.envs, "envs"):
        twins += type(wrapper).__name__ == name
    return np.uint32(zlib.crc32(f"{name} {twins}".encode()) | 1)


def before_step(wrapper: "Wrapper", rows: Rows, actions: PyTree, active: Any, env_ids: Any) -> Any:
    """The next memory, the actions to pass on, and which running envs got a bad one."""

    def act(_: None, by_env: Any) -> Any:
        memory, stopped, actions, active = by_env
        actions, is_bad = guards.sanitize(wrapper, actions, env_ids)
        running = jnp.ones_like(is_bad) if active is None else active
        running = running if stopped is None else running & ~stopped
        updated, actions = wrapper._act(memory, actions, env_ids)
        actions = bad_actions.spoil(wrapper, actions, is_bad)
        return None, (trees.where(running, updated, memory), actions, is_bad & running)

    chosen = _pick((rows.memory, rows.stopped), env_ids)
    _, (memory, actions, is_bad) = _run(wrapper.mesh, act, None, (*chosen, actions, active))
    return _put(rows.memory, memory, env_ids), actions, is_bad


def after_call(
    wrapper: "Wrapper", rows: Rows, shared: PyTree, ts: VecTimeStep, mask: Any, env_ids: Any
) -> Any:
    """The shared part, rows and time step after a step, a `recv`, or a reset of `mask`."""
    moved = (ts.valid if mask is None else mask) | ((ts.fault & int(Fault.RESTARTED)) != 0)
    observe = functools.partial(_observe, wrapper)
    shared, (chosen, ts) = _run(wrapper.mesh, observe, shared, (_pick(rows, env_ids), ts, moved))
    return shared, (_put(rows, chosen, env_ids), ts)


def _observe(wrapper: "Wrapper", shared: PyTree, by_env: Any) -> Any:
    rows, raw, moved = by_env
    memory, shared, ts = wrapper._observe(rows, shared, raw, moved)
    fault, shown = jnp.zeros_like(ts.fault), None

    if not is_same((ts.obs, ts.obs_mask, ts.next_obs), (raw.obs, raw.obs_mask, raw.next_obs)):
        if wrapper._remembers_obs(memory):
            shown = ts.obs, ts.obs_mask
            shown = shown if rows.shown is None else trees.where(moved, shown, rows.shown)
            ts = ts.replace(obs=shown[0], obs_mask=shown[1])
        ts = ts.replace(next_obs=trees.where(ts.valid, ts.next_obs, ts.obs))
        fault |= guards.flag(Fault.NONFINITE_OBS, moved & ~guards.all_finite((ts.obs, ts.next_obs)))
    if ts.reward is not raw.reward:
        ts = ts.replace(reward=trees.zero_unless(ts.valid, ts.reward))
        fault |= guards.flag(Fault.NONFINITE_REWARD, moved & ~jnp.isfinite(ts.reward))
    if wrapper._can_overflow:
        ts, rows = ts.replace(fault=ts.fault | fault), rows.replace(faults=rows.faults | fault)

    if rows.stopped is not None:
        rows = rows.replace(stopped=jnp.where(moved, ts.done, rows.stopped))
    return shared, (rows.replace(memory=trees.where(moved, memory, rows.memory), shown=shown), ts)


def _run(mesh: Mesh | None, fn: Callable[..., Any], shared: PyTree, by_env: PyTree) -> Any:
    """Call `fn(shared, by_env)`, which returns such a pair too, on each device's rows."""
    return placement.on_each_device(mesh, fn, (None, 0), (None, 0))(shared, by_env)


def _pick(tree: PyTree, env_ids: Any) -> PyTree:
    return tree if env_ids is None else trees.rows(tree, env_ids)


def _put(tree: PyTree, chosen: PyTree, env_ids: Any) -> PyTree:
    if env_ids is None:
        return chosen
    return jax.tree.map(lambda whole, part: whole.at[env_ids].set(part), tree, chosen)
