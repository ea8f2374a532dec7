"""Offline data: checking it, and appending its episodes to a ring."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from jaxtyping import PyTree

from jaxenvs.core import memory, spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import padding
from jaxenvs.core.info.columns import columns, from_columns
from jaxenvs.core.offline_arrays import exactly
from jaxenvs.core.timestep import RAW_FIELDS, Transition, raw_fields_in
from jaxenvs.numerics.columns import all_finite
from jaxenvs.replay import cuts, dealing, transitions
from jaxenvs.replay.ring import BufferState, Ring
from jaxenvs.replay.sampling import Sample
from jaxenvs.replay.source import Source
from jaxenvs.vector.guards import space_of
from jaxenvs.wrappers import agent_axis
from jaxenvs.wrappers.recorded import Rewrapping

_UNWRAPPED = (
    "extend takes the steps of the batch without its wrappers, and applies those itself. If the "
    "data has been through them, pass apply_wrappers=False."
)


class Data:
    """Transitions on the host, and where their episodes lie.

    The usable rows are numbered column by column.

    Attributes:
        rows: `[T, M]` transitions, with the raw values of any learning normaliser.
        count: the usable rows.
        starts: the number of each episode's first row. What follows a cut counts as an episode.
    """

    def __init__(self, data: Transition, method: str, stride: int | None = None) -> None:
        axes = transitions.leading_axes(data)
        trees.check_concrete(data, method)
        if len(axes) != 2 or 0 in axes or isinstance(data, Sample):
            raise UsageError(
                f"{method} takes [T, N] transitions, with each column's steps in order, as "
                "rollout, from_minari and Transition.from_arrays give them. This is a "
                f"{type(data).__name__} of {list(axes)}."
            )
        raw = {name: getattr(data, x) for name, x in RAW_FIELDS.items() if x in raw_fields_in(data)}
        self._raw = raw.keys()
        self.rows = jax.tree.map(np.asarray, data.replace(**raw))
        steps = self.rows.replace(info=None, reset_info=None, aux=None)
        usable, opens, is_bad = (np.asarray(x).T.ravel() for x in _find_episodes(steps, stride))
        if is_bad.any():
            column, step = divmod(is_bad.argmax(), axes[0])
            raise UsageError(
                f"The action, reward or next_obs of data[{step}, {column}] is not finite. Mend it, "
                "or set valid to false in that row."
            )
        self._places = np.flatnonzero(usable).astype(np.int32)
        self.starts = np.flatnonzero(opens[usable])
        self.count = len(self._places)
        if not self.count:
            raise UsageError(f"The data for {method} has no row that is valid and has no fault.")

    def at(self, numbers: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The time and the column of these rows."""
        return np.divmod(self._places[numbers], len(self.rows.valid))[::-1]

    def row_layout(self) -> Transition:
        """The shapes and dtypes of one row."""
        rows = self.rows.replace(aux=None, relabeled=None)
        like = trees.without_axes(jax.eval_shape(lambda rows: rows, rows), 2)
        info = from_columns(columns(like.info), padding.FLAG)
        return like.replace(info=info, reset_info=info)

    def fit(self, ring: Ring, rewrapping: Rewrapping | None) -> None:
        """Give the rows the shapes of the batch that they stand for, and its totals."""
        self._check_raw(ring.source, is_wrapped=rewrapping is None)
        envs = rewrapping.bare if rewrapping else ring.source.envs
        like, rows = ring.like if envs is None else transitions.row_layout(envs), self.rows
        names = ("obs", "action", "next_obs")
        remedy = "Use data of the same env." if envs is ring.source.envs else _UNWRAPPED
        fitted = {x: _fitted(x, getattr(rows, x), getattr(like, x), remedy) for x in names}
        rows = rows.replace(**fitted)
        if envs is not None and envs.single_action_space is not None:
            spaces.map_space(self._check_choices, space_of(envs), rows.action, path="data.action")
        totals = {name: self._total(name) for name in like.episode_totals or ()}
        aux = None if ring.like.aux is None else rows.aux
        self.rows = rows.replace(episode_totals=totals or None, aux=aux)

    def _check_raw(self, source: Source, is_wrapped: bool) -> None:
        """Raw fields show that the data comes from a batch with learning normalisers."""
        for one in source.all_normalizers if self._raw else ():
            for name in one._fields:
                if one._learns and name not in self._raw:
                    raise UsageError(
                        f"The data has raw fields, but data.{RAW_FIELDS[name]} is None, so its "
                        f"{name} may be scaled already. Set that field to the raw values."
                    )
                if is_wrapped and not one._learns and name in self._raw:
                    raise UsageError(
                        f"The data's {name} was scaled while a normaliser was learning, but this "
                        "buffer's is frozen. Extend a buffer of the learning batch instead."
                    )

    def _check_choices(self, path: str, space: Any, actions: np.ndarray) -> None:
        """A learner would index with an action that its env lacks, and JAX would not complain."""
        if isinstance(space, Discrete | MultiDiscrete):
            (low, high), actions = spaces.bounds(space), actions[self.at(np.s_[:])]
            if (is_outside := (actions < low) | (actions > high)).any():
                raise UsageError(
                    f"{path} holds {actions[is_outside][0]}, which is outside the batch's {space}. "
                    "Make the batch with the options that the data was recorded with."
                )

    def _total(self, name: str) -> np.ndarray:
        if name not in self.rows.info:
            raise UsageError(
                f"The batch has totals=[{name!r}], but the data has no such info. Add it with "
                "data.replace(info=jaxenvs.Info(...)), or make the batch without totals."
            )
        if name in (self.rows.episode_totals or ()):
            return self.rows.episode_totals[name]
        at, values = self.at(np.s_[:]), self.rows.info[name]
        sums, totals = np.cumsum(values[at], 0, np.float64), np.zeros(values.shape, np.float32)
        before = (sums - values[at])[self.starts]
        totals[at] = sums - np.repeat(before, np.diff(self.starts, append=self.count), 0)
        return totals

    def append_to(
        self, ring: Ring, stored: BufferState, history: int, add: Callable[..., Any]
    ) -> tuple[Any, int]:
        """Deal the episodes out through `add`, in place. Also gives how many rows were lost."""
        starts = self.starts
        ends = starts + np.diff(starts, append=self.count)
        # Where an episode's start is missing, so is what the wrappers would show for a few steps.
        lengths = np.maximum(ends - starts - history * ~self.rows.first[self.at(starts)], 0)
        ages = len(self.rows.valid) - 1 - self.at(ends - 1)[0]
        envs, spans = dealing.deal(ring, stored, dealing.Spans(ends, lengths, ages))

        def append(stored: BufferState, numbers: np.ndarray) -> BufferState:
            rows = np.maximum(numbers, 0).ravel()
            start = starts[np.searchsorted(starts, rows, "right") - 1]
            window = np.maximum(rows - np.arange(history, -1, -1)[:, None], start)
            return add(stored, trees.rows(self.rows, self.at(window)), numbers)

        table = dealing.queue(envs, spans, np.ones(ring.num_envs, bool))
        row_bytes = (history + 1) * memory.size_of(trees.without_axes(self.rows, 2))
        total = ring.count(stored) + int(lengths.sum())
        stored = dealing.write(ring, stored, table, append, row_bytes)
        return stored, total - ring.count(stored)


