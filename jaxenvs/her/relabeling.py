"""`relabel`: hindsight for a whole trajectory, with no buffer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.goal import PairFunction
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.her.audit import audit_rows
from jaxenvs.her.hindsight import Hindsight
from jaxenvs.her.strategies import Strategy, as_gamma, check_strategy, choose_goals
from jaxenvs.numerics import placement, threefry
from jaxenvs.replay import cuts, devices, transitions
from jaxenvs.replay.episodes import Episodes


def relabel(
    envs: VecEnv,
    traj: Transition,
    key: PRNGKeyArray,
    strategy: Strategy = "future",
    *,
    reward_fn: PairFunction | None = None,
    terminated_fn: PairFunction | None = None,
    gamma: ArrayLike | None = None,
) -> Transition:
    """Give every valid, unfaulted row a goal that its own episode achieved.

    Args:
        envs: the batch whose goal functions recompute `reward` and `terminated`.
        traj: `[T, N]` transitions, each column one env's steps in order. `N` is free.
        key: a random key.
        strategy: as for `Buffer`. An episode counts as far as it lies within `traj`, up to a cut.
        reward_fn: `(achieved_goal, desired_goal, info) -> reward` for one pair, in JAX. It
            replaces the env's `compute_reward`.
        terminated_fn: the same for `compute_terminated`.
        gamma: for "geometric". By default 0.99. It may be traced.

    Returns:
        `traj` with new desired goals, rewards and `terminated` in the rows marked `relabeled`.

    Raises:
        UsageError: if the env's own functions do not give the rewards or endings in `traj`.
            Under `jit` that is an `EnvWarning`.

    Examples:
        >>> import jaxenvs
        >>> envs, key = jaxenvs.make_vec("PointReach-v0", 2), jax.random.key(0)
        >>> _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, 3)
        >>> relabel(envs, traj, key, "final").reward[-1].tolist()  # The last step meets its goal.
        [0.0, 0.0]
    """
    check_strategy(strategy)
    if gamma is not None and strategy != "geometric":
        raise UsageError('gamma= is for strategy="geometric". Pass that, or leave gamma out.')
    gamma = as_gamma(gamma)
    hindsight = Hindsight(envs, reward_fn, terminated_fn)
    axes = transitions.leading_axes(traj)
    if len(axes) != 2:
        raise UsageError(
            f"relabel needs the leading axes [T, N], not {list(axes)}. For one env's steps, add "
            "an axis: jax.tree.map(lambda x: x[:, None], traj)."
        )
    traj = trees.detached(traj)
    transitions.check_info(traj.info, axes, "traj.info")
    traj = transitions.with_steps_checked(traj, spaces.layout(envs.single_observation_space))
    if 0 in axes:
        return traj.replace(relabeled=jnp.zeros(axes, bool))
    mesh = None if envs.mesh is None or axes[-1] % envs.mesh.size else envs.mesh
    traj = placement.place(mesh, traj, 1)
    stride = cuts.stride_of(envs)
    # A function may read variables that have changed since, so it is traced each time.
    draw = _draw_goals if callable(strategy) or trees.is_traced(gamma) else _jit_draw_goals
    goals, chosen = draw(traj.replace(aux=None), as_key(key), strategy, gamma, stride, mesh)
    relabeled = hindsight.apply(traj, goals, chosen)
    if hindsight.audit.fields:
        hindsight.audit.check(audit_rows(traj.replace(aux=None)), mesh)
    return relabeled


def _draw_goals(
    traj: Transition,
    key: jax.Array,
    strategy: Strategy,
    gamma: Any,
    stride: int | None,
    mesh: Mesh | None,
) -> tuple[PyTree, jax.Array]:
    def draw(traj: Transition, key: jax.Array) -> tuple[PyTree, jax.Array]:
        steps, count = shape = traj.valid.shape
        time, env = (jax.lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
        is_gap, _ = cuts.find_gaps(traj, stride)
        episodes, slot, episode = Episodes.empty(count, steps).record(traj, is_gap)
        bits, _ = threefry.block(*threefry.words(key), time, devices.first_env(mesh, count) + env)
        goal_slot = choose_goals(episodes, strategy, gamma, env, slot, episode, bits)
        time_of_slot = jnp.zeros_like(time).at[slot, env].set(time, mode="drop")
        goal_time = time_of_slot.at[goal_slot, env].get(mode="clip")
        chosen = slot < steps
        goals = trees.rows(traj.next_obs["achieved_goal"], (goal_time, env))
        return trees.zero_unless(chosen, goals), chosen

    return placement.on_each_device(mesh, draw, (1, None), 1)(traj, key)


_jit_draw_goals = jax.jit(_draw_goals, static_argnums=(2, 3, 4, 5))
