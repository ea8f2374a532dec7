"""What the exports share: a batch and its state behind stateful NumPy calls."""

import functools
import numbers
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Discrete, MultiBinary, Space
from gymnasium.vector import AutoresetMode
from jaxtyping import Array, ArrayLike, Bool, PyTree

from jaxenvs.core import faults, spaces, trees
from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import Fault
from jaxenvs.core.info import Info
from jaxenvs.core.info.stacking import stack_infos
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.trees import Tree
from jaxenvs.core.vec_env import VecEnv, check_batch, jit_for
from jaxenvs.numerics import placement
from jaxenvs.vector import guards
from jaxenvs.wrappers.moments import keep_statistics


class ResetNeeded(UsageError, gymnasium.error.ResetNeeded):
    """An export was stepped before its reset, or past an ending."""


class Step(NamedTuple):
    """One step's results, in read-only NumPy arrays."""

    obs: PyTree[np.ndarray]  # What to show in the driver's mode.
    started: Bool[
        np.ndarray, " envs"
    ]  # `obs` is the first of an episode, and `ts.reset_info` its info.
    ts: VecTimeStep


class Driver:
    """Steps a batch in one of Gymnasium's autoreset modes, whatever the batch's own `autoreset`.

    A batch that resets by itself has started the next episode before the caller may see it. That
    env is paused until the mode shows the start, so no episode is skipped or drawn twice.
    """

    def __init__(self, envs: VecEnv, mode: AutoresetMode, name: str) -> None:
        check_batch(envs, f"{name} takes")
        if envs.single_action_space is None:
            raise UsageError(
                f"{name} needs one action space for all envs, but the tasks of {envs!r} differ in "
                "it. Export a batch for each task (for Atari, pass full_action_space=True)."
            )
        if envs.has_lives and not envs.autoreset and mode != AutoresetMode.DISABLED:
            raise UsageError(
                f"With autoreset=False, {name} would start a new game at each lost life. "
                "Make the batch with autoreset=True, or without episodic_life."
            )
        self.envs, self.mode, self.action_space = envs, mode, envs.single_action_space
        self.state: PyTree = None
        self._shown: PyTree = None  # The caller's latest observations.
        self._ended = np.zeros(envs.num_envs, bool)  # The caller saw an ending, and no start since.
        self._primed = self._ended.copy()  # Ended, and the batch has begun the next episode.
        self._is_intact = False

    def reset(self, seed: int | None, generator: np.random.Generator) -> Step:
        """Start every env: from `jax.random.key(seed)`, or else from the generator's next draw."""
        everyone = np.ones(self.envs.num_envs, bool)
        is_mid_game = self.envs.has_lives and self._primed.all()
        if seed is None and self._is_intact and (is_mid_game or self.envs.is_learning):
            return self.reset_where(everyone)
        self._is_intact = False
        key = _key(int(generator.integers(2**64, dtype=np.uint64)) if seed is None else seed)
        state, ts = self.envs.reset(key)
        if self.envs.is_learning and self.state is not None:
            # As with Gymnasium's and SB3's normalisers, a seed does not throw the statistics away.
            state, ts = self.envs.reset_where(keep_statistics(state, self.state), everyone)
        ts = self._fetch(state, ts)
        self._ended, self._primed = ~everyone, ~everyone
        return self._finish(ts.obs, everyone, ts)

    def continues(self, mask: npt.ArrayLike, seed: int | None) -> bool:
        """Whether a reset of `mask` goes on from the current state, rather than starting afresh."""
        is_whole = np.asarray(guards.as_mask("reset_mask", mask, self.envs.num_envs)).all()
        if seed is not None and not is_whole:
            raise UsageError(
                "One seed seeds the whole batch, so it cannot go with a reset of some envs. "
                "Leave it out: each env's stream runs on from the last seed."
            )
        return not is_whole or (seed is None and self._is_intact)

    def reset_where(self, mask: npt.ArrayLike) -> Step:
        """Start the envs in `mask`. The others show their last observations again."""
        mask = np.array(mask)
        self._check_started("a reset of some envs")
        self._is_intact = False
        ts = self._fetch(*self.envs.reset_where(self.state, mask & ~self._primed))
        self._ended, self._primed = self._ended & ~mask, self._primed & ~mask
        return self._finish(choose(mask, ts.obs, self._shown), mask, ts)

    def step(self, actions: PyTree[ArrayLike]) -> Step:
        """Step the envs, in one compiled call."""
        self._check_started("step")
        waiting = self._ended
        if self.mode == AutoresetMode.DISABLED and waiting.any():
            raise ResetNeeded(
                f"The episode of {faults.name_envs(np.flatnonzero(waiting))} has ended. Call reset "
                "first; for some envs of a batch, reset(options={'reset_mask': mask})."
            )
        actions = self._as_actions(actions, ~waiting)
        self._is_intact = False
        advance = jit_for(self.envs, _advance, "mode")
        ts = self._fetch(*advance(self.state, actions, waiting, self._primed, mode=self.mode))

        # A host env that was replaced has lost its episode: to the caller, it was cut short.
        cut = ((ts.fault & Fault.RESTARTED) != 0) & ~waiting
        if cut.any():
            last = choose(cut, self._shown, ts.next_obs)
            ts = ts.replace(truncated=ts.truncated | cut, next_obs=last)
        done = ts.terminated | ts.truncated
        if self.mode == AutoresetMode.SAME_STEP:
            return self._finish(ts.obs, done, ts)
        self._ended, self._primed = done, done & ts.first
        return self._finish(choose(waiting, ts.obs, ts.next_obs), waiting, ts)

    def render(self, index: int) -> np.ndarray:
        """One env's picture."""
        if self.state is None:
            raise ResetNeeded("There is nothing to render yet. Call reset first.")
        return self.envs.render(self.state, index)

    def observations(self, obs: PyTree[np.ndarray], index: int | None = None) -> PyTree:
        """A fresh copy of all the observations, or of one env's, in the space's own dtypes."""

        def convert(_: str, leaf: Space[Any], value: np.ndarray) -> Any:
            array = np.array(value if index is None else value[index], leaf.dtype)
            return array[()] if isinstance(leaf, Discrete) else array

        return spaces.map_space(convert, self.envs.single_observation_space, obs)

    def has_goal_function(self, name: str) -> bool:
        """Whether the export offers a method of this name for goals."""
        goals = self.envs.goals
        known = name in ("compute_reward", "compute_terminated")
        return known and goals is not None and goals.defines(name.removeprefix("compute_"))

    def call_goal_function(
        self, name: str, achieved: Any, desired: Any, info: Any = None
    ) -> float | np.ndarray:
        """A Python scalar for one pair of goals and its dict, or an array for many and theirs."""
        if obstacle := self.envs.relabel_obstacle:
            raise UsageError(
                f"The env's {name} would not give what {self.envs!r} gives, since {obstacle}. "
                "Export the batch without that, and normalise in the learner."
            )
        if isinstance(info, np.ndarray | list | tuple):
            info = stack_infos([_own_entries(one) for one in info])
            assert self.envs.goals is not None
            if self.envs.goals.space["achieved_goal"].shape == ():  # SB3 holds these as [B, 1].
                achieved, desired = (np.reshape(goal, info.shape) for goal in (achieved, desired))
        elif isinstance(info, dict):
            info = trees.rows(stack_infos([_own_entries(info)]), 0)
        goals = (np.asarray(g) if isinstance(g, list) else g for g in (achieved, desired))
        try:
            result = np.array(jit_for(self.envs, _compute, "name")(*goals, info, name=name))
        except KeyError as error:
            raise UsageError(
                f"{name} reads an info that it was not given: {error.args[0]}. In SB3, pass "
                "replay_buffer_kwargs={'copy_info_dict': True}."
            ) from error
        return result if result.ndim else result.item()

    def _check_started(self, what: str) -> None:
        if not self._is_intact:
            when = "first" if self.state is None else "to recover from the last error"
            raise ResetNeeded(f"The envs are not ready for {what}. Call reset {when}.")

    def _as_actions(self, actions: PyTree[ArrayLike], running: np.ndarray) -> PyTree[np.ndarray]:
        """Checked here: in the compiled call a bad action would be replaced, and the env moved."""

        def loosen(_: str, leaf: Space[Any], value: npt.ArrayLike) -> np.ndarray:
            value = np.asarray(value)
            if spaces.dtype_of(leaf).kind == "f" and value.dtype.kind in "iu":
                return value.astype(float)
            is_bits = isinstance(leaf, MultiBinary) and np.isin(value, (0, 1)).all()
            return value.astype(np.int8) if is_bits else value  # SB3 samples bits as floats.

        def narrow(_: str, leaf: Space[Any], value: np.ndarray) -> np.ndarray:
            with np.errstate(over="ignore"):  # A waiting env's action is ignored, however large.
                return value.astype(spaces.dtype_of(leaf))

        actions = spaces.map_space(loosen, self.action_space, actions, path="actions")
        actions = guards.conform(self.envs, actions, self.envs.num_envs)
        guards.refuse_invalid(self.envs, actions, running)
        return spaces.map_space(narrow, self.action_space, actions)

    def _fetch(self, state: PyTree, ts: VecTimeStep) -> Any:
        """Keep the state, and give the time step in NumPy arrays."""
        if not placement.is_local(ts.first):
            ts = placement.gather(ts, self.envs.mesh)
        ts = jax.tree.map(np.asarray, ts)  # An error in a host env may only surface here.
        self.state, self._is_intact = state, True
        return ts

    def _finish(self, obs: PyTree[np.ndarray], started: np.ndarray, ts: VecTimeStep) -> Step:
        self._shown = obs
        if ts.fault.any():
            faults.raise_any(ts.fault, repr(self.envs), ignore=Fault.RESTARTED)
        return Step(obs, started, ts)


