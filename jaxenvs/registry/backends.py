"""Which backend serves an entry of `make_vec`, and building it."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium

from jaxenvs.core.backend import Backend
from jaxenvs.core.env import Env
from jaxenvs.core.errors import UsageError, check_choice, suggest
from jaxenvs.registry import ids
from jaxenvs.vector.native.backend import NativeBackend

MakeBackend = Callable[..., Backend]


class _Entry(NamedTuple):
    make: MakeBackend | str  # A string is "module:name", imported on first use.
    options: tuple[str, ...] = ()  # Those of `make_vec` that it takes.
    prefix: str | None = None  # Of the ids that are its own.


def _make_native(source: Any, num_envs: int, fields: dict[str, Any], **options: Any) -> Backend:
    if isinstance(source, str):
        return NativeBackend(ids.make(source, **fields), num_envs, task_name=source, **options)
    return NativeBackend(ids.build(source, fields), num_envs, **options)


BACKENDS = {
    "jax": _Entry(_make_native, ("randomize", "per_env", "reset_strategy")),
    "gymnasium": _Entry(
        "jaxenvs.adapters.gym.backend:make_backend",
        ("workers", "timeout", "on_error", "info_spec", "probe_steps"),
    ),
    "ale": _Entry("jaxenvs.adapters.atari.backend:make_backend", prefix="ALE/"),
}
_BUILT_IN = tuple(BACKENDS)
_NEAREST_GAME = "jaxenvs.adapters.atari.options:nearest_id"
_HOST_IDS = ("Crafter-v1",)


def register_backend(name: str, make_backend: MakeBackend, *, prefix: str | None = None) -> None:
    """Let `make_vec` run another kind of env. Registering a name again replaces it.

    Args:
        name: for `make_vec(..., backend=name)`.
        make_backend: `(source, num_envs, env_kwargs) -> adapters.CallbackBackend`. `source` is
            the id or the factory that `make_vec` was given, and `env_kwargs` its other keywords.
        prefix: ids that start with it go to this backend with no need for `backend=`.
    """
    is_named = isinstance(name, str) and name and isinstance(prefix, str | None) and prefix != ""
    if not is_named or name in _BUILT_IN or not callable(make_backend):
        raise UsageError(
            f"register_backend takes a name other than {list(_BUILT_IN)}, a function and perhaps "
            f"a prefix of ids, not {name!r}, {make_backend!r} and {prefix!r}."
        )
    BACKENDS[name] = _Entry(make_backend, prefix=prefix)


def resolve(source: Any, requested: str | None) -> str:
    """The name of the backend for one entry."""
    if requested is not None:
        check_choice("backend", requested, BACKENDS)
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
    if requested is not None and requested != "gymnasium":
        return requested
    if requested is None and source in ids.registered_ids():
        return "jax"
    for name, entry in BACKENDS.items():
        if entry.prefix and source.startswith(entry.prefix):
            return requested or name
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
    make, taken, _ = BACKENDS[name]
    make = pkgutil.resolve_name(make) if isinstance(make, str) else make
    options = {option: options[option] for option in taken if option in options}
    backend = make(source, num_envs, dict(env_kwargs), **options)
    if not isinstance(backend, Backend):
        raise UsageError(
            f"The function of the backend {name!r} returned a {type(backend).__name__}. "
            "Return jaxenvs.adapters.CallbackBackend(task, envs)."
        )
    if backend.num_envs != num_envs:
        backend.close()
        raise UsageError(f"The backend {name!r} made {backend.num_envs} envs, not {num_envs}.")
    backend.name = name
    return backend
