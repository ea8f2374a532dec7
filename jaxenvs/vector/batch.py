"""`Batch`: the `VecEnv` that `make_vec` returns, over any backend."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from jaxenvs.core import faults, guards, placement, threefry, trees
from jaxenvs.core.backend import Backend, Command, HostBackend, SpilledInfo
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.keys import as_key
from jaxenvs.core.spec import Spec
from jaxenvs.core.take import as_indices
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.vector import joined_spaces, overlap, sharding
from jaxenvs.vector.ledger import Ledger, merge_repeats, record_reset, record_step
from jaxenvs.vector.mixed import MixedHostBackend

_NO_LIMIT = np.iinfo(np.int32).max


class BatchState(struct.PyTreeNode):
    """A batch's state. Treat it as opaque."""

    backend: PyTree
    ledger: Ledger
    queue: Any = None  # Host batches: the steps in flight.


class Batch(VecEnv):
    """Checks each call's arguments, runs the backend, and keeps the ledger."""

    is_learning = copies_goal = False

    def __init__(
        self,
        backend: Backend,
        spec: Spec,
        *,
        max_episode_steps: int | None = None,
        autoreset: bool = True,
        action_repeat: int = 1,
        mesh: jax.sharding.Mesh | None = None,
        seed_ids: np.ndarray | None = None,
    ) -> None:
        self._backend, self._max_episode_steps = backend, max_episode_steps
        self._seed_ids = seed_ids  # After `take`: each env's index in the original batch.
        self.spec, self.mesh = spec, mesh
        self.autoreset, self.action_repeat = autoreset, action_repeat
        self.goals, self.has_lives = backend.goals, backend.has_lives
        self.relabel_obstacle = "it repeats actions" if action_repeat > 1 else None
        self.num_envs, self.backend = backend.num_envs, backend.name

        tasks = backend.tasks
        self.task_ids, self.task_names = backend.task_ids, tuple(task.name for task in tasks)
        self.single_observation_space = backend.observation_space
        self.single_action_space = joined_spaces.shared_action_space(tasks)

        limits = [max_episode_steps or task.max_episode_steps or _NO_LIMIT for task in tasks]
        self._limits = np.int32(
            limits[0] if len(set(limits)) == 1 else np.take(limits, self.task_ids)
        )
        self.has_time_limit = all(
            limit < _NO_LIMIT or task.ends_by_itself
            for limit, task in zip(limits, tasks, strict=True)
        )

        self._jit_reset = sharding.compile_over(self, Batch._reset, shared_arguments=1)
        self._jit_step = sharding.compile_over(self, Batch._step)
        self._jit_reset_where = sharding.compile_over(self, Batch._reset_where)
        self._jit_send = jax.jit(self._send)
        self._jit_recv = jax.jit(self._recv, static_argnums=1)

    # These grow with the batch, and most programs never read them.
    @functools.cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        return joined_spaces.batched_action_space(self._backend.tasks, self.task_ids)

    @functools.cached_property
    def action_mask(self) -> np.ndarray | None:  # type: ignore[override]
        return joined_spaces.action_mask(self._backend.tasks, self.task_ids)

    def __repr__(self) -> str:
        counts = np.bincount(self.task_ids, minlength=len(self.task_names))
        tasks = ", ".join(f"{n} x {name}" for n, name in zip(counts, self.task_names, strict=True))
        return f"VecEnv({tasks}, backend={self.backend!r})"

    def reset(self, key: jax.Array) -> tuple[BatchState, VecTimeStep]:
        ids = jnp.arange(self.num_envs) if self._seed_ids is None else self._seed_ids
        return self._jit_reset(as_key(key), ids, self._backend.constants)

    def _reset(
        self, key: jax.Array, seed_ids: jax.Array, constants: PyTree
    ) -> tuple[BatchState, VecTimeStep]:
        # Threefry from here on, whatever the key: `rbg` draws would depend on the batch's size.
        root = threefry.words(key)
        seeds = jnp.stack(threefry.fold_in(*root, seed_ids), axis=-1)
        inner, view = self._backend.reset(seeds, constants)
        count = len(seed_ids)
        blank = Ledger.blank(count, autoreset=self.autoreset, has_lives=self._backend.has_lives)
        ledger, ts = record_reset(blank, view, jnp.ones(count, bool))
        queue = overlap.Queue.empty(count) if isinstance(self._backend, HostBackend) else None
        return BatchState(inner, ledger, queue), ts

    def reset_where(self, state: BatchState, mask: Any) -> tuple[BatchState, VecTimeStep]:
        self._check_state(state)
        return self._jit_reset_where(self._bind(state), guards.as_mask("mask", mask, self.num_envs))

    def _reset_where(self, state: BatchState, mask: jax.Array) -> tuple[BatchState, VecTimeStep]:
        inner, view = self._backend.reset_where(self._idle(state, "reset_where"), mask)
        ledger, ts = record_reset(state.ledger, view, mask)
        return state.replace(backend=inner, ledger=ledger), ts

    def step(
        self, state: BatchState, actions: PyTree, active: Any = None
    ) -> tuple[BatchState, VecTimeStep]:
        self._check_state(state)
        actions = guards.conform(self, actions, self.num_envs)
        if active is not None:
            active = guards.as_mask("active", active, self.num_envs)
        to_read = (state.ledger.stopped, actions, active)
        if not trees.is_traced((state, actions, active)) and placement.is_local(to_read):
            asked = True if active is None else np.asarray(active)
            guards.refuse_invalid(self, actions, asked & ~self._stopped(state))
        return self._jit_step(self._bind(state), actions, active)

    def _step(
        self, state: BatchState, actions: PyTree, active: jax.Array | None
    ) -> tuple[BatchState, VecTimeStep]:
        actions, bad_action = guards.sanitize(self, actions)

        def inner_step(state: BatchState, active: jax.Array) -> tuple[BatchState, VecTimeStep]:
            command = self._command(state.ledger, actions, active)
            inner, outcome = self._backend.step(self._idle(state, "step"), command)
            ledger, ts = record_step(state.ledger, outcome, command.active, bad_action)
            return state.replace(backend=inner, ledger=ledger), ts

        def repeat(_: int, so_far: tuple[BatchState, VecTimeStep]) -> Any:
            state, earlier = so_far
            state, later = inner_step(state, earlier.valid & ~earlier.done)
            return state, merge_repeats(earlier, later)

        result = inner_step(state, jnp.ones_like(bad_action) if active is None else active)
        if self.action_repeat == 1:
            return result
        return jax.lax.fori_loop(1, self.action_repeat, repeat, result)

    def _idle(self, state: BatchState, method: str) -> PyTree:
        """The backend's state. A mix with envs in flight is refused before any part has moved."""
        if not isinstance(self._backend, MixedHostBackend):
            return state.backend  # One host backend checks that itself, at no cost.
        message = overlap.IN_FLIGHT.format(method)
        return self._backend.refuse(state.backend, state.queue.is_busy(), message)

    def _command(self, ledger: Ledger, actions: PyTree, active: jax.Array) -> Command:
        _, length = ledger.totals_so_far()
        return Command(actions, ledger.running(active), length + 1 >= self._limits, self.autoreset)

    def send(self, state: BatchState, actions: PyTree, env_ids: Any) -> BatchState:
        self._check_overlap(state)
        env_ids = overlap.as_env_ids(env_ids, self.num_envs)
        actions = guards.conform(self, actions, len(env_ids))
        if not trees.is_traced((state, actions, env_ids)):
            rows = np.asarray(env_ids)
            guards.refuse_invalid(self, actions, ~self._stopped(state)[rows], rows)
        return self._jit_send(state, actions, env_ids)

    def _send(self, state: BatchState, actions: PyTree, env_ids: jax.Array) -> BatchState:
        assert isinstance(self._backend, HostBackend)
        actions, chosen = overlap.spread(actions, env_ids, self.num_envs)
        actions, bad_action = guards.sanitize(self, actions)
        queue, misuse = state.queue.push(env_ids, chosen, bad_action)
        inner = self._backend.refuse(state.backend, misuse, overlap.BAD_SEND)
        inner = self._backend.send(inner, self._command(state.ledger, actions, chosen))
        return state.replace(backend=inner, queue=queue)

    def recv(self, state: BatchState, batch_size: int) -> tuple[BatchState, VecTimeStep, jax.Array]:
        self._check_overlap(state)
        return self._jit_recv(state, whole_number("batch_size", batch_size, 1, self.num_envs))

    def _recv(self, state: BatchState, batch_size: int) -> Any:
        assert isinstance(self._backend, HostBackend)
        queue, env_ids, chosen, misuse = state.queue.pop(batch_size)
        inner = self._backend.refuse(state.backend, misuse, overlap.BAD_RECV)
        inner, outcome = self._backend.recv(inner, chosen)
        active = state.ledger.running(chosen)
        ledger, ts = record_step(state.ledger, outcome, active, queue.bad_action)
        ledger = trees.where(chosen, ledger, state.ledger)
        return BatchState(inner, ledger, queue), trees.rows(ts, env_ids), env_ids

    def take(self, state: BatchState, indices: Any) -> tuple["Batch", BatchState]:
        self._check_concrete(state, "take")
        rows = as_indices(indices, self.num_envs)
        if len(set(rows.tolist())) < len(rows):
            raise UsageError("take was given an env twice. Copies would share every random draw.")
        if state.queue is not None and state.queue.is_busy():
            raise UsageError(overlap.IN_FLIGHT.format("take"))
        state = placement.gather(state, self.mesh)
        backend, inner = self._backend.take(self._backend.bind(state.backend), rows)
        smaller = Batch(
            backend,
            _spec_of(backend, self.spec),
            max_episode_steps=self._max_episode_steps,
            autoreset=self.autoreset,
            action_repeat=self.action_repeat,
            seed_ids=rows if self._seed_ids is None else self._seed_ids[rows],
        )
        return smaller, BatchState(inner, *trees.rows((state.ledger, state.queue), rows))

    def render(self, state: BatchState, index: int = 0) -> np.ndarray:
        self._check_concrete(state, "render")
        index = whole_number("index", np.asarray(index)[()], 0, self.num_envs - 1)
        return self._backend.render(placement.gather(state.backend, self.mesh), index)

    def raise_faults(self, state: BatchState, *, ignore: int = 0) -> None:
        if not isinstance(state, BatchState):
            self._check_state(state)
        if trees.is_traced(state):
            raise UsageError("raise_faults needs a concrete state. Call it outside jit.")
        flags = placement.gather(state.ledger.faults, self.mesh)
        faults.raise_any(flags, repr(self), ignore=ignore)

    def latest_run(self) -> tuple[int, list[SpilledInfo]]:
        """See `Backend.latest_run`."""
        return self._backend.latest_run()

    def spilled_infos(self) -> list[SpilledInfo]:
        return self._backend.spilled_infos()

    def close(self) -> None:
        self._backend.close()
        if self.goals is not None:
            self.goals.close()

    def _bind(self, state: BatchState) -> BatchState:
        return state.replace(backend=self._backend.bind(state.backend))

    def _stopped(self, state: BatchState) -> np.ndarray:
        return np.zeros(self.num_envs, bool) if self.autoreset else np.asarray(state.ledger.stopped)

    def _check_state(self, state: Any) -> None:
        if not isinstance(state, BatchState):
            raise UsageError(
                f"Expected the state of {self!r}, not a {type(state).__name__}. "
                "reset and step return a pair: state, ts = envs.reset(key)."
            )
        shape = state.ledger.first.shape
        if shape != (self.num_envs,) or (state.ledger.stopped is None) != self.autoreset:
            raise UsageError(
                f"This state, for envs of shape {shape}, was not made by {self!r} with "
                f"autoreset={self.autoreset}. Pass the state that this batch last returned."
            )

    def _check_concrete(self, state: Any, method: str) -> None:
        self._check_state(state)
        if trees.is_traced(state):
            raise UsageError(f"{method} needs a concrete state. Call it outside jit.")

    def _check_overlap(self, state: Any) -> None:
        self._check_state(state)
        if not isinstance(self._backend, HostBackend):
            raise UsageError(f"send and recv need host envs throughout, unlike {self!r}. Use step.")
        if self.action_repeat > 1:
            raise UsageError(
                "send and recv do not take action_repeat. Repeat actions inside the env "
                "(frameskip= for Atari), or use step."
            )


def _spec_of(backend: Backend, spec: Spec) -> Spec:
    """The spec of a batch with the envs that `take` left this backend, grouped by task."""
    options = {name: value for name, value in spec.options.items() if name != "mesh"}
    if options.get("per_env"):
        parts = backend.constants if len(spec.ids) > 1 else [backend.constants]
        join = jnp.concatenate if trees.is_traced(parts) else np.concatenate
        options["per_env"] = jax.tree.map(lambda *rows: join(rows), *parts)
    counts = np.bincount(backend.task_ids, minlength=len(spec.ids))
    return dataclasses.replace(spec, num_envs=tuple(counts.tolist()), options=options)
