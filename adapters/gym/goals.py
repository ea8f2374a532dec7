"""A Gymnasium env's own `compute_reward` and `compute_terminated`, for compiled code.

They are called by position, on a probe env in this process. Many are written for one pair and
give one number for a whole batch, so a batch is passed only to those that a probe has vouched for.
"""

import contextlib
import copy
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.attributes import Access
from jaxenvs.core.errors import EnvError, EnvWarning
from jaxenvs.core.goal import GOAL_FIELDS, Goals, has_goals
from jaxenvs.core.info import Info
from jaxenvs.core.trees import flatten

from ..host.bridge import Bridge
from ..host.packing import Packing
from . import attributes
from .goal_checks import is_equal, state_obstacle, wrapper_obstacle

_PROBE_STEPS = 4

_Function = Callable[..., npt.ArrayLike]  # An env's `compute_<field>`.


def host_goals(
    observation_space: gymnasium.Space[Any], make_probe_env: Callable[[], gymnasium.Env[Any, Any]]
) -> Goals | None:
    """The goal functions of a host env, or None if its observations have no goals.

    Set `backend.goals = host_goals(space, make_probe_env)` before the batch is made. That builds
    nothing: `make_probe_env` is first called when the functions are needed, and the batch's `close`
    closes what it made.
    """
    return _HostGoals(observation_space, make_probe_env) if has_goals(observation_space) else None


class _Pair(NamedTuple):
    achieved: PyTree[np.ndarray]
    desired: PyTree[np.ndarray]
    info: dict[str, Any]


class _Verdict(NamedTuple):
    takes_batches: bool
    obstacle: str | None


class _HostGoals(Goals):
    def __init__(
        self, space: gymnasium.Space[Any], make_probe_env: Callable[[], gymnasium.Env[Any, Any]]
    ) -> None:
        self.space, self._make_probe_env = space, make_probe_env
        self._probe_env: gymnasium.Env[Any, Any] | None = None
        self._set: dict[str, Access] = {}  # By `set_attr`, on every env alike.
        self._uneven: set[str] = set()
        self._lock = threading.RLock()  # Callbacks run on XLA's threads.

    def _env(self) -> gymnasium.Env[Any, Any]:
        if self._probe_env is None:
            env = self._make_probe_env()
            self._close_probe_env = weakref.finalize(self, env.close)
            env.reset(seed=0)  # The functions may read what a reset sets.
            self._probe_env = env
            self._catch_up(env)
        return self._probe_env

    def follow(self, accesses: Sequence[Access], num_envs: int) -> None:
        if not accesses or (first := accesses[0]).operation != "set":
            return
        with self._lock:
            if len(accesses) == num_envs and all(is_equal(x.args, first.args) for x in accesses):
                self._set[first.name] = first
                self._uneven.discard(first.name)
            else:
                self._uneven.add(first.name)
            if self._probe_env is not None:
                self._catch_up(self._probe_env)

    def _catch_up(self, env: gymnasium.Env[Any, Any]) -> None:
        for access in self._set.values():
            attributes.access(env, *copy.deepcopy(access))
        codes = (getattr(_find(env, field), "__code__", None) for field in GOAL_FIELDS)
        for name in self._uneven & {name for code in codes if code for name in code.co_names}:
            warnings.warn(
                f"The envs now differ in {name}, which their goal functions read. Hindsight has "
                "one value of it for all. Put it in the info, and give jaxenvs.her a reward_fn.",
                EnvWarning,
                stacklevel=1,
            )

    def close(self) -> None:
        with self._lock:
            if self._probe_env is not None:
                self._probe_env = None
                self._close_probe_env()

    def defines(self, field: str) -> bool:
        return field in self._verdicts

    def obstacle(self, field: str) -> str | None:
        return self._verdicts[field].obstacle

    @functools.cached_property
    def _verdicts(self) -> dict[str, _Verdict]:
        verdicts = {}
        with self._lock:
            steps = _explore(self._env())
            for field in GOAL_FIELDS:
                if (function := _find(self._env(), field)) is not None:
                    # Gymnasium-Robotics' base class has methods that only raise this.
                    with contextlib.suppress(NotImplementedError):
                        stateful = state_obstacle(self._env(), field)
                        self._env().reset(seed=0)
                        batches, obstacle = _judge(function, field, steps)
                        obstacle = stateful or obstacle or wrapper_obstacle(self._env(), field)
                        verdicts[field] = _Verdict(batches, obstacle)
        return verdicts

    def compute(
        self,
        fields: tuple[str, ...],
        achieved: PyTree,
        desired: PyTree,
        info: Info,
        needed: Bool[Array | np.ndarray, "*pairs"],
    ) -> dict[str, jax.Array]:
        takes_batches = {field: self._verdicts[field].takes_batches for field in fields}
        on_host = functools.partial(self._compute_on_host, takes_batches)
        arguments = achieved, desired, info, needed
        if trees.is_traced(arguments) and needed.size:
            return _call_back(on_host, fields, jax.lax.stop_gradient(arguments))
        results: dict[str, np.ndarray] = {
            field: np.zeros(needed.shape, GOAL_FIELDS[field]) for field in fields
        }
        if needed.size:
            on_host(results, *jax.tree.map(np.asarray, arguments))
        return jax.tree.map(jnp.asarray, results)

    def _compute_on_host(
        self,
        takes_batches: dict[str, bool],
        results: dict[str, np.ndarray],
        achieved: PyTree[np.ndarray],
        desired: PyTree[np.ndarray],
        info: Info,
        needed: np.ndarray,
    ) -> None:
        """Fill `results` where `needed` is true. It runs in a callback, so it uses only NumPy."""
        if not needed.any():
            return

        def as_own(name: str, goals: PyTree) -> PyTree:
            """The needed rows in the env's dtypes, and a copy, as a function may write to them."""
            return spaces.map_space(
                lambda _, leaf, values: values[needed].astype(leaf.dtype), self.space[name], goals
            )

        infos = jax.tree.map(lambda column: column[needed], info).to_list()
        with self._lock:
            for field, result in results.items():
                function = _find(self._env(), field)
                call = _call_on_batch if takes_batches[field] else _call_on_each
                goals = as_own("achieved_goal", achieved), as_own("desired_goal", desired)
                result[needed] = call(function, field, *goals, infos)


