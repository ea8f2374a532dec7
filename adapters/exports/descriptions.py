"""What Gymnasium would say of one env of a batch: its `render_mode`, `metadata` and `spec`."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from jaxenvs.core.attributes import Access
from jaxenvs.core.env import Env
from jaxenvs.core.errors import Error
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.registry.backends import BACKENDS
from jaxenvs.registry.builtin import BUILTIN
from jaxenvs.registry.make_vec import make_vec
from jaxenvs.vector.batch import Batch

from ..suites.support import NEVER
from . import batches

_FPS = 30  # Where nothing says more. It is also ale-py's figure.
_ENTRY_POINT = "jaxenvs.adapters:to_gymnasium"
_VECTOR_ENTRY_POINT = "jaxenvs.adapters.exports.gymnasium_vector:from_spec"


def peek(envs: VecEnv, row: int, name: str) -> Any:
    """An env's attribute, or None if it cannot be had."""
    try:
        return envs._access({row: Access("get", name)})[row]
    except (AttributeError, Error):
        return None


def own_render_mode(envs: VecEnv, row: int) -> str | None:
    """The mode that the env was made with."""
    batch = batches.inside(envs)
    if batch is None:
        return None
    if _backend(batch, row) == "gymnasium":
        return peek(batch, row, "render_mode")
    return {**batch.spec.options, **batch.spec.env_kwargs[batch.task_ids[row]]}.get("render_mode")


def metadata(envs: VecEnv, row: int, render_mode: str | None) -> dict[str, Any]:
    """The env's own, with what an export in this mode adds."""
    own = peek(envs, row, "metadata")
    found = dict(own) if isinstance(own, Mapping) else {}
    for library in ("jax", "torch"):  # These promise that library's arrays.
        found.pop(library, None)
    if batches.rows_on(envs, "gymnasium")[row]:
        modes = list(found.get("render_modes", ()))
        if render_mode is not None and render_mode not in modes:
            modes.append(render_mode)
        default = {"render_fps": _FPS} if render_mode == "rgb_array" else {}
        return default | found | {"render_modes": modes}
    kind = peek(envs, row, "__class__")
    can_draw = getattr(kind, "render", None) is not Env.render
    stock = (_stock_spec(kind, name) for name in BUILTIN)
    fps = next((_fps_of(spec) for spec in stock if spec), _FPS)
    return {"render_fps": fps} | found | {"render_modes": ["rgb_array"] * can_draw}


def spec(envs: VecEnv, row: int, render_mode: str | None) -> EnvSpec | None:
    """From which `gymnasium.make` builds such an env, without jaxenvs's wrappers."""
    batch = batches.inside(envs)
    found = batch and _spec(batch, row, render_mode)
    if found and found.entry_point == _ENTRY_POINT and found.max_episode_steps is not None:
        # The TimeLimit that `gymnasium.make` adds takes over, so that a caller can raise it.
        found.kwargs["max_episode_steps"] = NEVER
    return found or None


def vector_spec(envs: VecEnv, mode: AutoresetMode, render_mode: str | None) -> EnvSpec | None:
    """From which `gymnasium.make_vec` builds such a vector env, if the envs are all alike."""
    if not isinstance(envs, Batch) or len(envs.task_names) > 1:
        return None
    found = _spec(envs, 0, render_mode)
    if found is None:
        return None
    kwargs, how = {**found.kwargs, "num_envs": envs.num_envs}, {"autoreset_mode": mode.value}
    if found.entry_point == _ENTRY_POINT:
        entries: Any = {"entry_point": None, "vector_entry_point": _VECTOR_ENTRY_POINT}
        return dataclasses.replace(found, kwargs=kwargs | how, **entries)
    kwargs |= {"vectorization_mode": "sync", "vector_kwargs": how}
    return dataclasses.replace(found, kwargs=kwargs)


def _spec(batch: Batch, row: int, render_mode: str | None) -> EnvSpec | None:
    task, limit = batch.task_ids[row], batches.limit_of(batch, row)
    entry, backend = batch.spec.ids[task], _backend(batch, row)
    if backend == "gymnasium":
        stock = peek(batch, row, "spec")
        if isinstance(stock, EnvSpec) and batch.action_repeat == 1:
            return _host_spec(stock, entry, limit, render_mode)
    elif backend == "jax":
        stock = _stock_spec(peek(batch, row, "__class__"), batch.task_names[task])
    else:
        stock = gymnasium.registry.get(batch.task_names[task])
    if not isinstance(entry, str) or (batch.spec.options.get("per_env") and batch.num_envs > 1):
        return None
    try:
        return EnvSpec(
            entry,
            _ENTRY_POINT,
            reward_threshold=getattr(stock, "reward_threshold", None),
            nondeterministic=getattr(stock, "nondeterministic", False),
            # A TimeLimit from the spec would count outer steps.
            max_episode_steps=limit if batch.action_repeat == 1 else None,
            kwargs={"env": entry, **_options(batch, task), "render_mode": render_mode},
        )
    except gymnasium.error.Error:  # Gymnasium allows fewer characters in an id.
        return None


def _host_spec(own: EnvSpec, entry: object, limit: int | None, render_mode: str | None) -> EnvSpec:
    kwargs = own.kwargs | ({"render_mode": render_mode} if render_mode else {})
    if callable(entry):
        return dataclasses.replace(
            own, kwargs=kwargs, max_episode_steps=limit or own.max_episode_steps
        )
    # The env of an id lacks the wrappers whose work the batch does.
    whole = entry if isinstance(entry, EnvSpec) else gymnasium.registry.get(own.id, own)
    return dataclasses.replace(whole, kwargs=kwargs, max_episode_steps=limit)


def _options(batch: Batch, task: int) -> dict[str, Any]:
    """The keywords of `make_vec` that give one task again."""
    saved, backend = batch.spec, batch.spec.backends[task]
    takes = ("max_episode_steps", "action_repeat", *BACKENDS[backend].options)
    options = {name: value for name, value in saved.options.items() if name in takes}
    options["backend"] = backend
    taken = inspect.signature(make_vec).parameters
    for name, value in saved.env_kwargs[task].items():
        if name in taken and name != "render_mode":
            options.setdefault("env_kwargs", {})[name] = value
        else:
            options[name] = value
    return options


def _backend(batch: Batch, row: int) -> str:
    return batch.spec.backends[batch.task_ids[row]]


def _stock_spec(kind: type | None, name: str) -> EnvSpec | None:
    """Gymnasium's spec of a built-in id, if the env is of that id's class."""
    if kind is None or name not in BUILTIN or name not in gymnasium.registry:
        return None
    return (
        gymnasium.registry[name] if pkgutil.resolve_name(BUILTIN[name][0]) in kind.mro() else None
    )


def _fps_of(spec: EnvSpec) -> float:
    creator = spec.entry_point
    creator = pkgutil.resolve_name(creator) if isinstance(creator, str) else creator
    return getattr(creator, "metadata", {}).get("render_fps", _FPS)
