"""Reading Minari datasets: as transitions, and an episode's infos in either form."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Space

from jaxenvs.core import conform, spaces, trees
from jaxenvs.core.errors import EnvWarning, UsageError, suggest
from jaxenvs.core.info import Info, columns_of, padding
from jaxenvs.core.info.stacking import stack_infos
from jaxenvs.core.timestep import Transition

from . import layout, store
from .layout import OBS_MASK, SPILLED, Columns
from .values import Objects, loads

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset


def from_minari(dataset: "MinariDataset | str") -> Transition:
    """A dataset's episodes, end to end, as a `[T, 1]` `Transition` that fills a HER buffer.

    Args:
        dataset: a `minari.MinariDataset`, whoever recorded it, or the id of a local one. All of
            it is loaded; for a part, pass `dataset.filter_episodes(...)`.
    """
    dataset = _open(dataset)
    obs_space, action_space = dataset.observation_space, dataset.action_space
    spaces.layout(obs_space, path="The dataset's observation_space")
    spaces.layout(action_space, path="The dataset's action_space")
    steps, columns, has_spills = [], [], False
    for episode in dataset.iterate_episodes() if len(dataset) else ():
        if len(episode):
            steps.append(_steps(episode))
            columns.append(layout.read_columns(episode))
            has_spills |= any(columns[-1].pop(SPILLED, ()))
    if not steps:
        raise UsageError(f"The dataset {dataset.id} has no steps to load.")
    if has_spills:
        message = f"{dataset.id} has spilled infos, which only read_info_dicts gives."
        warnings.warn(message, EnvWarning, stacklevel=2)
    fields = jax.tree.map(lambda *parts: np.concatenate(parts), *steps)
    for name, space in (("obs", obs_space), ("next_obs", obs_space), ("action", action_space)):
        fields[name] = spaces.map_space(_cast, space, fields[name], path=name)

    # Each episode has one more row of infos than steps: its first, which is the reset's.
    first = fields["first"]
    after = np.arange(len(first)) + np.cumsum(first)
    infos = _join_infos(columns, [len(part["first"]) + 1 for part in steps])
    fields["info"] = trees.rows(infos, after)
    fields["reset_info"] = trees.zero_unless(first, trees.rows(infos, after - 1))
    if any(name.startswith(OBS_MASK) for name in columns[0]):
        fields["obs_mask"] = spaces.map_space(
            lambda name, _: np.concatenate([episode[name][:-1] for episode in columns]),
            obs_space,
            path=OBS_MASK,
        )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf[:, None]), Transition(**fields))


def read_info_dicts(episode: "EpisodeData", *, allow_pickle: bool = False) -> list[dict[str, Any]]:
    """An episode's T+1 infos as the dicts that the env gave, the reset's first.

    Args:
        episode: a `minari.EpisodeData`, such as `dataset[0]`.
        allow_pickle: restore spilled Python objects. Otherwise each comes as its repr, with a
            warning, since a pickle from someone else can run any code.
    """
    columns = _read_columns(episode)
    dicts = layout.from_columns(columns, len(episode) + 1).to_list()
    _add_spills(dicts, columns, "pickle" if allow_pickle else "repr")
    return dicts


def read_info_columns(episode: "EpisodeData") -> Info:
    """An episode's infos as an `Info` of NumPy columns and masks with T+1 rows, the reset's first.

    A key's spilled values are included if one column can hold them with its others.

    Args:
        episode: a `minari.EpisodeData`, such as `dataset[0]`.
    """
    columns = _read_columns(episode)
    info = layout.from_columns(columns, len(episode) + 1)
    if not any(columns.get(SPILLED, ())):
        return info
    dicts = info.to_list()
    values, mask = dict(columns_of(info)), dict(info.mask)
    for key in _add_spills(dicts, columns, "none"):
        with contextlib.suppress(UsageError):
            alone = [{key: row[key]} if key in row else {} for row in dicts]
            stacked = jax.device_get(stack_infos(alone))
            values |= columns_of(stacked)
            mask |= stacked.mask
    return Info(values, mask, np.zeros(len(dicts), bool))


def _add_spills(dicts: list[dict[str, Any]], columns: Columns, objects: Objects) -> set[str]:
    """Put the spilled values back in their dicts, and give the top-level keys that had some."""
    keys = set()
    for info, text in zip(dicts, columns.get(SPILLED, ()), strict=False):
        for path, value in loads(text, objects) if text else ():
            parent, (key, *rest) = info, path
            while rest and isinstance(parent.setdefault(key, {}), dict):
                parent, (key, *rest) = parent[key], rest
            parent["/".join([key, *rest])] = value
            keys.add(path[0])
    return keys


def _read_columns(episode: "EpisodeData") -> Columns:
    if not isinstance(episode, store.import_minari().EpisodeData):
        raise UsageError(f"Expected one episode, such as dataset[0], not {type(episode).__name__}.")
    return layout.read_columns(episode)


def _open(dataset: Any) -> "MinariDataset":
    minari = store.import_minari()
    if isinstance(dataset, str):
        if not store.is_dataset(path := store.find(dataset)):
            raise UsageError(
                f"There is no dataset in {path}.{suggest(dataset, minari.list_local_datasets())} "
                f"Fetch a published one with `minari download {dataset}`."
            )
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise UsageError(
            f"from_minari takes a MinariDataset or its id, not a {type(dataset).__name__}."
        )
    layout.check_version(dataset.storage.metadata)
    return dataset


def _steps(episode: "EpisodeData") -> dict[str, Any]:
    count = len(episode)
    if any(len(leaf) != count + 1 for leaf in jax.tree.leaves(episode.observations)):
        raise UsageError(
            f"Episode {episode.id} has {count} steps but not {count + 1} observations, so its "
            "next observations are unknown. Leave it out with dataset.filter_episodes."
        )
    terminated, truncated = episode.terminations.astype(bool), episode.truncations.astype(bool)
    reward = episode.rewards.astype(np.float32)
    return {
        "obs": trees.rows(episode.observations, slice(None, -1)),
        "next_obs": trees.rows(episode.observations, slice(1, None)),
        "action": episode.actions,
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "first": np.arange(count) == 0,
        "valid": np.ones(count, bool),
        "episode_return": np.cumsum(reward),
        "episode_length": np.arange(1, count + 1, dtype=np.int32),
        "episode_done": terminated | truncated,
        "fault": np.zeros(count, np.int32),
    }


def _cast(path: str, space: Space[Any], values: np.ndarray) -> np.ndarray:
    return conform.narrowed(values, spaces.dtype_of(space), f"The dataset's {path}")


def _join_infos(episodes: Iterable[Columns], rows: Iterable[int]) -> Info:
    """One `Info` of all the rows. Like episodes are joined in NumPy, and only the rest padded."""
    infos = []
    pairs = zip(episodes, rows, strict=True)
    for schema, group in itertools.groupby(pairs, lambda pair: layout.schema(pair[0])):
        parts, counts = zip(*group, strict=True)
        columns = {}
        for name in schema:
            column = np.concatenate([part[name] for part in parts])
            if column.dtype != object:
                dtype = np.dtype(jax.dtypes.canonicalize_dtype(column.dtype))
                column = conform.narrowed(column, dtype, f"The dataset's info {name!r}")
            columns[name] = column
        infos.append(layout.from_columns(columns, sum(counts)))
    like = padding.unite([trees.rows(info, 0) for info in infos])
    padded = (padding.pad(info, like) for info in infos)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *padded)
