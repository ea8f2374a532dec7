"""`Batch`: the `VecEnv` that `make_vec` returns, over any backend."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import PyTree

from jaxenvs.core import attributes, faults, memory, spaces, trees
from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import (
    FEWER,
    Backend,
    Command,
    Outcome,
    Overlap,
    ResetArguments,
    Spill,
    SpilledInfo,
)
from jaxenvs.core.env import Around
from jaxenvs.core.errors import UsageError, check_choice, whole_number
from jaxenvs.core.faults import Fault
from jaxenvs.core.info import bundles
from jaxenvs.core.keys import as_key
from jaxenvs.core.snapshot import Snapshot
from jaxenvs.core.spec import Spec
from jaxenvs.core.state_dicts import Settings, in_words
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import Tree
from jaxenvs.core.vec_env import OWN_AGENTS, VecEnv, layers, noted, row_shape
from jaxenvs.numerics import gradients, placement, threefry, varying
from jaxenvs.vector import checkpoints, guards, mixed, overlap, snapshots, totals
from jaxenvs.vector.action_masks import MaskSources
from jaxenvs.vector.episode_stats import EpisodeStats, merge_repeats, record_reset, record_step
from jaxenvs.vector.native import sharding
from jaxenvs.vector.options import BatchOptions, as_reset_arguments
from jaxenvs.vector.state import BatchState, HostBatchState, in_own_buffers
from jaxenvs.vector.take import as_indices

_NO_LIMIT = np.iinfo(np.int32).max
_FIXED = (  # The arguments of `make_vec`.
    *("num_envs", "backend", "max_episode_steps", "autoreset", "action_repeat", "env_kwargs"),
    *("randomize", "per_env", "reset_strategy", "mesh", "workers", "timeout", "on_error"),
    *("info_spec", "probe_steps", "reset_options", "action_masks", "runs", "totals"),
)


class Batch(VecEnv):
    """Checks each call's arguments, runs the backend, and keeps the episodes' statistics."""

    def __init__(self, backend: Backend, spec: Spec, options: BatchOptions) -> None:
        self._backend, self.spec, self._options = backend, spec, options
        self.mesh, self.autoreset = options.mesh, options.autoreset
        self.action_repeat = options.action_repeat
        self._totals = totals.shapes(backend.info_template, options.totals)
        self._has_wide_infos = bundles.is_wide(backend.info_template)
        self.num_envs, self.backend, self.goals = backend.num_envs, backend.name, backend.goals

        tasks = backend.tasks
        self.task_ids, self.task_names = backend.task_ids, tuple(task.name for task in tasks)
        self.agents = tasks[0].agents.names if tasks[0].agents else None
        self.single_observation_space = backend.observation_space
        self.single_action_space = mixed.shared_action_space(tasks)
        self._masks = MaskSources(backend, spec.options.get("action_masks"))

        # A step holds the old state and the new, and two observations.
        obs_bytes = memory.size_of(spaces.layout(self.single_observation_space))
        nbytes = 2 * self.num_envs * (backend.row_bytes + obs_bytes * len(self.agents or [0]))
        memory.check_fits(f"A batch of {self.num_envs:,} envs", nbytes, FEWER, mesh=self.mesh)

        limit = options.max_episode_steps
        limit = _NO_LIMIT if limit == -1 else limit  # As in Gymnasium.
        limits = [limit or task.max_episode_steps or _NO_LIMIT for task in tasks]
        self._limits_by_task = limits
        self._limits = np.int32(
            limits[0] if len(set(limits)) == 1 else np.take(limits, self.task_ids)
        )
        self._capabilities = backend.capabilities.replace(
            can_overlap=backend.capabilities.can_overlap and self.action_repeat == 1,
            has_time_limit=all(
                limit < _NO_LIMIT or task.ends_by_itself
                for limit, task in zip(limits, tasks, strict=True)
            ),
            relabel_obstacle="it repeats actions" if self.action_repeat > 1 else None,
        )
        self._make_jits()

    def _make_jits(self) -> None:
        compile_over = functools.partial(sharding.compile_over, self.mesh, self._backend)
        self._jit_reset = compile_over(self._reset, shared_arguments=1)
        self._jit_step = compile_over(self._step)
        self._jit_reset_where = compile_over(self._reset_where)
        self._jit_snapshot = compile_over(self._copy_out)
        self._jit_restore = compile_over(self._copy_in)
        self._jit_send = jax.jit(self._send)
        self._jit_recv = jax.jit(self._recv, static_argnums=(1, 2))

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_built and self._capabilities.is_on_host and not hasattr(self, name):
            self._check_settable(name)
            raise UsageError(
                f"Setting {name} on {self!r} would not reach its envs. "
                f"Call envs.set_attr({name!r}, value)."
            )
        super().__setattr__(name, value)

    def _check_settable(self, name: str) -> None:
        if name == "agents":
            raise UsageError(OWN_AGENTS)
        if name in _FIXED or name in self._backend.fields():
            raise UsageError(
                f"{self!r} is compiled with its {name}, so setting it would change nothing. "
                f"Make a new batch: make_vec(envs.spec, {name}=...)."
            )

    @property
    def _overlap(self) -> Overlap:
        assert isinstance(self._backend, Overlap)
        return self._backend

    # These grow with the batch, and most programs never read them.
    @functools.cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        return spaces.batched(self.single_observation_space, row_shape(self, self.num_envs))

    @functools.cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        return mixed.batched_action_space(self._backend.tasks, self.task_ids)

    @functools.cached_property
    def action_mask(self) -> np.ndarray | None:  # type: ignore[override]
        return mixed.action_mask(self._backend.tasks, self.task_ids)

    def __repr__(self) -> str:
        counts = np.bincount(self.task_ids, minlength=len(self.task_names))
        tasks = ", ".join(f"{n} x {name}" for n, name in zip(counts, self.task_names, strict=True))
        return f"VecEnv({tasks}, backend={self.backend!r})"

    def reset(
        self, key: jax.Array, *, fields: object = None, options: object = None
    ) -> tuple[BatchState, VecTimeStep]:
        taken = self._options.seed_ids
        ids = jnp.arange(self.num_envs) if taken is None else taken
        key = as_key(key)
        asked = as_reset_arguments(self, self._backend, fields=fields, options=options)
        return self._opened(self._jit_reset(key, ids, asked))

    def _reset(
        self, backend: Backend, key: jax.Array, seed_ids: jax.Array, asked: ResetArguments | None
    ) -> tuple[BatchState, VecTimeStep]:
        # Threefry from here on, whatever the key: `rbg` draws would depend on the batch's size.
        seeds = jnp.stack(threefry.fold_in(*threefry.words(key), seed_ids), axis=-1)
        inner, observed = backend.reset(seeds, asked)
        count = len(seed_ids)
        blank = EpisodeStats.blank(
            row_shape(self, count), autoreset=self.autoreset, totals=self._totals
        )
        stats, ts = record_reset(blank, self._masks.observed(observed), jnp.ones(count, bool))
        return varying.alike((self._idle_state(inner, stats), ts), backend.fields())

    def _idle_state(self, inner: PyTree, stats: EpisodeStats) -> BatchState:
        able = self._backend.capabilities
        queue = overlap.Queue.empty(len(stats.phase)) if able.can_overlap else None
        return (HostBatchState if able.is_on_host else BatchState)(inner, stats, queue)

    def reset_where(
        self, state: BatchState, mask: object, *, fields: object = None, options: object = None
    ) -> tuple[BatchState, VecTimeStep]:
        self._check_state(state)
        mask = guards.as_mask("mask", mask, self.num_envs)
        asked = as_reset_arguments(self, self._backend, fields=fields, options=options)
        return self._opened(self._jit_reset_where(self._closed(state), mask, asked))

    def _reset_where(
        self, backend: Backend, state: BatchState, mask: jax.Array, asked: ResetArguments | None
    ) -> tuple[BatchState, VecTimeStep]:
        mask = guards.whole_for_host(self, mask)
        inner = self._unless_in_flight(state, "reset_where").backend
        inner, observed = backend.reset_where(inner, mask, asked)
        stats, ts = record_reset(state.stats, self._masks.observed(observed), mask)
        return varying.alike((self._idle_state(inner, stats), ts))

    def snapshot(self, state: BatchState) -> Snapshot:
        snapshots.check_able(self)
        self._check_state(state)
        return self._jit_snapshot(self._closed(state)).replace(_settings=self._episode_settings)

    def _copy_out(self, backend: Any, state: BatchState) -> Snapshot:
        return snapshots.of_batch(backend, self._unless_in_flight(state, "snapshot"))

    def _copy_in(self, backend: Any, *given: PyTree) -> tuple[BatchState, VecTimeStep]:
        state, snapshot, mask = guards.whole_for_host(self, given)
        state = self._unless_in_flight(state, "restore")
        state, ts = snapshots.into_batch(backend, state, snapshot, mask)
        return self._idle_state(state.backend, state.stats), ts

    restore = snapshots.restore

    def _restore(
        self, state: BatchState, snapshot: Snapshot, mask: Any, strict: bool
    ) -> tuple[BatchState, VecTimeStep]:
        self._check_state(state)
        snapshots.check_source(self, snapshot, self._episode_settings, mask, strict)
        if self._capabilities.is_on_host:
            snapshots.refuse_damaged(self, self._closed(state), snapshot, mask)
        return self._opened(self._jit_restore(self._closed(state), snapshot, mask))

    @functools.cached_property
    def _episode_settings(self) -> tuple[tuple[str, str], ...]:
        """What decides how an episode goes on, and is in no snapshot's rows."""
        return (
            *self._backend.settings(shared_only=True).items(),
            ("max_episode_steps", self._limits_in_words()),
            ("action_repeat", str(self.action_repeat)),
        )

    def step(
        self, state: BatchState, actions: PyTree, active: object = None
    ) -> tuple[BatchState, VecTimeStep]:
        self._check_state(state)
        actions = guards.conform(self, actions, self.num_envs)
        if active is not None:
            active = guards.as_mask("active", active, self.num_envs)
        mask = state.stats.action_mask
        to_read = (state.stats.stopped, state.stats.acting, actions, active, mask)
        if not trees.is_traced((state, actions, active)) and placement.is_local(to_read):
            chosen = True if active is None else np.asarray(active)
            guards.refuse_invalid(self, actions, self._asked_to_act(state, chosen), mask=mask)
        state, ts = self._opened(self._jit_step(self._closed(state), actions, active))
        return state, noted(ts)

    def _step(
        self, backend: Backend, state: BatchState, actions: PyTree, active: jax.Array | None
    ) -> tuple[BatchState, VecTimeStep]:
        state, actions, active = guards.whole_for_host(self, (state, actions, active))
        actions, bad_action = self._sanitize(state.stats, actions)

        def inner_step(state: BatchState, active: jax.Array) -> tuple[BatchState, VecTimeStep]:
            command = self._command(state.stats, actions, active)
            inner, outcome = backend.step(state.backend, command)
            stats, ts = self._record(state.stats, outcome, command.active, bad_action)
            return varying.alike((state.replace(backend=inner, stats=stats), ts))

        def repeat(
            _: int, so_far: tuple[BatchState, VecTimeStep]
        ) -> tuple[BatchState, VecTimeStep]:
            state, earlier = so_far
            goes_on = earlier.valid & ~earlier.done
            if any(isinstance(getattr(part, "env", None), Around) for part in backend.parts):
                goes_on &= ~bundles.as_info(earlier.info)["trial_done"]
            if (mask := earlier.action_mask) is not None:
                goes_on &= ~self._sanitize(state.stats, actions)[1]
                goes_on &= ~guards.has_no_action(self, mask, earlier.acting)
            if acting is not None and earlier.acting is not None:
                # One who has just come to act has chosen nothing yet.
                goes_on &= ~guards.by_env(~acting & earlier.acting)
            state, later = inner_step(state, goes_on)
            return state, merge_repeats(earlier, later)

        acting, phase = state.stats.acting, state.stats.phase
        state = self._unless_in_flight(state, "step")
        state = state.replace(queue=state.queue and state.queue.after_step())
        state, ts = inner_step(state, jnp.ones_like(bad_action) if active is None else active)
        if self.action_repeat > 1:
            state, ts = jax.lax.fori_loop(1, self.action_repeat, repeat, (state, ts))
        return guards.whole_for_host(self, in_own_buffers(state, ts, phase))

    def _sanitize(self, stats: EpisodeStats, actions: PyTree) -> tuple[PyTree, jax.Array]:
        """Valid actions, and the envs in which one was replaced."""
        actions, is_bad = guards.sanitize(self, actions, None, stats.action_mask, stats.acting)
        return actions, guards.by_env(is_bad)

    def _record(
        self,
        stats: EpisodeStats,
        outcome: Outcome,
        active: jax.Array,
        bad_action: jax.Array,
        env_ids: jax.Array | None = None,
    ) -> tuple[EpisodeStats, VecTimeStep]:
        fault = faults.flag(Fault.INVALID_ACTION, bad_action)
        if (mask := stats.action_mask) is not None:
            fault |= faults.flag(
                Fault.NO_LEGAL_ACTION, guards.has_no_action(self, mask, stats.acting)
            )
        return record_step(stats, self._masks.outcome(outcome, env_ids), active, fault)

    def _unless_in_flight(self, state: BatchState, method: str) -> BatchState:
        """`state` for the backend's next call, which is refused if an env is in flight."""
        if state.queue is None:
            return state
        message = self._busy_message(method)
        return state.replace(
            backend=self._overlap.refuse(state.backend, state.queue.in_flight, message)
        )

    def _busy_message(self, method: str) -> Callable[[int], str]:
        # Compiled code keeps this function, so it must not hold the batch.
        names = np.array(self.task_names, object)[self.task_ids]
        return functools.partial(overlap.busy_message, method, names)

    def _command(self, stats: EpisodeStats, actions: PyTree, active: jax.Array) -> Command:
        *_, length = stats.totals_so_far()
        at_limit = length + 1 >= self._limits
        return Command(actions, stats.running(active), at_limit, self.autoreset, stats.finished)

    def send(self, state: BatchState, actions: PyTree, env_ids: object) -> BatchState:
        self._check_overlap(state)
        ids = overlap.as_env_ids(env_ids, self.num_envs)
        actions = guards.conform(self, actions, len(ids))
        if not trees.is_traced((state, actions, ids)):
            rows = np.asarray(ids)
            mask = trees.rows(jax.device_get(state.stats.action_mask), rows)
            guards.refuse_invalid(self, actions, self._asked_to_act(state)[rows], rows, mask)
        return self._jit_send(state, actions, ids)

    def _send(self, state: BatchState, actions: PyTree, env_ids: jax.Array) -> BatchState:
        state, actions = guards.whole_for_host(self, (state, actions))
        assert state.queue is not None
        actions, chosen = overlap.spread(actions, env_ids, self.num_envs)
        actions, bad_action = self._sanitize(state.stats, actions)
        queue, misuse = state.queue.push(env_ids, chosen, bad_action)
        inner = self._overlap.refuse(state.backend, misuse[None], lambda _: overlap.BAD_SEND)
        inner = self._overlap.send(inner, self._command(state.stats, actions, chosen))
        return state.replace(backend=inner, queue=queue)

    def recv(
        self, state: BatchState, batch_size: int, order: str = "sent"
    ) -> tuple[BatchState, VecTimeStep, jax.Array]:
        self._check_overlap(state)
        size = whole_number("batch_size", batch_size, 1, self.num_envs)
        check_choice("order", order, overlap.ORDERS)
        state, ts, env_ids = self._opened(self._jit_recv(state, size, order))
        return state, noted(ts), env_ids

    def _recv(self, state: BatchState, *how: Any) -> tuple[BatchState, VecTimeStep, jax.Array]:
        assert state.queue is not None
        parts, ts, env_ids = overlap.receive(
            self._overlap, self._record, (state.backend, state.stats, state.queue), *how
        )
        return type(state)(*parts), ts, env_ids

    def take(self, state: BatchState, indices: object) -> tuple["Batch", BatchState]:
        self._check_concrete(state, "take")
        rows = as_indices(indices, self.num_envs)
        if len(set(rows.tolist())) < len(rows):
            raise UsageError("take was given an env twice. Copies would share every random draw.")
        state = placement.gather(state, self.mesh)
        backend, inner = self._backend.take(state.backend, rows)
        ids = rows if self._options.seed_ids is None else self._options.seed_ids[rows]
        options = dataclasses.replace(self._options, mesh=None, seed_ids=ids)
        smaller = Batch(backend, _spec_of(backend, self.spec), options)
        return smaller, type(state)(inner, *trees.rows((state.stats, state.queue), rows))

    def render(self, state: BatchState, index: int = 0) -> np.ndarray:
        self._check_concrete(state, "render")
        index = whole_number("index", np.asarray(index)[()], 0, self.num_envs - 1)
        return self._backend.render(placement.gather(state.backend, self.mesh), index)

    def raise_faults(self, state: BatchState, *, ignore: int = 0) -> None:
        if not isinstance(state, BatchState):
            self._check_state(state)
        trees.check_concrete(state, "raise_faults")
        flags = placement.gather(state.stats.faults, self.mesh)
        faults.raise_any(flags, repr(self), ignore=ignore)

    def _access(self, accesses: Mapping[int, Access]) -> dict[int, Any]:
        if trees.is_tracing():
            raise UsageError(
                "call, get_attr and set_attr act at once, so under jit they would act only while "
                "tracing. Use them between compiled calls."
            )
        for access in accesses.values():
            attributes.check(access)
        results = self._backend.access(accesses) if accesses else {}
        if self.goals is not None:
            self.goals.follow(list(accesses.values()), self.num_envs)
        return results

    state_dict, load_state_dict = checkpoints.state_dict, checkpoints.load_state_dict

    def _save(self, state: BatchState) -> dict[str, PyTree]:
        envs = self._opened(self._backend.save(self._closed(state).backend))
        return {"envs": envs, "episodes": state.stats}

    def _load(self, saved: dict[str, PyTree]) -> BatchState:
        return self._idle_state(self._backend.load(saved["envs"]), saved["episodes"])

    def _settings(self) -> Settings:
        names = ("num_envs", "autoreset", "action_repeat", "backend")
        settings = {name: str(getattr(self, name)) for name in names}
        settings |= {
            "task_ids": in_words(self.task_ids),
            "max_episode_steps": self._limits_in_words(),
        }
        # These two backends give the values that their keywords led to.
        settings |= self._keywords_in_words({*self.spec.backends} - {"jax", "ale"})
        if self._capabilities.is_on_host:
            settings["reset_options"] = in_words(self.spec.options.get("reset_options") or {})
        return settings | self._backend.settings()

    def _keywords_in_words(self, backends: set[str]) -> Settings:
        settings = {}
        for task, keywords in enumerate(self.spec.env_kwargs):
            if self.spec.backends[task] in backends:
                words = (f"{name}={in_words(keywords[name])}" for name in sorted(keywords))
                settings[f"the env_kwargs of task {task}"] = ", ".join(words) or "none"
                if isinstance(factory := self.spec.ids[task], functools.partial):
                    bound = in_words((factory.args, factory.keywords))
                    settings[f"the arguments of the partial of task {task}"] = bound
        return settings

    def _limits_in_words(self) -> str:
        limits = np.unique(self._limits_by_task)
        return " and ".join(map(str, limits)).replace(str(_NO_LIMIT), "None")

    def spills(self) -> list[Spill]:
        """The values behind `spilled_infos`, with the ids that their steps carry."""
        return self._backend.spills()

    def spilled_infos(self) -> list[SpilledInfo]:
        return [SpilledInfo(*one[:3], "/".join(one.path), one.value()) for one in self.spills()]

    def close(self) -> None:
        try:
            self._backend.close()
        finally:
            if self.goals is not None:
                self.goals.close()

    def _closed(self, state: BatchState) -> BatchState:
        """A caller's state, as compiled code takes it."""
        return trees.detached(bundles.closed(state) if self._has_wide_infos else state)

    def _opened(self, tree: Tree) -> Tree:
        return bundles.opened(tree) if self._has_wide_infos else tree

    def _asked_to_act(self, state: BatchState, active: Any = True) -> np.ndarray:
        stopped, acting = jax.device_get((state.stats.stopped, state.stats.acting))
        running = np.ones(self.num_envs, bool) if stopped is None else ~stopped
        return guards.among(running & active, acting)

    def _check_state(self, state: object) -> None:
        if not isinstance(state, BatchState):
            raise UsageError(
                f"Expected the state of {self!r}, not a {type(state).__name__}. "
                "reset and step return a pair: state, ts = envs.reset(key)."
            )
        shape = state.stats.phase.shape
        if shape != (self.num_envs,) or (state.stats.stopped is None) != self.autoreset:
            raise UsageError(
                f"This state, for envs of shape {shape}, was not made by {self!r} with "
                f"autoreset={self.autoreset}. Pass the state that this batch last returned."
            )

    def _check_concrete(self, state: BatchState, method: str) -> None:
        """For the methods that use the envs outside compiled code."""
        self._check_state(state)
        trees.check_concrete(state, method)
        if state.queue is not None and state.queue.in_flight.any():
            raise UsageError(self._busy_message(method)(int(state.queue.in_flight.argmax())))

    def _check_overlap(self, state: object) -> None:
        self._check_state(state)
        if not self._backend.capabilities.can_overlap:
            raise UsageError(f"send and recv need host envs throughout, unlike {self!r}. Use step.")
        if not self._capabilities.can_overlap:
            raise UsageError(
                "send and recv do not take action_repeat. Repeat actions inside the env "
                "(frameskip= for Atari), or use step."
            )


