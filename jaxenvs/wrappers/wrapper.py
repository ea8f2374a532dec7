"""`Wrapper`: a `VecEnv` that changes what goes into another, or what comes out."""

import copy
import functools
import inspect
import operator
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from gymnasium.spaces import Discrete, Space
from jaxtyping import PRNGKeyArray, PyTree

from jaxenvs.core import faults, spaces, trees
from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import SpilledInfo
from jaxenvs.core.capabilities import Capabilities
from jaxenvs.core.errors import FaultError, UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.snapshot import Snapshot
from jaxenvs.core.state_dicts import in_words
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import (
    OWN_AGENTS,
    SHORTHANDS,
    ByEnv,
    Forwarded,
    VecEnv,
    check_batch,
    has_own,
    layers,
    noted,
    row_shape,
)
from jaxenvs.numerics import placement
from jaxenvs.vector import checkpoints, episode_stats, guards, snapshots
from jaxenvs.vector.options import given
from jaxenvs.vector.take import as_indices
from jaxenvs.wrappers import agent_axis, endings, hooks, overrides
from jaxenvs.wrappers.hooks import Transformation
from jaxenvs.wrappers.runner import HookRunner, WrapperState

# The function of the protocol that each hook becomes.
_HOOKS = {"init_memory": "init", "on_action": "on_actions", "on_timestep": "on_timesteps"}
_SIZED = ("observation_space", "action_space", "action_mask")  # Made on first use.
_BOOKKEEPING = frozenset(
    {*_SIZED, "_has_state", "_changes_actions", "_is_built", "_jit_runner", "_jit_cache"}
)
_OF_EVERY_WRAPPER = {"envs", "_seed_ids", "key_stream", "per_agent", *VecEnv.__annotations__}


