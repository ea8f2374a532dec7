"""Finding out whether a host env's goal function depends on the env's state.

Hindsight calls it on a probe env, so it must give one answer for one pair, whatever that env has
been through. Random steps seldom reach a goal, which is when such state usually changes, so the
probe also makes the env believe that it has.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np

_STEPS = 12
_GOAL_ATTRIBUTES = ("goal", "_goal", "desired_goal", "target", "_target")

_Arguments = tuple[Any, Any, dict[str, Any]]


def state_obstacle(env: Any, field: str) -> str | None:
    """How `compute_<field>` depends on the env's state, as a clause; or None."""
    name = f"compute_{field}"
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, name):
        env = env.env
    function = getattr(env, name)
    # An env that cannot be driven like this is left to the comparison with its real steps.
    with contextlib.suppress(Exception):
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        moves = [actions.sample() for _ in range(_STEPS)]
        steps = list(_play(env, 0, moves))
        hits = [(goal, goal, info) for *goals, info in steps for goal in goals]
        pairs = [*steps, *hits]

        def ask() -> np.ndarray:
            return np.array([np.ravel(function(*copy.deepcopy(pair)))[0] for pair in pairs], float)

        env.reset(seed=0)
        first = ask()
        with contextlib.closing(_events(env, name, moves, steps[0])) as events:
            for event in events:
                now = ask()
                if (differs := ~np.isclose(now, first, 1e-5, 1e-6, equal_nan=True)).any():
                    return (
                        f"its {name} depends on the env's state: for one pair of goals it gave "
                        f"{first[differs][0]:g}, and {now[differs][0]:g} {event}"
                    )
        if field == "reward":
            return _reads_old_success(function, steps, first) or _adds_bonus(env, moves, steps[0])
    return None


def _reads_old_success(function: Any, steps: list[_Arguments], values: np.ndarray) -> str | None:
    achieved, desired, info = steps[0]
    for key in info.keys() & {"is_success", "success"} if np.ptp(values) == 0 else ():
        flipped = info | {key: type(info[key])(not info[key])}
        if np.ravel(function(*copy.deepcopy((achieved, desired, flipped))))[0] != values[0]:
            return f"its compute_reward reads info[{key!r}], which is about the old goal"
    return None


def _adds_bonus(env: Any, moves: list[Any], first: _Arguments) -> str | None:
    """Whether a step that is told of a hit pays neither that nor what it paid for the miss."""
    achieved, _, info = first
    hit = env.compute_reward(*copy.deepcopy((achieved, achieved, info)))
    paid = []
    for told in ({}, {}, {"compute_reward": lambda *_, **__: hit}):
        env.reset(seed=0)
        with _setting(env, told):
            paid.append(float(env.step(copy.deepcopy(moves[0]))[1]))
    if paid[0] != paid[1] or np.isclose(paid[2], [paid[0], np.ravel(hit)[0]], 1e-4, 1e-5).any():
        return None
    return (
        f"a step that reaches the goal pays {paid[2]:g}, where its compute_reward gives "
        f"{np.ravel(hit)[0]:g}"
    )


def _play(env: Any, seed: int, moves: list[Any]) -> Iterator[_Arguments]:
    """Start an episode, and give each step's goals and info."""
    env.reset(seed=seed)
    for move in moves:
        obs, _, terminated, truncated, info = env.step(copy.deepcopy(move))
        yield copy.deepcopy((obs["achieved_goal"], obs["desired_goal"], dict(info)))
        if terminated or truncated:
            return


def _events(env: Any, name: str, moves: list[Any], first: _Arguments) -> Any:
    """Put the env through one thing after another, and name each."""
    yield "when asked again"
    for seed in (0, 1):
        for _ in _play(env, seed, moves):
            yield "after some steps" if seed == 0 else "in another episode"

    achieved, desired, info = first
    function: Callable[..., Any] = getattr(env, name)
    told = {name: lambda *_, **__: function(*copy.deepcopy((achieved, achieved, info)))}
    env.reset(seed=0)
    with _setting(env, told):
        env.step(copy.deepcopy(moves[0]))
    yield "after a step that reached the goal"

    env.reset(seed=0)
    holders = [key for key in _GOAL_ATTRIBUTES if is_equal(vars(env).get(key), desired)]
    with _setting(env, dict.fromkeys(holders, copy.deepcopy(achieved))):
        yield "while the env had another goal"
        env.step(copy.deepcopy(moves[0]))
        yield "after a step that reached the goal"


@contextlib.contextmanager
def _setting(env: object, attributes: Mapping[str, Any]) -> Iterator[None]:
    own = vars(env)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def is_equal(value: Any, goal: Any) -> bool:
    """Whether two trees hold the same values."""
    try:
        return jax.tree.all(jax.tree.map(np.array_equal, goal, value))
    except ValueError:  # Another structure.
        return False


def wrapper_obstacle(env: object, field: str) -> str | None:
    """Why a wrapper outside `compute_<field>` spoils it, as a clause; or None."""
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, f"compute_{field}"):
        name = f"the Gymnasium wrapper {type(env).__name__}"
        if isinstance(env, gymnasium.ObservationWrapper) and _changes_goals(env):
            return f"{name} changes its goals"
        if field == "reward" and _changes_rewards(env):
            return f"{name} changes its rewards"
        env = env.env
    return None


def _changes_rewards(wrapper: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    if isinstance(wrapper, gymnasium.RewardWrapper):
        return any(wrapper.reward(value) != value for value in (-10.0, -1.0, 0.0, 1.0, 10.0))
    return isinstance(wrapper, gymnasium.wrappers.NormalizeReward)


def _changes_goals(wrapper: gymnasium.ObservationWrapper[Any, Any, Any]) -> bool:
    space = copy.deepcopy(wrapper.env.observation_space)
    space.seed(0)
    before = space.sample()
    try:
        after = wrapper.observation(copy.deepcopy(before))
        goals = [[obs["achieved_goal"], obs["desired_goal"]] for obs in (before, after)]
        return not jax.tree.all(jax.tree.map(np.allclose, *goals))
    except Exception:  # The goals lie elsewhere, or have another shape, on one of its sides.
        return True