def while_loop_of(
    envs: VecEnv, user: str, episodes: int, steps_a_turn: int = 1, max_steps: int | None = None
) -> Callable[..., Any]:
    """`lax.while_loop` for a loop that plays at most this many episodes, and so has a gradient."""
    limit = min(max(getattr(layers(envs)[-1], "_limits_by_task", [_NO_LIMIT])), max_steps or np.inf)
    turns = None if limit == _NO_LIMIT else math.ceil(episodes * limit / steps_a_turn)
    cause = "its episodes have no bound on their length. Pass max_episode_steps= to make_vec"
    if envs.capabilities.is_on_host:
        turns, cause = None, "its envs are on the host. Use a native env"
    refusal = UsageError(
        f"No gradient can pass through {user} of {envs!r}, since {cause}, or use "
        "jax.lax.stop_gradient."
    )
    return functools.partial(gradients.while_loop, most_turns=turns, refusal=refusal)


def _spec_of(backend: Backend, spec: Spec) -> Spec:
    """The spec of a batch with the envs that `take` left this backend, grouped by task."""
    options = {name: value for name, value in spec.options.items() if name != "mesh"}
    if options.get("per_env"):
        parts = backend.constants if len(spec.ids) > 1 else [backend.constants]
        join = jnp.concatenate if trees.is_traced(parts) else np.concatenate
        options["per_env"] = jax.tree.map(lambda *rows: join(rows), *parts)
    counts = np.bincount(backend.task_ids, minlength=len(spec.ids))
    return dataclasses.replace(spec, num_envs=tuple(counts.tolist()), options=options)