class Export:
    """What both Gymnasium exports offer beyond Gymnasium's API."""

    _driver: Driver

    @property
    def batch_state(self) -> PyTree:
        """The batch's current state, as for `wrappers.statistics`."""
        return self._driver.state

    def __getattr__(self, name: str) -> Any:
        # Libraries take any env that has `compute_reward` for a goal env.
        if name.startswith("compute_") and self._driver.has_goal_function(name):
            return functools.partial(self._driver.call_goal_function, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _advance(
    envs: VecEnv,
    state: PyTree,
    actions: PyTree,
    waiting: Bool[Array, " envs"],
    primed: Bool[Array, " envs"],
    mode: AutoresetMode,
) -> tuple[PyTree, VecTimeStep]:
    state, ts = envs.step(state, actions, active=~waiting)
    if envs.autoreset or mode == AutoresetMode.DISABLED:
        return state, ts
    due = ts.done if mode == AutoresetMode.SAME_STEP else waiting & ~primed
    state, after = envs.reset_where(state, due & ~ts.first)
    starts = {name: getattr(after, name) for name in ("obs", "obs_mask", "first", "reset_info")}
    return state, ts.replace(**starts, fault=ts.fault | after.fault)


def _compute(
    envs: VecEnv, achieved: PyTree, desired: PyTree, info: Info | None, name: str
) -> jax.Array:
    return getattr(envs, name)(achieved, desired, info)


def _own_entries(info: dict[str, Any]) -> dict[str, Any]:
    added = ("terminal_observation", "TimeLimit.truncated", "episode")
    return {key: value for key, value in info.items() if key not in added}


def _key(seed: int) -> jax.Array:
    """`jax.random.key(seed)`, but with x64 off that drops all but 32 bits."""
    words = divmod(seed, 2**32) if seed < 2**64 else np.random.SeedSequence(seed).generate_state(2)
    return jax.random.wrap_key_data(jnp.asarray(np.array(words, np.uint32)), impl="threefry2x32")


def choose(condition: np.ndarray, if_true: Tree, if_false: Tree) -> Tree:
    """Choose whole rows, in NumPy."""
    if not condition.any():
        return if_false

    def choose_leaf(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(choose_leaf, if_true, if_false)


def as_seed(seed: object) -> int | None:
    """One seed as a Python int, or None."""
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise UsageError(
            f"seed must be one int of at least 0, or None, not {seed!r}. Each env's own seed is "
            "derived from it and the env's index."
        )
    return int(seed)


def refuse_options(options: object) -> None:
    """Refuse reset options, which no batch would pass on."""
    if options:
        raise UsageError(
            f"A jaxenvs reset takes no options, so {options!r} would be ignored. Set the env's "
            "fields when you make it, or draw them for each episode with randomize=."
        )


def check_render_mode(render_mode: object) -> None:
    """Refuse a mode other than pictures."""
    if render_mode not in (None, "rgb_array"):
        raise UsageError(
            f"render_mode must be None or 'rgb_array', not {render_mode!r}. For a window, wrap an "
            "'rgb_array' export in Gymnasium's HumanRendering."
        )
