"""`Wrapper`: a `VecEnv` that changes what goes into another, or what comes out."""

import copy
import functools
from typing import Any, Self

import jax
import numpy as np
from gymnasium.spaces import Discrete, Space
from gymnasium.vector.utils import batch_space

from jaxenvs.core import faults, guards, placement, trees
from jaxenvs.core.backend import SpilledInfo
from jaxenvs.core.errors import FaultError, UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.take import as_indices
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import PyTree
from jaxenvs.core.vec_env import VecEnv, jit_for
from jaxenvs.wrappers import hooks, passes
from jaxenvs.wrappers.passes import Rows, WrapperState

_ACTION_HOOKS = ("on_action", "_act")
_HOOKS = (*_ACTION_HOOKS, "init_memory", "on_timestep", "_observe")


class Wrapper(VecEnv):
    """The base of all wrappers. On its own it changes nothing.

    A subclass overrides the hooks `on_action`, `on_timestep` and `init_memory`, each written for
    one env, and every method of the batch then applies them. To change a space, set
    `single_observation_space` or `single_action_space` in `__init__`.

    It can override `step` and the other methods instead. A method that would then skip the
    override is refused: `send` and `recv` for `step`, and `reset_where` for `reset`.

    Attributes:
        envs: the wrapped batch. Every attribute of `VecEnv` that is not set here is read from it.
    """

    _changes: str | None = None  # Built-in wrappers: what they do to hindsight relabelling.
    _can_overflow = True  # Finite values may come out non-finite, so the results are checked.
    _seed_ids: np.ndarray | None = None  # After `take`: each env's index in the original batch.

    def __init__(self, envs: VecEnv) -> None:
        if not isinstance(envs, VecEnv):
            raise UsageError(
                f"{type(self).__name__} wraps a batch, not a {type(envs).__name__}. "
                "Make one with jaxenvs.make_vec(env, num_envs)."
            )
        for hook, runner in (("on_action", "_act"), ("on_timestep", "_observe")):
            if self._overrides(hook) and self._overrides(runner):
                raise UsageError(
                    f"{type(self).__name__} defines {hook}, which its base class never calls. "
                    "Subclass Wrapper itself, and stack the two."
                )
        self.envs = envs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.envs!r})"

    def init_memory(self, key: jax.Array, ts: VecTimeStep) -> PyTree:
        """One env's memory at `reset`, from a key of its own and the wrapped batch's time step."""
        return None

    def on_action(self, memory: PyTree, action: PyTree) -> tuple[PyTree, PyTree]:
        """One env's next memory, and the action to pass on. `action` is always a valid one."""
        return memory, action

    def on_timestep(self, memory: PyTree, ts: VecTimeStep) -> tuple[PyTree, VecTimeStep]:
        """One env's next memory, and `ts` with another `obs`, `next_obs`, `obs_mask` or `reward`.

        It follows each step of the env (`ts.valid` is true) and each reset call (it is false).
        """
        return memory, ts

    # The hooks for many rows at once. Built-in wrappers override these.
    def _start(self, keys: jax.Array, ts: VecTimeStep) -> tuple[PyTree, PyTree]:
        """The memory with a row for each env, and the part that all envs share."""
        return hooks.init_memory(self, keys, ts), None

    def _act(self, memory: PyTree, actions: PyTree, env_ids: Any) -> tuple[PyTree, PyTree]:
        return hooks.on_action(self, memory, actions)

    def _observe(
        self, rows: Rows, shared: PyTree, ts: VecTimeStep, moved: jax.Array
    ) -> tuple[PyTree, PyTree, VecTimeStep]:
        """The next memory and shared part, and the time step. Only rows in `moved` are kept."""
        memory, ts = hooks.on_timestep(self, rows.memory, ts)
        return memory, shared, ts

    def _remembers_obs(self, memory: PyTree) -> bool:
        """Whether the last observation must be stored, as it cannot be worked out again."""
        return bool(jax.tree.leaves(memory))

    @functools.cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        if self.single_observation_space is self.envs.single_observation_space:
            return self.envs.observation_space
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        single = self.single_action_space
        if single is None or single is self.envs.single_action_space:
            return self.envs.action_space
        return batch_space(single, self.num_envs)

    @functools.cached_property
    def action_mask(self) -> np.ndarray | None:  # type: ignore[override]
        if self.single_action_space is self.envs.single_action_space:
            return self.envs.action_mask
        single = self.single_action_space
        return np.ones((self.num_envs, single.n), bool) if isinstance(single, Discrete) else None

    @functools.cached_property
    def relabel_obstacle(self) -> str | None:  # type: ignore[override]
        name = type(self).__name__
        if self._changes is not None:
            return f"{name} changes its {self._changes}"
        if self._overrides("on_timestep", "step", "recv"):
            return (
                f"{name} may change its goals or rewards (if it does not, set "
                "self.relabel_obstacle = envs.relabel_obstacle in its __init__)"
            )
        return self.envs.relabel_obstacle

    def reset(self, key: jax.Array) -> tuple[PyTree, VecTimeStep]:
        inner, ts = self.envs.reset(key)
        if not self._has_state:
            return inner, ts
        shared, (rows, ts) = jit_for(self, passes.after_reset)(as_key(key), ts)
        return WrapperState(inner, rows, shared, type(self).__name__), ts

    def reset_where(self, state: PyTree, mask: Any) -> tuple[PyTree, VecTimeStep]:
        self._refuse_bypass("reset", "reset_where")
        inner, ts = self.envs.reset_where(self._inner(state), mask)
        return self._after(state, inner, ts, guards.as_mask("mask", mask, self.num_envs))

    def step(
        self, state: PyTree, actions: PyTree, active: Any = None
    ) -> tuple[PyTree, VecTimeStep]:
        inner = self._inner(state)
        if self._acts:
            state, actions = self._before(state, actions, active, None)
        return self._after(state, *self.envs.step(inner, actions, active=active))

    def send(self, state: PyTree, actions: PyTree, env_ids: Any) -> PyTree:
        self._refuse_bypass("step", "send", "recv")
        inner = self._inner(state)
        if self._acts:
            state, actions = self._before(state, actions, None, guards.as_ids(env_ids))
        inner = self.envs.send(inner, actions, env_ids)
        return state.replace(inner=inner) if self._has_state else inner

    def recv(self, state: PyTree, batch_size: int) -> tuple[PyTree, VecTimeStep, jax.Array]:
        self._refuse_bypass("step", "send", "recv")
        inner, ts, env_ids = self.envs.recv(self._inner(state), batch_size)
        return *self._after(state, inner, ts, env_ids=env_ids), env_ids

    def take(self, state: PyTree, indices: Any) -> tuple[Self, PyTree]:
        envs, inner = self.envs.take(self._inner(state), indices)
        kept = as_indices(indices, self.num_envs)
        smaller = copy.copy(self)
        for sized in ("_jitted", "observation_space", "action_space", "action_mask"):
            vars(smaller).pop(sized, None)
        smaller.envs = envs
        smaller._seed_ids = kept if self._seed_ids is None else self._seed_ids[kept]
        if not self._has_state:
            return smaller, inner
        rows, shared = placement.gather((state.rows, state.shared), self.mesh)
        return smaller, state.replace(inner=inner, rows=trees.rows(rows, kept), shared=shared)

    def render(self, state: PyTree, index: int = 0) -> np.ndarray:
        return self.envs.render(self._inner(state), index)

    def raise_faults(self, state: PyTree, *, ignore: int = 0) -> None:
        flags: Any = np.zeros(self.num_envs, np.int32)
        try:
            self.envs.raise_faults(self._inner(state), ignore=ignore)
        except FaultError as error:
            flags = error.faults
        if self._has_state:
            flags = flags | np.asarray(placement.gather(state.rows.faults, self.mesh))
        faults.raise_any(flags, repr(self), ignore=ignore)

    def spilled_infos(self) -> list[SpilledInfo]:
        return self.envs.spilled_infos()

    def close(self) -> None:
        self.envs.close()

    def _before(self, state: WrapperState, actions: PyTree, active: Any, env_ids: Any) -> Any:
        count = self.num_envs if env_ids is None else len(env_ids)
        actions = guards.conform(self, actions, count)
        if active is not None:
            active = guards.as_mask("active", active, count)
        run = jit_for(self, passes.before_step)
        memory, passed_on, is_bad = run(state.rows, actions, active, env_ids)
        if not trees.is_traced(is_bad) and placement.is_local(is_bad):
            guards.refuse_invalid(self, actions, is_bad, env_ids)
        return state.replace(rows=state.rows.replace(memory=memory)), passed_on

    def _after(
        self, state: PyTree, inner: PyTree, ts: VecTimeStep, mask: Any = None, env_ids: Any = None
    ) -> tuple[PyTree, VecTimeStep]:
        if not self._has_state:
            return inner, ts
        run = jit_for(self, passes.after_call)
        shared, (rows, ts) = run(state.rows, state.shared, ts, mask, env_ids)
        return state.replace(inner=inner, rows=rows, shared=shared), ts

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
        return self._overrides(*_HOOKS)

    @functools.cached_property
    def _acts(self) -> bool:
        return self._overrides(*_ACTION_HOOKS)

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Wrapper, name) for name in names)

    def _refuse_bypass(self, method: str, *twins: str) -> None:
        """Refuse if a subclass changed `method`, and none of the methods that do the same job."""
        for cls in type(self).__mro__:
            if any(twin in vars(cls) for twin in twins):
                return
            if method in vars(cls):
                names = " and ".join(twins)
                raise UsageError(
                    f"{cls.__name__} overrides {method}, which {names} would skip. Override "
                    f"{names} too, or use the hooks on_action and on_timestep, which serve all."
                )


class _Forwarded:
    """An attribute that is the wrapped batch's, until the wrapper sets its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Wrapper | None, owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper.envs, self._name)


for _name in VecEnv.__annotations__.keys() - vars(Wrapper).keys():
    setattr(Wrapper, _name, _Forwarded(_name))
