"""Reading Minari datasets: as transitions, and an episode's infos in either form."""

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxenvs.core.errors import EnvWarning, UsageError, suggest
from jaxenvs.core.info import Info
from jaxenvs.core.info.columns import columns, from_columns
from jaxenvs.core.info.stacking import stack_infos
from jaxenvs.core.timestep import Transition

from . import folders, layout, transitions
from .layout import SPILLED, Columns
from .values import Objects, loads

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset


def from_minari(dataset: "MinariDataset | str") -> Transition:
    """A dataset's episodes, end to end, as a `[T, 1]` `Transition` that fills a HER buffer.

    A part that no JAX array can hold, such as a Text observation, becomes an info of strings, with
    one warning.

    Args:
        dataset: a `minari.MinariDataset`, whoever recorded it, or the id of a local one. All of
            it is loaded; for a part, pass `dataset.filter_episodes(...)`.
    """
    dataset = _open(dataset)
    traj, notes = transitions.load(dataset)
    if notes:
        remedy = "dataset[i] and read_info_dicts(dataset[i]) give the originals."
        message = f"Not all of {dataset.id} loads as it is stored. {' '.join(notes)} {remedy}"
        warnings.warn(message, EnvWarning, stacklevel=2)
    return traj


def read_info_dicts(episode: "EpisodeData", *, allow_pickle: bool = False) -> list[dict[str, Any]]:
    """An episode's T+1 infos as the dicts that the env gave, the reset's first.

    Args:
        episode: a `minari.EpisodeData`, such as `dataset[0]`.
        allow_pickle: restore spilled Python objects. Otherwise each comes as its repr, with a
            warning, since a pickle from someone else can run any code.
    """
    stored = _read_columns(episode)
    dicts = layout.to_info(stored, len(episode) + 1, coded=False).to_list()
    _add_spills(dicts, stored, "pickle" if allow_pickle else "repr")
    return dicts


def read_info_columns(episode: "EpisodeData") -> Info:
    """An episode's infos as an `Info` of NumPy columns and masks with T+1 rows, the reset's first.

    A key's spilled values are included if one column can hold them with its others.

    Args:
        episode: a `minari.EpisodeData`, such as `dataset[0]`.
    """
    stored = _read_columns(episode)
    info = layout.to_info(stored, len(episode) + 1)
    if not any(stored.get(SPILLED, ())):
        return info
    dicts, found = info.to_list(), columns(info)
    for key in _add_spills(dicts, stored, "none"):
        with contextlib.suppress(UsageError):
            alone = [{key: row[key]} if key in row else {} for row in dicts]
            stacked = jax.device_get(stack_infos(alone))
            found = [column for column in found if column.path[0] not in stacked] + columns(stacked)
    return from_columns(found, np.zeros(len(dicts), bool))


def _add_spills(dicts: list[dict[str, Any]], stored: Columns, objects: Objects) -> set[str]:
    """Put the spilled values back in their dicts, and give the top-level keys that had some."""
    keys = set()
    for info, text in zip(dicts, stored.get(SPILLED, ()), strict=False):
        for path, value in loads(text, objects) if text else ():
            parent, (key, *rest) = info, path
            while rest and isinstance(parent.setdefault(key, {}), dict):
                parent, (key, *rest) = parent[key], rest
            parent["/".join([key, *rest])] = value
            keys.add(path[0])
    return keys


def _read_columns(episode: "EpisodeData") -> Columns:
    if not isinstance(episode, folders.import_minari().EpisodeData):
        raise UsageError(f"Expected one episode, such as dataset[0], not {type(episode).__name__}.")
    return layout.read_columns(episode)


def _open(dataset: Any) -> "MinariDataset":
    minari = folders.import_minari()
    if isinstance(dataset, str):
        if not folders.is_dataset(path := folders.find(dataset)):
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