def _call_back(
    on_host: Callable[..., None], fields: tuple[str, ...], arguments: tuple[PyTree, ...]
) -> dict[str, jax.Array]:
    """Traced: one callback for all the pairs, those of an outer `vmap` too."""

    @custom_vmap
    def call(*arguments: Any) -> dict[str, jax.Array]:
        shape = arguments[-1].shape
        given = Packing(trees.with_axes(arguments))
        taken = Packing({name: jax.ShapeDtypeStruct(shape, GOAL_FIELDS[name]) for name in fields})

        def run(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
            (given_blocks, values), (taken_blocks, results) = given.views(), taken.views()
            for block, source in zip(given_blocks, inputs, strict=True):
                block[:] = source
            on_host(results, *values)
            for block, target in zip(taken_blocks, outputs, strict=True):
                target[:] = block

        return taken.unpack(Bridge().call(run, given.pack(arguments), taken.blocks))

    @call.def_vmap
    def add_axis(
        size: int, batched: Sequence[PyTree], *arguments: Any
    ) -> tuple[dict[str, jax.Array], dict[str, bool]]:
        def spread(is_batched: bool, leaf: jax.Array) -> jax.Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (size, *leaf.shape))

        return call(*jax.tree.map(spread, tuple(batched), arguments)), dict.fromkeys(fields, True)

    return call(*arguments)


def _find(env: gymnasium.Env[Any, Any], field: str) -> Any:
    """The outermost `compute_<field>`. Gymnasium's wrappers do not forward attributes."""
    try:
        return env.get_wrapper_attr(f"compute_{field}")
    except AttributeError:
        return None


