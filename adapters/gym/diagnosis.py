"""Telling a newcomer what they gave in place of a Gymnasium env, and the line that mends it."""

import os
import re
from typing import Any

import gymnasium

_NEEDED = ("reset", "step", "observation_space", "action_space")
_NO_OPENGL = re.compile(r"OpenGL|gladLoadGL|GLFW|MUJOCO_GL|OSMesa|\bEGL|mujoco.(egl|osmesa|glfw)")


def why_not_an_env(env: Any) -> str | None:
    """What `env` is instead, as "a ..., which ... . Do this.", or None if it is one host env."""
    name = type(env).__name__

    def has(*names: str) -> bool:
        return all(hasattr(env, one) for one in names)

    if isinstance(env, type):
        return f"the class {env.__name__} itself. Call it: return {env.__name__}()."
    if isinstance(env, str):
        return f"the string {env!r}. Pass an id to make_vec itself, or return gymnasium.make(id)."
    if any(base.__module__ == "jaxenvs.core.env" for base in type(env).__mro__):
        return (
            f"a {name}, which is a jaxenvs.Env and not a Gymnasium env. Pass the Env itself, or "
            'backend="jax".'
        )
    if isinstance(env, gymnasium.vector.VectorEnv) or has("num_envs", "step_async", "step_wait"):
        return f"a {name}, which is a VectorEnv or a VecEnv. Return one env: make_vec batches it."
    has_spaces = has(*_NEEDED) and not callable(env.observation_space)
    if has_spaces:
        return None
    if has("observation_spec", "action_spec"):
        return (
            f"a {name}, which has the specs of a dm_env in place of Gymnasium's spaces. For "
            "dm_control, pip install shimmy and return shimmy.DmControlCompatibilityV0(env). "
            "Wrap any other in a gymnasium.Env."
        )
    first = env[0] if isinstance(env, tuple) and env else env
    packages = {base.__module__.partition(".")[0] for base in type(first).__mro__}
    for package in packages & {"brax", "gymnax", "jumanji"}:
        return f"a {package} env, which runs in JAX. Use jaxenvs.adapters.from_{package}."
    if missing := [one for one in _NEEDED if not hasattr(env, one)]:
        return f"a {name}, which has no {missing[0]}. Return a Gymnasium env."
    return f"a {name}, whose observation_space is a method. Make it a space, or a @property."


def advice_on(error: str) -> str:
    """A line to follow an env's traceback, if the cause is a known one."""
    if "mujoco" not in error.lower() or not _NO_OPENGL.search(error):
        return ""
    backend = os.environ.get("MUJOCO_GL")
    setting = "is not set" if backend is None else f"is {backend!r}"
    return (
        f"\nMuJoCo has no OpenGL to draw with, and MUJOCO_GL {setting}. With no display, run "
        "`export MUJOCO_GL=egl` before Python starts (it needs libEGL), or `export "
        "MUJOCO_GL=osmesa` (it needs libOSMesa)."
    )
