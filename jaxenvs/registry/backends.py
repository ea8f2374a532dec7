"""Which backend serves an entry of `make_vec`, and building it."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

import gymnasium

from jaxenvs.core.backend import Backend
from jaxenvs.core.env import Env
from jaxenvs.core.errors import UsageError, suggest
from jaxenvs.registry import ids
from jaxenvs.vector.native import NativeBackend

# The options of `make_vec` that each backend takes.
OPTIONS = {
    "jax": ("randomize", "per_env", "reset_strategy"),
    "gymnasium": ("workers", "timeout", "on_error", "info_spec", "probe_steps"),
    "ale": (),
}
# Named, not imported: `make_backend(source, num_envs, env_kwargs, **options)`.
_ADAPTERS = {
    "gymnasium": "jaxenvs.adapters.from_gymnasium:make_backend",
    "ale": "jaxenvs.adapters.from_ale:make_backend",
}
_NEAREST_GAME = "jaxenvs.adapters.ale_options:nearest_id"
_HOST_IDS = ("Crafter-v1",)


def resolve(source: Any, requested: str | None) -> str:
    """The name of the backend for one entry."""
    if requested is not None and requested not in OPTIONS:
        hint = suggest(str(requested), OPTIONS)
        raise UsageError(f"backend is {requested!r}, not one of {list(OPTIONS)}.{hint}")
    if isinstance(source, Env) or (inspect.isclass(source) and issubclass(source, Env)):
        if requested not in (None, "jax"):
            raise UsageError(f"A jaxenvs.Env runs on backend='jax', not {requested!r}.")
        return "jax"
    if not isinstance(source, str):
        if not callable(source):
            raise UsageError(
                f"make_vec takes an id, a jaxenvs.Env, a factory, a list of those or a Spec, not "
                f"a {type(source).__name__}. For a Gymnasium env, pass a function that makes one."
            )
        return requested or "gymnasium"
    if requested in ("jax", "ale"):
        return requested
    if requested is None and source in ids.registered_ids():
        return "jax"
    if source.startswith("ALE/"):
        return requested or "ale"
    _check_gymnasium_id(source)
    return "gymnasium"


def _check_gymnasium_id(source: str) -> None:
    known = [*ids.registered_ids(), *_HOST_IDS, *gymnasium.registry]
    is_unversioned = any(name.rpartition("-v")[0] == source for name in gymnasium.registry)
    if ":" not in source and source not in known and not is_unversioned:
        game = pkgutil.resolve_name(_NEAREST_GAME)(source)
        hint = f" Did you mean {game!r}?" if game else suggest(source, known)
        raise UsageError(
            f"No env has the id {source!r}.{hint} If a package registers it "
            f"with Gymnasium, import that first, or write 'package:{source}'."
        )


def build(
    name: str, source: Any, num_envs: int, env_kwargs: Mapping[str, Any], options: Mapping[str, Any]
) -> Backend:
    """The backend for one entry. It is given the options that it takes."""
    options = {option: options[option] for option in OPTIONS[name] if option in options}
    if name != "jax":
        return pkgutil.resolve_name(_ADAPTERS[name])(source, num_envs, dict(env_kwargs), **options)
    if isinstance(source, str):
        return NativeBackend(ids.make(source, **env_kwargs), num_envs, task_name=source, **options)
    return NativeBackend(ids.build(source, env_kwargs), num_envs, **options)
