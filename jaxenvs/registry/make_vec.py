"""`make_vec`: the one way to make a batch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, cast

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jax.tree_util import KeyPath
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree, Shaped

from jaxenvs.core import trees
from jaxenvs.core.backend import Overlap
from jaxenvs.core.env import Env
from jaxenvs.core.errors import UsageError, suggest, whole_number
from jaxenvs.core.spec import Spec
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.registry import backends, ids, resolver
from jaxenvs.registry.resolver import Resolved
from jaxenvs.vector.batch import Batch
from jaxenvs.vector.mixed import mix
from jaxenvs.vector.native import sharding
from jaxenvs.vector.options import BatchOptions, is_column
from jaxenvs.vector.runs import RunsBackend
from jaxenvs.vector.totals import as_names

_BATCH_OPTIONS = ("max_episode_steps", "autoreset", "action_repeat", "totals", "mesh")
_BACKEND_OPTIONS = tuple(name for entry in backends.BACKENDS.values() for name in entry.options)
_OPTIONS = (*_BATCH_OPTIONS, "action_masks", "runs", *_BACKEND_OPTIONS)

# An id, Gymnasium's spec of one, a native env, or a class or function that makes an env.
Entry: TypeAlias = str | EnvSpec | Env[Any] | Callable[..., object]


class _NotGiven:
    """Tells an option that was left out from one given its default, which beats a saved one."""

    def __repr__(self) -> str:
        return "..."


_NOT_GIVEN: Any = _NotGiven()


def make_vec(
    env: Entry | Sequence[Entry] | Spec,
    num_envs: int | Sequence[int] | None = None,
    *,
    backend: str | Sequence[str | None] | None = None,
    max_episode_steps: int | None = _NOT_GIVEN,
    autoreset: bool = _NOT_GIVEN,
    action_repeat: int = _NOT_GIVEN,
    totals: Sequence[str] | None = _NOT_GIVEN,
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    randomize: Callable[[PRNGKeyArray], Mapping[str, PyTree[ArrayLike]]] | None = _NOT_GIVEN,
    per_env: Mapping[str, PyTree[Shaped[ArrayLike, "envs ..."]]] | None = _NOT_GIVEN,
    reset_strategy: str = _NOT_GIVEN,
    mesh: jax.sharding.Mesh | Literal["auto"] | None = _NOT_GIVEN,
    workers: int | None = _NOT_GIVEN,
    timeout: float | None = _NOT_GIVEN,
    on_error: str = _NOT_GIVEN,
    info_spec: Mapping[str, Any] | None = _NOT_GIVEN,
    probe_steps: int = _NOT_GIVEN,
    reset_options: Mapping[str, Any] | None = _NOT_GIVEN,
    action_masks: bool | Literal["auto"] | None = _NOT_GIVEN,
    runs: int | None = _NOT_GIVEN,
    **keywords: Any,
) -> VecEnv:
    """Make a batch of envs.

    Args:
        env: an id or an `EnvSpec` as `gymnasium.make` takes them, "module:Class", an `Env`, a
            factory of Gymnasium envs, a list of those, or a saved `Spec`. Another JAX suite's id
            follows its name, as in "gymnax/Breakout-MinAtar".
            Options given beside a `Spec` beat the saved ones.
        num_envs: the copies of each entry, or a list of counts. Default: 1.
        backend: "jax", "gymnasium" or "ale", or one for each entry. By default a native id runs
            natively, `ALE/*` on ALE, and any other id or a factory on Gymnasium.
        max_episode_steps: replaces the registered time limit, and -1 removes it. It counts inner
            steps.
        autoreset: True (the default) resets an env in the step that ends it. With False it
            stays paused until `reset_where`.
        action_repeat: inner steps for each action. Rewards add up, and an ending stops it.
        totals: info keys that add up as rewards do, such as a cost: over an action's repeats,
            over the episode into `ts.episode_totals`, and over a replay row's steps.
        env_kwargs: keywords for the env, or a dict for each entry. They beat `**keywords`.
        randomize: native: `lambda key: {"field": value}`, drawn for each episode.
        per_env: native: `{"field": array}`, with a row for each env.
        reset_strategy: native: "auto" (the default), "select", "prefetch" or "gather". It
            changes speed, never results.
        mesh: native: a one-axis mesh to shard the envs over, or "auto" for all local devices.
        workers: Gymnasium: processes for each entry; 0 steps in this one. By default there is
            at least one, and more if the cores and the measured cost of a step repay them.
        timeout: Gymnasium: the seconds after which a worker counts as hung.
        on_error: Gymnasium: "raise" (the default), or "restart" to replace an env that fails.
        info_spec: Gymnasium: `{"key": example}` for info keys that probing misses.
        probe_steps: Gymnasium: steps of a probe env, to find the info keys. 0 builds none.
        reset_options: Gymnasium: the `options` of every reset, automatic ones too.
        action_masks: True takes masks from `info["action_mask"]`, `obs["action_mask"]` or the
            env's `action_masks()`, and "auto" does so if there are any. By default only those of
            `TimeStep(action_mask=)` count, and with False none does.
        runs: the size of a `jax.vmap` that the batch will run under. Host envs need it, and the
            pool then holds `num_envs` for each run.
        **keywords: go to the env. One that it does not know is an error.

    Examples:
        >>> make_vec(["CartPole-v1", "Acrobot-v1"], 2)
        VecEnv(2 x CartPole-v1, 2 x Acrobot-v1, backend='jax')
    """
    arguments = locals()
    given = {name: arguments[name] for name in _OPTIONS if arguments[name] is not _NOT_GIVEN}
    return _build(_make_spec(env, num_envs, backend, env_kwargs, keywords, given))


def _make_spec(
    env: object,
    num_envs: object,
    backend: object,
    env_kwargs: object,
    keywords: dict[str, Any],
    given: dict[str, Any],
) -> Spec:
    if isinstance(env, Spec):
        saved = env
    else:
        sources = tuple(env) if isinstance(env, list | tuple) else (env,)
        unset: Any = (None,) * len(sources)
        saved = Spec(sources, (1,) * len(sources), unset, ({},) * len(sources), {})
    if not saved.ids:
        raise UsageError("make_vec was given an empty list. Name at least one env.")

    def for_each_entry(name: str, value: object, default: Sequence[Any]) -> Sequence[Any]:
        if value is None:
            return default
        if not isinstance(value, list | tuple | np.ndarray):
            return (value,) * len(saved.ids)
        if len(value) != len(saved.ids):
            raise UsageError(
                f"{name} has {len(value)} items, for {len(saved.ids)} entries. "
                "Give one for each entry, or a single one for all."
            )
        return list(value)

    counts = for_each_entry("num_envs", num_envs, saved.num_envs)
    least = 0 if isinstance(env, Spec) and any(counts) else 1  # `take` can leave a task no env.
    extras = for_each_entry("env_kwargs", env_kwargs, ({},) * len(saved.ids))
    if not all(isinstance(extra, Mapping) for extra in extras):
        raise UsageError(
            f"env_kwargs must be a dict, or a dict for each entry, not {env_kwargs!r}."
        )
    requested = for_each_entry("backend", backend, saved.backends)
    options = {
        name: value for name, value in {**saved.options, **given}.items() if value is not None
    }
    if "per_env" in options:
        options["per_env"] = trees.detached(options["per_env"])
    merged = [{**old, **keywords, **new} for old, new in zip(saved.env_kwargs, extras, strict=True)]
    sources, resolved, kwargs = zip(*_locate(saved.ids, requested, merged, options), strict=True)
    for source, own in zip(sources, kwargs, strict=True):
        resolver.check_clashes(source, {name: given[name] for name in given.keys() - own.keys()})
    _check_options(options, resolved)
    counts = tuple(whole_number("num_envs", count, least) for count in counts)
    return Spec(sources, counts, resolved, kwargs, options)


def _locate(
    sources: Sequence[Any],
    requested: Sequence[str | None],
    keywords: Sequence[dict[str, Any]],
    options: Mapping[str, Any],
) -> list[Resolved]:
    entries = list(map(backends.locate, sources, requested, keywords))
    asks_for_host = options.keys() & backends.BACKENDS["gymnasium"].options
    if asks_for_host and all(entry.backend != "gymnasium" for entry in entries):
        # `workers=` and the like choose Gymnasium, for any spelling but the exact id.
        for task, source in enumerate(sources):
            if not isinstance(source, str | EnvSpec) or requested[task] is not None:
                continue
            name = entries[task].source
            if source != name and name in gymnasium.registry:
                entries[task] = backends.locate(source, "gymnasium", keywords[task])
    return entries


def _check_options(options: dict[str, Any], resolved: Sequence[str]) -> None:
    for name in options:
        if name not in _OPTIONS:
            raise UsageError(f"The spec has an unknown option {name!r}.{suggest(name, _OPTIONS)}")
    for owner, entry in backends.BACKENDS.items():
        for name in entry.options:
            if name in options and owner not in resolved:
                if name == "workers" and "ale" in resolved:
                    raise UsageError(
                        "workers= is for backend='gymnasium'. For Atari games, num_threads= "
                        "limits the number of workers."
                    )
                raise UsageError(
                    f"{name}= is for backend={owner!r}, but this batch runs on "
                    f"{' and '.join(sorted(set(resolved)))}. Choose that backend, or pass "
                    f"{name}=None. If it is meant for the env, use env_kwargs={{{name!r}: ...}}."
                )
    if "max_episode_steps" in options:
        options["max_episode_steps"] = ids.checked_limit(options["max_episode_steps"])
    if "action_repeat" in options:
        options["action_repeat"] = whole_number("action_repeat", options["action_repeat"])
    if not isinstance(options.get("autoreset", True), bool | np.bool_):
        raise UsageError(f"autoreset must be True or False, not {options['autoreset']!r}.")
    if "totals" in options:
        options["totals"] = as_names(options["totals"])
    if "runs" in options:
        options["runs"] = whole_number("runs", options["runs"])
    if not isinstance(masks := options.get("action_masks", True), bool) and masks != "auto":
        raise UsageError(f"action_masks must be True, False or 'auto', not {masks!r}.")
    if "mesh" in options and tuple(resolved) != ("jax",):
        raise UsageError(
            "mesh= shards a native batch of one task. Make a batch for each task; with host "
            "envs, let each process make its own batch."
        )
    if "per_env" in options and set(resolved) != {"jax"}:
        raise UsageError("per_env= has a row for every env, so all the entries must be native.")


def _build(spec: Spec) -> VecEnv:
    mesh = sharding.as_mesh(spec.options.get("mesh"), sum(spec.num_envs))
    with contextlib.ExitStack() as on_failure:
        parts = []
        for task, count in enumerate(spec.num_envs):
            options = dict(spec.options)
            if len(spec.ids) > 1 and isinstance(options.get("per_env"), Mapping):
                options["per_env"] = _rows_of_task(options["per_env"], spec.num_envs, task)
            runs = None if spec.backends[task] == "jax" else options.get("runs")
            entry = spec.backends[task], spec.ids[task], count * (runs or 1), spec.env_kwargs[task]
            part = backends.build(*entry, options)
            on_failure.callback(part.close)
            parts.append(
                RunsBackend(cast(Overlap, part), runs, sum(spec.num_envs)) if runs else part
            )
        options = {name: spec.options[name] for name in _BATCH_OPTIONS if name in spec.options}
        options["mesh"] = mesh
        batch = Batch(mix(parts), spec, BatchOptions(**options))
        on_failure.pop_all()
    return batch


def _rows_of_task(per_env: Mapping[str, Any], counts: Sequence[int], task: int) -> dict[str, Any]:
    def cut(path: KeyPath, values: Any) -> Any:
        if np.shape(values)[:1] != (sum(counts),):
            raise UsageError(
                f"per_env gives {path[0].key!r} the shape {np.shape(values)}, but it needs a row "
                f"for each of the {sum(counts)} envs."
            )
        return values[sum(counts[:task]) : sum(counts[: task + 1])]

    return jax.tree.map_with_path(cut, dict(per_env), is_leaf=is_column)
