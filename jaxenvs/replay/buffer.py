"""`Buffer`: replay for any batch, with n-step returns, priorities and sequences."""

import functools
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxenvs.core import memory, trees
from jaxenvs.core.conform import real_number
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.timestep import Transition
from jaxenvs.core.vec_env import VecEnv, check_one_agent
from jaxenvs.numerics import placement
from jaxenvs.replay import arguments, offline, sampling, steps, transitions
from jaxenvs.replay.frame_ring import FrameRing, ReplayState
from jaxenvs.replay.sampling import Sample
from jaxenvs.replay.source import Source
from jaxenvs.replay.steps import Steps
from jaxenvs.replay.view import View
from jaxenvs.wrappers.moments import Statistics

_MOST_STEPS = 1024


class Buffer(View[ReplayState]):
    """A replay buffer for a batch. Like the batch, it is an object that jitted code closes over.

    Args:
        envs: the batch, with the wrappers that the transitions come through.
        capacity: the rows over all envs. Each env has an equal share, rounded down, and overwrites
            its own oldest. A transition takes a row, and each episode one more.
        n_step: the most steps that a sampled row spans.
        gamma: the discount for each step. It may be traced.
        alpha: a row is drawn in proportion to `priority ** alpha`. With 0, all are alike.
        info_keys: the keys of `info` and `reset_info` to keep. Those in `totals=` always are.
        aux_example: one env's `traj.aux` for one step. With it, that is kept too.
        stacked_frames: how many frames an observation stacks on its first axis. By default, as
            `envs.capabilities` says. It changes the memory, and never what is sampled.

    Attributes:
        capacity: the rows, after rounding.
        nbytes: the memory that `init` will allocate.

    Examples:
        >>> import jaxenvs
        >>> envs, key = jaxenvs.make_vec("CartPole-v1", 2), jax.random.key(0)
        >>> _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, 5)
        >>> buffer = Buffer(envs, capacity=100, n_step=2, gamma=0.5)
        >>> batch = buffer.sample(buffer.add(buffer.init(), traj), key, 64)
        >>> sorted(set(zip(batch.reward.tolist(), batch.discount.tolist())))
        [(1.0, 0.5), (1.5, 0.25)]
    """

    _ring: FrameRing

    def __init__(
        self,
        envs: VecEnv,
        capacity: int,
        *,
        n_step: int = 1,
        gamma: ArrayLike = 0.99,
        alpha: float = 0.0,
        info_keys: Collection[str] = (),
        aux_example: PyTree = None,
        stacked_frames: int | None = None,
    ) -> None:
        check_one_agent(envs, "jaxenvs.replay.Buffer needs")
        source = Source(envs)
        like = transitions.row_layout(source.envs)  # type: ignore[arg-type]
        options = n_step, gamma, alpha, info_keys, aux_example, stacked_frames
        self._build(source, like, capacity, *options)

    @classmethod
    def from_data(
        cls,
        data: Transition,
        capacity: int | None = None,
        *,
        n_step: int = 1,
        gamma: ArrayLike = 0.99,
        alpha: float = 0.0,
        info_keys: Collection[str] = (),
        aux_example: PyTree = None,
        stacked_frames: int = 1,
    ) -> tuple[Self, ReplayState]:
        """A buffer of offline data, and its state. It needs no batch. Not under `jit`.

        Args:
            data: `[T, M]` transitions, for any `M`. They are stored as they are, or if a learning
                normaliser scaled them, raw.
            capacity: by default, just what the data needs. Give more to `extend` it later.
            n_step: as for `Buffer`.
            gamma: likewise.
            alpha: likewise.
            info_keys: likewise.
            aux_example: likewise.
            stacked_frames: how many frames an observation stacks, so that each is stored once.

        Examples:
            >>> data = Transition.from_arrays([0, 1], [0, 0], [1, 4], [1, 2], [0, 1], [0, 0])
            >>> buffer, stored = Buffer.from_data(data, n_step=2, gamma=0.5)
            >>> sorted(set(buffer.sample(stored, jax.random.key(0), 64).reward.tolist()))
            [3.0, 4.0]
        """
        rows, buffer = offline.Data(data, "from_data"), cls.__new__(cls)
        needed = rows.count + whole_number("stacked_frames", stacked_frames) * len(rows.starts)
        options = n_step, gamma, alpha, info_keys, aux_example, stacked_frames
        capacity = needed if capacity is None else capacity
        buffer._build(Source(None), rows.row_layout(), capacity, *options)
        return buffer, buffer._extended(buffer.init(), rows, wraps=False, donate=True)

    def _build(self, source: Source, like: Transition, capacity: int, *options: Any) -> None:
        n_step, gamma, alpha, info_keys, aux_example, stacked_frames = options
        self._n_step = whole_number("n_step", n_step, 1, _MOST_STEPS)
        self._gamma = real_number("gamma", gamma, 0, 1, may_be_traced=True)
        like = arguments.kept_part(like, info_keys, aux_example)
        depth = arguments.depth_of(source.envs, like.obs, stacked_frames)
        self._ring = FrameRing(source, capacity, like, depth, real_number("alpha", alpha, 0, 1))
        self.capacity, self.nbytes = self._ring.capacity, self._ring.nbytes
        self._make_jits()

    def _make_jits(self) -> None:
        self._jit_add, self._jit_aux = jax.jit(self._add), jax.jit(self._with_aux)
        self._jit_sample = jax.jit(self._sample, static_argnums=4)
        self._jit_sequences = jax.jit(self._sequences, static_argnums=(3, 4, 5))
        self._jit_steps = jax.jit(self._steps, static_argnums=(3, 4))
        reprioritize = self._on_each_device(self._ring.reprioritize, (0, None, None), 0)
        self._jit_reprioritize = jax.jit(reprioritize)

    @property
    def n_step(self) -> int:
        """The most steps that a sampled row spans."""
        return self._n_step

    @property
    def gamma(self) -> float:
        """The discount for each step."""
        return self._gamma

    @property
    def alpha(self) -> float:
        """The exponent of the priorities."""
        return self._ring.alpha

    def __repr__(self) -> str:
        return (
            f"Buffer(capacity={self.capacity:_}, n_step={self.n_step}, gamma={self.gamma}, "
            f"alpha={self.alpha}, nbytes={self.nbytes:_})"
        )

    def add(self, stored: ReplayState, traj: Transition) -> ReplayState:
        """Append transitions, leaving out invalid and faulted rows.

        It works in place inside a compiled loop, or if `stored` is donated:
        `jax.jit(buffer.add, donate_argnums=0)`. Otherwise it copies the buffer. In a loop, add
        first and then draw: a draw that the actions do not follow from would force a copy too.

        Args:
            stored: the buffer's latest state.
            traj: `[T, N]` or `[N]` transitions. Add them in order. A missing step cuts the episode.
        """
        if isinstance(traj, Sample) and traj.valid.ndim == 1:
            raise UsageError("add takes each env's steps in order, and not the rows of a sample.")
        traj = self._ring.to_add(stored, traj)
        traj = traj.replace(aux=None) if self._ring.like.aux is None else traj
        return self._jit_add(*trees.detached((stored, traj)))

    def _add(self, stored: ReplayState, traj: Transition) -> Any:
        return self._ring.append(stored, transitions.fitted(traj, self._ring.like))

    def can_sample(self, stored: ReplayState, length: int = 1) -> Bool[Array, ""]:
        """Whether any transition is stored, or any sequence, of transitions or of `Steps`.

        Args:
            stored: the buffer's latest state.
            length: of the sequence.
        """
        self._ring.check(stored)
        return jnp.any(trees.detached(stored.frames.live) >= self._length(length))

    def sample(
        self,
        stored: ReplayState,
        key: PRNGKeyArray,
        batch_size: int,
        beta: ArrayLike = 0.4,
        *,
        stats: Statistics | None = None,
    ) -> Sample:
        """Draw transitions, with replacement.

        Args:
            stored: the buffer's latest state.
            key: a random key.
            batch_size: the rows to draw. Over a mesh, every device gets them all.
            beta: from 0 to 1, how far `weight` undoes the priorities' bias. It may be traced.
            stats: under a learning normaliser, `wrappers.statistics(state)`, to scale the rows by.

        Returns:
            `[batch_size]` rows. `reward` is the discounted sum of up to `n_step` steps, and so is
                each info in the batch's `totals=`. `next_obs`, the flags of an ending, the other
                infos and the episode's totals are those of the last of them.

        Raises:
            UsageError: if the buffer is empty. Under `jit`, no row is `valid` then.
        """
        batch_size = self._check_draw(stored, batch_size, 1)
        beta = real_number("beta", beta, 0, 1, may_be_traced=True)
        beta = beta.astype(np.float32).clip(0, 1) if trees.is_traced(beta) else np.float32(beta)
        return self._jit_sample(*self._given(stored, key, stats), beta, batch_size)

    def _sample(self, stored: ReplayState, key: Any, stats: Any, beta: Any, count: int) -> Sample:
        self._check_fits(f"batch_size={count:_}", count)
        draw = functools.partial(sampling.transitions, count=count)
        powers = sampling.powers_of(self.gamma, self.n_step)
        return self._draw(draw, stored, key, stats, powers, beta)

    def update_priorities(
        self,
        stored: ReplayState,
        index: Int[ArrayLike, "*rows"],
        priority: Float[ArrayLike, "*rows"],
    ) -> ReplayState:
        """Give sampled rows new priorities. It works in place as `add` does.

        A row that has since been overwritten is passed over, and so is a priority that is not
        finite. With `alpha=0` it changes nothing.

        Args:
            stored: the buffer's latest state.
            index: a sample's `index`.
            priority: one for each, such as its TD error. Its sign is ignored.
        """
        self._ring.check(stored)
        index, priority = arguments.priorities(index, priority)
        if not self.alpha:
            return stored
        stored = trees.detached(stored)
        return stored.replace(priorities=self._jit_reprioritize(stored, index, priority))

    def sample_sequences(
        self,
        stored: ReplayState,
        key: PRNGKeyArray,
        batch_size: int,
        length: int,
        *,
        within_episode: bool = False,
        stats: Statistics | None = None,
    ) -> Sample:
        """Draw runs of one env's consecutive steps, uniformly, whatever `n_step` and `alpha` are.

        Args:
            stored: the buffer's latest state.
            key: a random key.
            batch_size: the sequences to draw.
            length: the steps in each.
            within_episode: stop at an episode's end or the newest row, and pad with zeros that are
                not `valid`. Otherwise sequences go on into the next episode, and `first` marks it.
            stats: as for `sample`.

        Returns:
            `[length, batch_size]` rows.

        Raises:
            UsageError: if no such sequence is stored. Under `jit`, no row is `valid` then.
        """
        if not isinstance(within_episode, bool | np.bool_):
            raise UsageError(f"within_episode must be True or False, not {within_episode!r}.")
        length = whole_number("length", length) if within_episode else self._length(length)
        batch_size = self._check_draw(stored, batch_size, 1 if within_episode else length)
        given = self._given(stored, key, stats)
        return self._jit_sequences(*given, batch_size, length, bool(within_episode))

    def _sequences(
        self, stored: ReplayState, key: Any, stats: Any, count: int, length: int, within: bool
    ) -> Sample:
        self._check_fits(f"batch_size={count:_} with length={length:_}", count * length)
        options: Any = {"count": count, "length": length, "within_episode": within}
        draw = functools.partial(sampling.sequences, **options)
        return self._draw(draw, stored, key, stats, sampling.powers_of(self.gamma, 1))

    def sample_steps(
        self,
        stored: ReplayState,
        key: PRNGKeyArray,
        batch_size: int,
        length: int,
        *,
        stats: Statistics | None = None,
    ) -> Steps:
        """Draw runs of one env's consecutive observations, uniformly, as world models take them.

        Args:
            stored: the buffer's latest state.
            key: a random key.
            batch_size: the sequences to draw.
            length: the rows in each. They go on into the next episode, and none is padding.
            stats: as for `sample`.

        Returns:
            `[length, batch_size]` rows, each with the true reward of arriving there.

        Raises:
            UsageError: if no such sequence is stored. Under `jit`, no row is `valid` then.
        """
        self._ring.check(stored)
        length, count = self._length(length, spare=1), whole_number("batch_size", batch_size)
        drawn = self._jit_steps(*self._given(stored, key, stats), count, length)
        self._check_holds(drawn.valid, 1, f"no {length:,} observations of one env")
        return drawn

    def _steps(self, stored: ReplayState, key: Any, stats: Any, count: int, length: int) -> Steps:
        self._check_fits(f"batch_size={count:_} with length={length:_}", count * length)
        draw = functools.partial(steps.draw, count=count, length=length)
        return self._draw(draw, stored, key, stats)

    def update_aux(
        self, stored: ReplayState, index: Int[ArrayLike, "*rows"], aux: PyTree
    ) -> ReplayState:
        """Give drawn rows a new `aux`, such as fresh latents. It works in place as `add` does.

        A row that has since been overwritten is passed over, and so is the index -1. A row that is
        given twice gets the later value.

        Args:
            stored: the buffer's latest state.
            index: a draw's `index`.
            aux: like `aux_example`, with the axes of `index` in front.
        """
        self._ring.check(stored)
        index, aux = arguments.new_aux(index, aux, self._ring.like.aux)
        stored = trees.detached(stored)
        return stored.replace(matrices=self._jit_aux(stored, index, aux)) if index.size else stored

    def _with_aux(self, stored: ReplayState, index: jax.Array, aux: PyTree) -> Any:
        aux = jax.tree.map(lambda leaf: leaf.reshape(index.size, *leaf.shape[index.ndim :]), aux)
        write = self._on_each_device(self._ring.with_aux, (0, None, None), 0)
        return write(stored, index.ravel(), jax.lax.stop_gradient(aux))

    def _draw(self, fn: Callable[..., Any], stored: ReplayState, *shared: PyTree) -> Any:
        draw = functools.partial(fn, self._ring)
        return self._on_each_device(draw, (0, *[None] * len(shared)), None)(stored, *shared)

    def _on_each_device(self, fn: Callable[..., Any], *axes: Any) -> Callable[..., Any]:
        return placement.on_each_device(self._ring.mesh, fn, *axes)

    def _length(self, length: object, spare: int = 0) -> int:
        rows = whole_number("length", length)
        if rows + spare > self._ring.slots:
            raise UsageError(
                f"length={rows:_} can never be drawn: each env keeps {self._ring.slots:,} rows. "
                "Raise the capacity, or shorten the sequences."
            )
        return rows

    def _check_fits(self, what: str, rows: int) -> None:
        nbytes = rows * (memory.size_of(self._ring.like) + 4 * self.n_step)
        memory.check_fits(what, nbytes, "Draw fewer rows at a time.")

    def _check_draw(self, stored: ReplayState, batch_size: object, needed: int) -> int:
        self._ring.check(stored)
        count = whole_number("batch_size", batch_size)
        held = "nothing" if needed == 1 else f"no {needed:,} steps of one env"
        self._check_holds(stored.frames.live, needed, held)
        return count

    def _check_holds(self, counts: jax.Array, needed: int, held: str) -> None:
        if trees.is_traced(counts) or not placement.is_local(counts):
            return
        if np.asarray(counts).max() < needed:
            raise UsageError(
                f"The buffer holds {held} yet. Add transitions until can_sample is true, and keep "
                "what add returns: stored = buffer.add(stored, traj)."
            )