class Wrapper(VecEnv):
    """The base of all wrappers. On its own it changes nothing.

    A subclass overrides the hooks `on_action`, `on_timestep` and `init_memory`, each written for
    one env, and every method of the batch then applies them. To change a space, set
    `single_observation_space` or `single_action_space` in `__init__`.

    It can override `step` and the other methods instead. A method that would then skip the
    override is refused: `send` and `recv` for `step`, and `reset_where` and `restore` for
    `reset`. If its `step` sets `terminated` or `truncated`, the episode ends as if by itself.

    The hooks are compiled with the wrapper's attributes. They are compiled again after you set
    one, or edit what one holds. A checkpoint compares them too.

    Args:
        envs: the batch to wrap.

    Attributes:
        envs: the wrapped batch. Every attribute of `VecEnv` that is not set here is read from it.
        key_stream: a label for the keys that `init_memory` gets. They depend on it, and on how
            many wrappers inside have the same label and take keys too.
        per_agent: with several agents, whether the hooks get one agent's row, as if it were an
            env. By default they get one env's, with its axis over agents.

    Examples:
        >>> import jaxenvs
        >>> class Halve(Wrapper):
        ...     def on_timestep(self, memory, ts):
        ...         return memory, ts.replace(reward=ts.reward / 2)
        >>> envs = Halve(jaxenvs.make_vec("CartPole-v1", 2))
        >>> state, ts = envs.reset(jax.random.key(0))
        >>> envs.step(state, np.array([0, 1]))[1].reward.tolist()
        [0.5, 0.5]
    """

    key_stream = "Wrapper"
    per_agent = False
    _not_settings: tuple[str, ...] = ()  # Attributes that a checkpoint does not compare.
    _class_attributes: tuple[str, ...] = ()  # The plain values that subclasses define.
    _has_overrides = False  # Of the methods that give a time step.
    _seed_ids: np.ndarray | None = None  # After `take`: each env's index in the original batch.

    def __init__(self, envs: VecEnv) -> None:
        check_batch(envs, f"{type(self).__name__} wraps")
        own = self._transformation()
        for hook, function in _HOOKS.items():
            if hook != "init_memory" and self._overrides(hook) and getattr(own, function):
                raise UsageError(
                    f"{type(self).__name__} defines {hook}, which its base class never calls. "
                    "Subclass Wrapper itself, and stack the two."
                )
        self.envs = envs

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        overrides.guard(cls)
        names = set(dir(cls)) - set(dir(Wrapper)) - {"_from_mixins"}
        cls._class_attributes = tuple(
            name for name in names if not hasattr(inspect.getattr_static(cls, name), "__get__")
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name == "agents" and ("envs" not in vars(self) or value != self.agents):
            raise UsageError(OWN_AGENTS)
        super().__setattr__(name, value)

    def _check_settable(self, name: str) -> None:
        if has_own(self, name):
            return
        *stack, batch = layers(self)
        for depth, layer in enumerate(stack):
            if has_own(layer, name) and not hasattr(type(self), name):
                raise UsageError(
                    f"{name} belongs to the {type(layer).__name__} inside, so setting it here "
                    f"would change nothing. Set envs{'.envs' * depth}.{name}."
                )
            for cls in type(layer).__mro__:
                if issubclass(cls, Wrapper) and name in inspect.signature(cls).parameters:
                    raise UsageError(
                        f"{cls.__name__} is compiled with its {name}, so setting it would change "
                        f"nothing. Wrap the batch again, with {name}=."
                    )
        batch._check_settable(name)

    def _attribute_values(self) -> object:
        return self._own_values(), self.envs._attribute_values()

    def _own_values(self) -> object:
        return {name: overrides.comparable(value) for name, value in self._attributes().items()}

    def _attributes(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._class_attributes} | vars(self)
        return {name: values[name] for name in values.keys() - _BOOKKEEPING}

    def _settings(self) -> dict[str, str]:
        cls, owner = type(self), type(self).__name__
        names = [
            name
            for name in sorted(self._attributes().keys() - _OF_EVERY_WRAPPER - {*cls._not_settings})
            if not isinstance(getattr(cls, name, None), functools.cached_property)
        ]
        public = [name for name in names if not name.startswith("_")]
        return {f"the list of {owner}'s attributes": ", ".join(public) or "empty"} | {
            f"the {name.lstrip('_')} of {owner}": in_words(overrides.plain(getattr(self, name)))
            for name in (*names, "key_stream", "per_agent")
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.envs!r})"

    def init_memory(self, key: PRNGKeyArray, ts: VecTimeStep) -> PyTree:
        """One env's memory at `reset`: any pytree of arrays. By default, None.

        Args:
            key: for this env and this wrapper alone.
            ts: the env's row of the wrapped batch's time step.
        """
        return None

    def on_action(self, memory: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
        """Runs before each step of an env.

        Args:
            memory: this env's.
            action: a valid one, of this wrapper's `single_action_space`.

        Returns:
            The next memory, and the action for the wrapped batch.
        """
        return memory, action

    def on_timestep(self, memory: PyTree, ts: VecTimeStep) -> tuple[PyTree, VecTimeStep]:
        """Runs after each step of an env (`ts.valid` is true) and each reset call (it is false).

        Args:
            memory: this env's.
            ts: the env's row of the wrapped batch's time step.

        Returns:
            The next memory, and `ts` with other observations, masks, infos or reward. If it sets
            `terminated` or `truncated`, the episode ends in this step, as it would by itself.
        """
        return memory, ts

    def derive_capabilities(self, inner: Capabilities) -> Capabilities:
        """This wrapper's `capabilities`. Override it to say what the wrapper changes.

        Unless it is overridden too, a subclass that defines `on_timestep`, `step` or `recv` is
        taken to change goals and rewards, so that hindsight replay asks for its own functions.

        Args:
            inner: those of the wrapped batch.
        """
        return inner

    def _transformation(self) -> Transformation:
        """The functions that work on all rows at once. The subclass's hooks are added to them."""
        return Transformation()

    @property
    def _runner(self) -> HookRunner:
        runner = vars(self).get("_jit_runner")
        if runner is None or runner.attribute_values != self._own_values():
            own = self._transformation()
            for hook in filter(self._overrides, _HOOKS):
                lifted = functools.partial(getattr(hooks, hook), self, getattr(self, hook))
                if hook == "init_memory":
                    lifted = functools.partial(lifted, own.init)
                own = own._replace(**{_HOOKS[hook]: lifted})  # type: ignore[arg-type]
            if self.per_agent and self.agents is not None:
                own = agent_axis.for_each_agent(own, len(self.agents), type(self).__name__)
            stream = self.key_stream if self._overrides("init_memory") else None
            inside = [one._runner for one in layers(self.envs) if isinstance(one, Wrapper)]
            depth = sum(one.transformation.key_stream == stream for one in inside)
            runner = HookRunner(self, own._replace(key_stream=stream), depth)
            vars(self)["_jit_runner"] = runner
        return runner

    @property
    def _capabilities(self) -> Capabilities:
        inner = self.envs.capabilities
        if self.single_observation_space is not self.envs.single_observation_space:
            inner = inner.replace(stacked_frames=1)
        try:
            own = self.derive_capabilities(inner)
        except AttributeError as error:  # `getattr` would take this property for a missing one.
            raise UsageError(f"In {type(self).__name__}.derive_capabilities, {error}.") from error
        is_undeclared = overrides.unmatched(
            self, ["on_timestep", "step", "recv"], ["derive_capabilities"]
        )
        if is_undeclared and own.relabel_obstacle == inner.relabel_obstacle:
            obstacle = (
                f"{type(self).__name__} may change its goals or rewards (if it does not, define "
                "derive_capabilities(self, inner) in it, and return inner)"
            )
            own = own.replace(relabel_obstacle=obstacle, goal_obstacle=obstacle)
        if own.can_overlap and overrides.unmatched(self, ["step"], ["send", "recv"]):
            own = own.replace(can_overlap=False)
        return own

    @functools.cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        if self.single_observation_space is self.envs.single_observation_space:
            return self.envs.observation_space
        return spaces.batched(self.single_observation_space, row_shape(self, self.num_envs))

    @functools.cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        single = self.single_action_space
        if single is None or single is self.envs.single_action_space:
            return self.envs.action_space
        return spaces.batched(single, row_shape(self, self.num_envs))

    @functools.cached_property
    def action_mask(self) -> np.ndarray | None:  # type: ignore[override]
        if self.single_action_space is self.envs.single_action_space:
            return self.envs.action_mask
        single = self.single_action_space
        rows = row_shape(self, self.num_envs)
        return np.ones((*rows, single.n), bool) if isinstance(single, Discrete) else None

    def reset(
        self, key: jax.Array, *, fields: ByEnv | None = None, options: ByEnv | None = None
    ) -> tuple[PyTree, VecTimeStep]:
        inner, ts = self._taken(*self.envs.reset(key, **given(fields=fields, options=options)))
        if not self._has_state:
            return inner, ts
        ids = np.arange(self.num_envs) if self._seed_ids is None else self._seed_ids
        shared, (rows, ts, _) = self._runner.start(as_key(key), ids, ts)
        return WrapperState(inner, rows, shared, type(self).__name__), ts

    def reset_where(
        self, state: PyTree, mask: Any, *, fields: ByEnv | None = None, options: ByEnv | None = None
    ) -> tuple[PyTree, VecTimeStep]:
        self._refuse_bypass("reset", "reset_where")
        return self._reset_where(state, mask, fields=fields, options=options)

    def _reset_where(
        self, state: PyTree, mask: Any, **keywords: object
    ) -> tuple[PyTree, VecTimeStep]:
        inner, ts = self.envs.reset_where(self._inner(state), mask, **given(**keywords))
        return self._after(state, inner, ts, guards.as_mask("mask", mask, self.num_envs))

    def snapshot(self, state: PyTree) -> Snapshot:
        snapshot = self.envs.snapshot(self._inner(state))
        own = state.rows.of_episodes() if self._has_state else {}
        return snapshots.with_wrapper(snapshot, own, type(self).__name__)

    restore = snapshots.restore

    def _restore(
        self, state: PyTree, snapshot: Snapshot, mask: Any, strict: bool
    ) -> tuple[PyTree, VecTimeStep]:
        for method in ("reset", "reset_where"):
            self._refuse_bypass(method, "restore")
        inner = self._inner(state)
        saved: dict[str, PyTree] = {}
        if self._has_state and state.rows.of_episodes():
            snapshot, saved = snapshots.without_wrapper(snapshot, type(self).__name__)
        inner, ts = self._taken(*snapshots.pass_on(self.envs, inner, snapshot, mask, strict))
        if not self._has_state:
            return inner, ts
        shared, (rows, ts, _) = self._runner.restore(
            *trees.detached((state.shared, state.rows)), ts, saved, mask, snapshot.ended
        )
        return state.replace(inner=inner, rows=rows, shared=shared), ts

    def step(
        self, state: PyTree, actions: PyTree, active: Any = None
    ) -> tuple[PyTree, VecTimeStep]:
        inner = self._inner(state)
        state, actions = self._before(state, actions, active)
        return self._after(state, *self.envs.step(inner, actions, active=active))

    def send(self, state: PyTree, actions: PyTree, env_ids: Any) -> PyTree:
        self._refuse_bypass("step", "send", "recv")
        inner = self._inner(state)
        state, actions = self._before(state, actions, env_ids=guards.as_ids(env_ids))
        inner = self.envs.send(inner, actions, env_ids)
        return state.replace(inner=inner) if self._has_state else inner

    def recv(
        self, state: PyTree, batch_size: int, order: str = "sent"
    ) -> tuple[PyTree, VecTimeStep, jax.Array]:
        self._refuse_bypass("step", "send", "recv")
        keywords = given(order=None if order == "sent" else order)
        inner, ts, env_ids = self.envs.recv(self._inner(state), batch_size, **keywords)
        return *self._after(state, inner, ts, env_ids=env_ids), env_ids

    def take(self, state: PyTree, indices: Any) -> tuple[Self, PyTree]:
        envs, inner = self.envs.take(self._inner(state), indices)
        kept = as_indices(indices, self.num_envs)
        smaller = self._around(envs, kept)
        if not self._has_state:
            return smaller, inner
        rows, shared = placement.gather((state.rows, state.shared), self.mesh)
        return smaller, state.replace(inner=inner, rows=trees.rows(rows, kept), shared=shared)

    def _around(self, envs: VecEnv, kept: np.ndarray) -> Self:
        """A copy of this wrapper, for what `take` left of the batch inside."""
        smaller = copy.copy(self)
        for sized in _SIZED:
            vars(smaller).pop(sized, None)
        smaller.envs = envs
        smaller._seed_ids = kept if self._seed_ids is None else self._seed_ids[kept]
        return smaller

    def render(self, state: PyTree, index: int = 0) -> np.ndarray:
        return self.envs.render(self._inner(state), index)

    def raise_faults(self, state: PyTree, *, ignore: int = 0) -> None:
        flags = np.zeros(self.num_envs, np.int32)
        try:
            self.envs.raise_faults(self._inner(state), ignore=ignore)
        except FaultError as error:
            flags = error.faults
        if self._has_state:
            flags = flags | np.asarray(placement.gather(state.rows.faults, self.mesh))
        faults.raise_any(flags, repr(self), ignore=ignore)

    state_dict, load_state_dict = checkpoints.state_dict, checkpoints.load_state_dict

    def _access(self, accesses: Mapping[int, Access]) -> dict[int, Any]:
        return self.envs._access(accesses)

    def spilled_infos(self) -> list[SpilledInfo]:
        return self.envs.spilled_infos()

    def close(self) -> None:
        self.envs.close()

    def _before(
        self, state: WrapperState, actions: PyTree, active: Any = None, env_ids: Any = None
    ) -> tuple[WrapperState, PyTree]:
        # Otherwise the batch inside can judge the actions.
        if not (self._changes_actions or (self._has_state and state.rows.action_mask is not None)):
            return state, actions
        count = self.num_envs if env_ids is None else len(env_ids)
        actions = guards.conform(self, actions, count)
        active = None if active is None else guards.as_mask("active", active, count)
        shared, ((memory, rejected), passed_on, is_bad) = self._runner.before(
            *trees.detached((state.shared, state.rows)), actions, active, env_ids
        )
        if not trees.is_traced(is_bad) and placement.is_local(is_bad):
            mask = state.rows.action_mask
            mask = mask if env_ids is None else trees.rows(mask, env_ids)
            guards.refuse_invalid(self, actions, is_bad, env_ids, mask)
        rows = state.rows.replace(memory=memory, rejected=rejected)
        return state.replace(rows=rows, shared=shared), passed_on

    def _after(
        self, state: PyTree, inner: PyTree, ts: VecTimeStep, mask: Any = None, env_ids: Any = None
    ) -> tuple[PyTree, VecTimeStep]:
        inner, ts = self._taken(inner, ts)
        if not self._has_state:
            return inner, ts
        shared, (rows, ts, added) = self._runner.after(
            *trees.detached((state.shared, state.rows)), ts, mask, env_ids, self._finished(inner)
        )
        state = state.replace(inner=inner, rows=rows, shared=shared)
        if added is not None and ts.was_reset is not None:
            endings.refuse_for_one_agent(self)
        if added is not None and env_ids is not None:  # No env can reset while others step.
            state, ts = endings.report(self, state, ts, env_ids, added)
        elif added is not None and mask is None:
            state, ts = endings.reset_added_endings(self, state, ts, added, self._reset_where)
        return state, noted(ts)

    def _taken(self, inner: PyTree, ts: VecTimeStep) -> tuple[PyTree, VecTimeStep]:
        return inner, ts._with_only(()) if self._has_overrides else ts

    def _finished(self, inner: PyTree) -> jax.Array | None:
        """`finished_agents`, for the batches that can truncate one, which no time step shows."""
        can_truncate = self.envs.agents is not None and self.envs.capabilities.is_on_host
        return episode_stats.finished_agents(inner) if can_truncate else None

    def _inner(self, state: PyTree) -> PyTree:
        if not self._has_state:
            return state
        owner = state.owner if isinstance(state, WrapperState) else None
        if owner != type(self).__name__:
            found = f"that of a {owner}" if owner else f"a {type(state).__name__}"
            raise UsageError(
                f"Expected the state of {self!r}, not {found}. Wrap the batch first, and take "
                "the state from the outermost wrapper: state, ts = envs.reset(key)."
            )
        return state.inner

    @functools.cached_property
    def _has_state(self) -> bool:
        return not self._runner.transformation.is_identity

    @functools.cached_property
    def _changes_actions(self) -> bool:
        return self._runner.transformation.on_actions is not None

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Wrapper, name) for name in names)

    def _refuse_bypass(self, method: str, *twins: str) -> None:
        if cls := overrides.unmatched(self, [method], twins):
            names = " and ".join(twins)
            raise UsageError(
                f"{cls.__name__} overrides {method}, which {names} would skip. Override "
                f"{names} too, or use the hooks on_action and on_timestep, which serve all."
            )


for _name in VecEnv.__annotations__.keys() - vars(Wrapper).keys() - set(SHORTHANDS):
    setattr(Wrapper, _name, Forwarded(operator.attrgetter("envs"), _name))
