"""Giving transitions new goals, and the rewards and endings that go with them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxenvs.core import faults, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.goal import PairFunction, for_each_pair, goal_mismatch, has_goals
from jaxenvs.core.info import Info
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv, check_one_agent
from jaxenvs.her.audit import Audit


class Hindsight:
    """The functions that score a batch's new goals: the user's, else the env's if they apply."""

    def __init__(
        self, envs: VecEnv, reward_fn: PairFunction | None, terminated_fn: PairFunction | None
    ) -> None:
        check_one_agent(envs, "jaxenvs.her needs")
        if not has_goals(envs.single_observation_space):
            raise UsageError(
                f"Hindsight needs Dict observations with achieved_goal and desired_goal, but "
                f"{envs!r} has {envs.single_observation_space}. Use a goal env, and if it must be "
                "flattened, do that in the network."
            )
        if mismatch := goal_mismatch(envs.single_observation_space):
            raise UsageError(f"In {envs!r}, {mismatch}")
        if envs.capabilities.copies_goal:
            raise UsageError(
                f"{envs!r} computes other parts of its observations from desired_goal, and they "
                "would still show the old goal in hindsight. Compute them in the network."
            )
        functions = {"reward": reward_fn, "terminated": terminated_fn}
        self._given = {field: fn for field, fn in functions.items() if fn is not None}
        for field, function in self._given.items():
            if not callable(function):
                raise UsageError(f"{field}_fn must be a function of one pair, not {function!r}.")
        left = [field for field in functions if field not in self._given]
        self._goals = envs.goals
        self._own = tuple(field for field in left if _uses_own(envs, field))
        self.audit = Audit(envs, self._own)

    def apply(
        self, rows: Transition, goals: PyTree[Array], chosen: Bool[Array, "*batch"]
    ) -> Transition:
        """Aim the `chosen` rows at `goals`."""

        def aim(obs: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
            return {**obs, "desired_goal": trees.where(chosen, goals, obs["desired_goal"])}

        results = self.compute(rows.next_obs["achieved_goal"], goals, rows.info, chosen)
        changed = {
            field: jnp.where(chosen, values, getattr(rows, field).astype(values.dtype))
            for field, values in results.items()
        }
        is_spoilt = chosen & ~jnp.isfinite(changed["reward"])
        changed["fault"] = rows.fault | faults.flag(Fault.NONFINITE_REWARD, is_spoilt)
        return rows.replace(
            obs=aim(rows.obs), next_obs=aim(rows.next_obs), relabeled=chosen, **changed
        )

    def compute(
        self,
        achieved: PyTree[Array],
        desired: PyTree[Array],
        info: Info,
        needed: Bool[Array | np.ndarray, "*pairs"],
    ) -> dict[str, jax.Array]:
        """The reward of each pair, and whether it terminates if the goal has a say in that."""
        try:
            results = {
                field: for_each_pair(function, f"{field}_fn", field, achieved, desired, info)
                for field, function in self._given.items()
            }
            if self._goals is not None and self._own:
                results |= self._goals.compute(self._own, achieved, desired, info, needed)
        except KeyError as error:
            raise UsageError(
                f"A goal function reads a key that these transitions lack: {error.args[0]}. "
                "Record the infos with them, or pass functions that do without."
            ) from error
        return results


def _uses_own(envs: VecEnv, field: str) -> bool:
    """Whether the env's function recomputes this field. One that would be wrong is refused."""
    goals, obstacle = envs.goals, None
    if len(envs.task_names) > 1:
        obstacle = "it mixes tasks, which need not share their goal functions"
    elif field == "terminated" and envs.capabilities.ending_obstacle:
        obstacle = envs.capabilities.ending_obstacle
    elif goals is None or not goals.defines(field):
        if field == "terminated":
            return False
        obstacle = "its env has no compute_reward (a native one must subclass jaxenvs.GoalEnv)"
    else:
        able = envs.capabilities  # Other rewards do not change what terminates.
        wrapping = able.relabel_obstacle if field == "reward" else able.goal_obstacle
        obstacle = wrapping or goals.obstacle(field)
    if obstacle:
        raise UsageError(
            f"Hindsight cannot recompute the {field} of {envs!r} by itself, as {obstacle}. Pass "
            f"{field}_fn=lambda achieved_goal, desired_goal, info: ..., written in JAX for one "
            "pair of goals as this batch shows them."
        )
    return True