def _call_on_one(function: _Function, field: str, pair: _Pair) -> float:
    try:
        value = np.asarray(function(*pair))
    except NotImplementedError:
        raise
    except Exception as error:
        raise EnvError(
            f"The env's compute_{field} raised {error!r} for one pair of goals, with an info that "
            f"has the keys {list(pair.info)}. Fix it, or give jaxenvs.her a {field}_fn."
        ) from error
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise EnvError(
            f"The env's compute_{field} returns {value!r} for one pair of goals. "
            f"Make it return one number, or give jaxenvs.her a {field}_fn."
        )
    return value.item()


def _call_on_each(
    function: _Function,
    field: str,
    achieved: PyTree[np.ndarray],
    desired: PyTree[np.ndarray],
    infos: list[dict[str, Any]],
) -> np.ndarray:
    pairs = map(_Pair, _unstack(achieved), _unstack(desired), infos)
    return np.array([_call_on_one(function, field, pair) for pair in pairs])


def _call_on_batch(
    function: _Function,
    field: str,
    achieved: PyTree[np.ndarray],
    desired: PyTree[np.ndarray],
    infos: list[dict[str, Any]],
) -> np.ndarray:
    values = _try_batch(function, achieved, desired, infos)
    return _call_on_each(function, field, achieved, desired, infos) if values is None else values


def _try_batch(
    function: _Function,
    achieved: PyTree[np.ndarray],
    desired: PyTree[np.ndarray],
    infos: list[dict[str, Any]],
) -> np.ndarray | None:
    """A value for each pair, or None. Infos go as Stable-Baselines3 sends them: an object array."""
    try:
        values = np.asarray(function(achieved, desired, np.array(infos, object)), float)
    except Exception:  # If one pair fails too, that call reports it.
        return None
    return values if values.shape == (len(infos),) else None


def _unstack(goals: PyTree[np.ndarray]) -> Iterable[PyTree[np.ndarray]]:
    if isinstance(goals, np.ndarray):
        return goals
    leaves, structure = flatten(goals)
    return map(structure.unflatten, zip(*leaves, strict=True))


def _explore(env: gymnasium.Env[Any, Any]) -> list[tuple[_Pair, dict[str, Any]]]:
    """A few random steps: the pair that each reached, and what it gave."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    steps = []
    for _ in range(_PROBE_STEPS):
        obs, reward, terminated, truncated, info = env.step(actions.sample())
        goals = copy.deepcopy((obs["achieved_goal"], obs["desired_goal"]))
        steps.append((_Pair(*goals, dict(info)), {"reward": reward, "terminated": terminated}))
        if terminated or truncated:
            env.reset()
    return steps


def _judge(function: _Function, field: str, steps: list[tuple[_Pair, dict[str, Any]]]) -> _Verdict:
    """Whether the function agrees with the steps, and whether a batch agrees with its pairs."""
    obstacle = None
    for pair, given in steps:
        value = _call_on_one(function, field, copy.deepcopy(pair))
        if not _agree(value, given[field]):
            obstacle = (
                f"a step's {field} was {given[field]} where the env's compute_{field} gives "
                f"{value} (does a Gymnasium wrapper change it?)"
            )

    # Misses, hits and near misses, so that a function which mixes its rows shows it.
    seen = [pair for pair, _ in steps]
    pairs = seen + [pair._replace(desired=other.achieved) for pair in seen for other in seen]
    sizes = {size for leaf in jax.tree.leaves(seen[0][:2]) for size in np.shape(leaf)}
    while len(pairs) in sizes:  # Or a reduction over the wrong axis would have the right shape.
        pairs.append(seen[0])
    expected = [_call_on_one(function, field, copy.deepcopy(pair)) for pair in pairs]
    achieved, desired = jax.tree.map(lambda *x: np.stack(x), *(pair[:2] for pair in pairs))
    values = _try_batch(function, achieved, desired, [pair.info for pair in pairs])
    return _Verdict(values is not None and _agree(values, expected), obstacle)


def _agree(one: npt.ArrayLike, other: npt.ArrayLike) -> bool:
    return np.allclose(np.asarray(one, float), np.asarray(other, float), 1e-5, 1e-6, equal_nan=True)
