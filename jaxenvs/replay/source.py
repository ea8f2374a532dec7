"""`Source`: where a buffer's rows come from, and how its draws are scaled.

A learning normaliser's statistics move on, so rows that it had scaled would go stale. A buffer
stores what the batch would give without it, and scales each draw.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.timestep import RAW_FIELDS, Transition
from jaxenvs.core.vec_env import VecEnv, layers
from jaxenvs.replay import cuts
from jaxenvs.vector.state import shapes_of_reset
from jaxenvs.wrappers.normalize import Normalizer
from jaxenvs.wrappers.previous_step import PreviousStep
from jaxenvs.wrappers.wrapper import Wrapper


class Scale(NamedTuple):
    """Functions of vectors of stored values. That of observations also takes their masks."""

    observation: Callable[[PyTree, PyTree], PyTree] = lambda obs, mask: obs
    reward: Callable[[jax.Array], jax.Array] = lambda reward: reward

    def observations(self, rows: Any) -> Any:
        """A vector of transitions, with `obs` and `next_obs` scaled."""
        mask, next_mask = rows.obs_mask, real_in(rows.next_obs, rows.obs_mask)
        obs, next_obs = self.observation(rows.obs, mask), self.observation(rows.next_obs, next_mask)
        return rows.replace(obs=obs, next_obs=next_obs)


def real_in(next_obs: PyTree, mask: PyTree) -> PyTree:
    """A mask for `next_obs`, which has none of its own, from that of `obs`."""
    return None if mask is None else jax.tree.map(lambda x, m: m | x.astype(bool), next_obs, mask)


class Source:
    """A batch as a buffer sees it, or for offline data none.

    Attributes:
        given: the batch, or None.
        envs: that batch without its learning normalisers, whose rows are the ones to store.
        normalizers: those that were left out.
        all_normalizers: those, and the frozen ones.
    """

    def __init__(self, given: VecEnv | None, num_envs: int = 1) -> None:
        self.given, self.envs = given, given
        self.num_envs, self.mesh, self.stride = num_envs, None, None
        stack = [] if given is None else layers(given)
        self.all_normalizers = [one for one in stack if isinstance(one, Normalizer)]
        self.normalizers = [one for one in self.all_normalizers if one._learns]
        if given is not None:
            self.num_envs, self.mesh = given.num_envs, given.mesh
            self.stride = cuts.stride_of(given)
        if given is not None and self.normalizers:
            self._check_outermost(given)
            self.envs = _without_learning(given)

    def _check_outermost(self, envs: VecEnv) -> None:
        kinds = [one._kind for one in self.normalizers]
        if len(set(kinds)) < len(kinds):
            raise UsageError(f"{envs!r} has two normalisers of one kind. Keep one of them.")
        stack, ts = layers(envs), shapes_of_reset(envs)[1]
        for one in self.normalizers:
            outer = stack[: stack.index(one)]
            shows_it = one._kind == "reward" and any(isinstance(x, PreviousStep) for x in outer)
            is_opaque = not all(isinstance(x, Wrapper) for x in outer)
            if shows_it or is_opaque or getattr(ts, RAW_FIELDS[one._fields[0]]) is None:
                raise UsageError(
                    f"In {envs!r}, a wrapper changes what {type(one).__name__} gives, or overrides "
                    "a method that could. A buffer stores raw values and scales each draw, so put "
                    "the normaliser outermost, or freeze it with stats=. To clip, pass it clip=."
                )

    def raw_rows(self, traj: Transition) -> Transition:
        """The batch's transitions, as those of `envs`."""
        names = [name for one in self.normalizers for name in one._fields]
        if lost := [name for name in names if getattr(traj, RAW_FIELDS[name]) is None]:
            name, raw = lost[0], RAW_FIELDS[lost[0]]
            raise UsageError(
                f"traj.{raw} is None, but under a learning normaliser a buffer stores that, and "
                f"not {name}. Replacing {name} drops it: replace {raw} instead. For data of the "
                "bare batch, use extend. If an earlier release saved the run's raw state, first "
                "call state, ts = envs.load_state_dict(envs.state_dict(state, ts))."
            )
        return traj._with_only(()).replace(**{x: getattr(traj, RAW_FIELDS[x]) for x in names})

    def check_stats(self, stats: PyTree) -> PyTree:
        """`stats`, if it is given exactly when it is needed."""
        if self.normalizers and stats is None:
            raise UsageError(
                f"{type(self.normalizers[0]).__name__} is learning, so this buffer holds raw "
                "values, and a draw must be scaled. Pass stats=jaxenvs.wrappers.statistics(state), "
                "with the batch's latest state."
            )
        if stats is not None and not self.normalizers:
            raise UsageError(
                "stats= is for a buffer whose batch has a learning normaliser, and this one's has "
                "none. Leave it out. To scale offline data, extend a buffer of such a batch."
            )
        return trees.detached(stats)

    def scale(self, stats: PyTree) -> Scale:
        """Traced: what the normalisers would do if they were frozen at `stats`."""
        return Scale(**{one._kind: one._scaler(stats) for one in self.normalizers})


def _is_learning(envs: VecEnv) -> bool:
    return isinstance(envs, Normalizer) and envs._learns


def _without_learning(envs: Any) -> VecEnv:
    if not any(map(_is_learning, layers(envs))):
        return envs
    inner = _without_learning(envs.envs)
    return inner if _is_learning(envs) else envs._around(inner, np.arange(envs.num_envs))