def as_added(
    ring: Ring, rewrapping: Rewrapping | None, window: Transition, numbers: jax.Array
) -> Transition:
    """Traced: `[steps, envs]` transitions, from what `Data.append_to` gives its `add`."""
    rows = rewrapping.apply(window) if rewrapping else trees.rows(window, -1)
    rows = dealing.marked(agent_axis.split(rows, ring.num_envs), numbers)
    blank = jax.tree.map(jnp.zeros_like, trees.with_axes(ring.like.aux, *numbers.shape))
    return rows.replace(aux=blank) if rows.aux is None else rows


@functools.partial(jax.jit, static_argnums=1)
def _find_episodes(data: Transition, stride: int | None) -> tuple[jax.Array, ...]:
    obs = data.next_obs if data.obs is None else data.obs
    data = transitions.with_steps_checked(data, trees.without_axes(obs, 2))
    usable = cuts.usable_rows(data)
    is_gap = cuts.find_gaps(data, stride)[0] | (cuts.last_before(usable) < 0)
    is_bad = usable & ~all_finite((data.action, data.reward, data.next_obs), 2)
    return usable, cuts.opening_rows(data, is_gap), is_bad


def _fitted(name: str, tree: PyTree, like: PyTree, remedy: str) -> PyTree[np.ndarray]:
    """Axes of size one may be missing or spare, and integers may have been saved as floats."""

    def sizes(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: str([size for size in leaf.shape if size != 1]), tree)

    def fit(keys: Any, values: np.ndarray, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        values = values.reshape(values.shape[:2] + wanted.shape)
        return exactly(f"data.{name}{jax.tree_util.keystr(keys)}", values, wanted.dtype)

    found = trees.without_axes(tree, 2)
    if sizes(found) != sizes(like):
        raise UsageError(
            f"A row of data.{name} is {jax.tree.map(trees.describe, found)}, but must be "
            f"{jax.tree.map(trees.describe, like)}. {remedy}"
        )
    return jax.tree.map_with_path(fit, tree, like)
