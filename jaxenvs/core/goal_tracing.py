"""Proving, from one trace, that a native step returns just what a goal function gives."""

import copy
from collections.abc import Callable
from typing import Any

import jax

from jaxenvs.core import spaces, trees
from jaxenvs.core.env import Env
from jaxenvs.numerics.jaxprs import hoist


def step_returns(env: Env, field: str) -> bool:
    """Whether `step` takes this field, untouched, from `compute_<field>` of its goals and info.

    False means only that the trace does not show it.
    """
    function = getattr(env, f"compute_{field}")
    calls: list[tuple[Any, Any]] = []
    verdicts: list[bool] = []

    def watch(*args: Any, **keywords: Any) -> Any:
        calls.append((function(*args, **keywords), hoist(lambda: function(*args, **keywords))))
        return calls[-1][0]

    def step(state: Any, action: Any) -> None:
        _, ts = _with_method(env, f"compute_{field}", watch).step(state, action)
        goals = ts.obs["achieved_goal"], ts.obs["desired_goal"]
        program, inputs = hoist(lambda: function(*goals, ts.info))
        verdicts.extend(
            result is getattr(ts, field) and made == program and trees.is_same(read, inputs)
            for result, (made, read) in calls
        )

    try:
        state = jax.eval_shape(lambda: env.reset(jax.random.key(0))[0])
        jax.eval_shape(step, state, spaces.layout(env.action_space))
    except Exception:  # The caller then compares real steps, and reports what fails there.
        return False
    return any(verdicts)


def _with_method(env: Env, name: str, method: Callable[..., Any]) -> Env:
    twin = copy.copy(env)
    object.__setattr__(twin, name, method)  # An env is frozen.
    return twin
