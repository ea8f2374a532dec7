"""What the normalisers share: their options, and the statistics that they start from."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Space
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.errors import UsageError
from jaxenvs.core.state_dicts import in_words
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.wrappers.arguments import real_number
from jaxenvs.wrappers.moments import Moments, Running, Statistics, Tally
from jaxenvs.wrappers.wrapper import Wrapper


class Normalizer(Wrapper):
    """Scales values of one space by their running moments."""

    per_agent = True
    _kind: str  # Its field in `Statistics`.

    def __init__(
        self,
        envs: VecEnv,
        stats: Statistics | Moments | None,
        keep_learning: bool,
        epsilon: float,
        clip: float | None,
    ) -> None:
        self._learns = stats is None or bool(keep_learning)
        super().__init__(envs)
        self._epsilon = real_number("epsilon", epsilon, 0)
        self._clip = None if clip is None else real_number("clip", clip, 0)
        self._space = space = self._space_of_values()
        if stats is None:
            self._given = spaces.map_space(
                lambda _, leaf: (np.zeros(leaf.shape), np.ones(leaf.shape), np.zeros(())), space
            )
        else:
            self._given = spaces.map_space(
                _as_moments, space, *_unpack(stats, self._kind), path="stats"
            )

    def _space_of_values(self) -> Space[Any]:
        raise NotImplementedError

    def derive_capabilities(self, inner: Capabilities) -> Capabilities:
        return inner.replace(is_learning=inner.is_learning or self._learns)

    def _settings(self) -> dict[str, str]:
        return {} if self._learns else {f"the frozen {self._kind} stats": in_words(self._given)}

    def _first_tally(self, counts_elements: bool = False) -> Tally:
        def start(_: str, leaf: Space[Any], given: Any) -> Running | None:
            if not isinstance(leaf, Box):
                return None
            mean, var, count = given
            count = jnp.broadcast_to(count, leaf.shape) if counts_elements else count
            return Running.starting_at(mean, var, count, float_for(leaf))

        return Tally(spaces.map_space(start, self._space, self._given), self._kind)

    def _limit(self, x: jax.Array) -> jax.Array:
        if self._clip is None:
            return x
        clip = jnp.asarray(self._clip, x.dtype)
        return jnp.where(jnp.isinf(x), x, jnp.clip(x, -clip, clip))


def float_for(leaf: Space[Any]) -> np.dtype[Any]:
    """The dtype of a normalised value."""
    dtype = spaces.dtype_of(leaf)
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def _unpack(stats: Any, kind: str) -> list[PyTree]:
    """The mean, variance and count. A checkpoint read without a target gives plain dicts."""
    fields = vars(stats) if isinstance(stats, Statistics | Moments) else stats
    if isinstance(fields, Mapping) and fields.get(kind) is not None:
        return _unpack(fields[kind], kind)
    if not isinstance(fields, Mapping) or fields.keys() != {"mean", "var", "count"}:
        raise UsageError(
            f"stats is a {type(stats).__name__} with no {kind} statistics. Pass what "
            "wrappers.statistics(state) gives for a batch with this normaliser, or a Moments."
        )
    return [fields["mean"], fields["var"], fields["count"]]


def _as_moments(path: str, leaf: Space[Any], *given: Any) -> Any:
    if not isinstance(leaf, Box):
        return None
    # NumPy copies belong to no mesh, and outlive a donated state.
    mean, var, count = (x if trees.is_traced(x) else np.array(x) for x in given)
    is_numeric = all(x.dtype.kind in "iuf" for x in (mean, var, count))
    if not is_numeric or {mean.shape, var.shape, count.shape or leaf.shape} != {leaf.shape}:
        raise UsageError(
            f"{path} has the mean {trees.describe(mean)}, var {trees.describe(var)} and count "
            f"{trees.describe(count)}, but one env's value has shape {leaf.shape}. Use the "
            "statistics of the same env, under the same wrappers."
        )
    if trees.is_traced(given):
        return mean, var, count
    if not all(np.isfinite(x).all() for x in (mean, var, count)) or min(var.min(), count.min()) < 0:
        raise UsageError(f"{path} must be finite, with no negative var or count.")
    return mean, var, count.astype(float)
