"""Reading Minari datasets: as one `Transition`, and an episode's infos in either form."""

import contextlib
import functools
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Space
from jaxtyping import PyTree

from jaxenvs.core import conform, memory, spaces, trees
from jaxenvs.core.errors import EnvWarning, UsageError, suggest
from jaxenvs.core.info import Info, padding
from jaxenvs.core.info.columns import columns, from_columns
from jaxenvs.core.info.stacking import stack_infos
from jaxenvs.core.timestep import Transition

from . import folders, hdf5_files, layout, odd_parts
from .arrow_files import ARROW_MAX_STEPS
from .episodes import concatenate
from .layout import ACTION_MASK, OBS_MASK, SPILLED, Columns
from .odd_parts import TEXT, Keys
from .spills import Objects, loads

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

_STEP_BYTES = 21  # The reward, the totals and the flags.


def from_minari(
    dataset: "MinariDataset | str", episodes: slice | Sequence[int] | None = None
) -> Transition:
    """A dataset's episodes, end to end, as a `[T, 1]` `Transition` for a buffer's `extend`.

    A part that no JAX array can hold, such as a Text observation, becomes an info of strings, with
    one warning.

    Args:
        dataset: a `minari.MinariDataset`, whoever recorded it, or the id of a local one.
        episodes: those to read, by their positions, as in `range(100)` or `slice(100, 200)`. A
            range or a slice stops at the dataset's end. By default, all.
    """
    dataset = _open(dataset)
    dataset = dataset if episodes is None else _part_of(dataset, episodes)
    traj, notes = _load(dataset)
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


def _part_of(dataset: "MinariDataset", episodes: Any) -> "MinariDataset":
    count, chosen = len(dataset), episodes
    if isinstance(episodes, range) and min(episodes.start, episodes.step - 1, episodes.stop) >= 0:
        chosen = slice(episodes.start, episodes.stop, episodes.step)
    try:
        ids = np.asarray(dataset.episode_indices)[chosen]
    except (IndexError, TypeError, ValueError):
        ids = np.empty(0)
    if ids.ndim != 1 or not ids.size:
        raise UsageError(
            f"episodes={episodes!r} must pick some of the {count:,} episodes of {dataset.id} by "
            f"their positions, as range({count}) does."
        )
    return folders.import_minari().MinariDataset(dataset.storage, ids)


def _load(dataset: "MinariDataset") -> tuple[Transition, list[str]]:
    """The transitions `[T, 1]`, and a sentence for each way in which they are not the dataset."""
    _check_fits(dataset, {})
    if dataset.storage.FORMAT == "hdf5" and len(dataset):
        hdf5_files.check_parts(Path(dataset.storage.data_path))
    obs, action = _Values(dataset.observation_space, "obs"), _Values(dataset.action_space, "action")
    steps, stored, has_spills = [], [], False
    per_episode: set[str] = set()
    for episode in _episodes(dataset):
        steps.append(_steps(episode))
        obs.add(episode.observations, episode, len(episode) + 1, "observations")
        action.add(episode.actions, episode, len(episode), "actions")
        stored.append(layout.read_columns(episode, per_episode))
        has_spills |= any(stored[-1].pop(SPILLED, ()))
        if len(stored) == 1:
            _check_fits(dataset, stored[0])
    if not steps:
        raise UsageError(f"The dataset {dataset.id} has no steps to load.")
    fields: dict[str, Any] = concatenate(steps)

    notes = ["Its spilled infos are left out."] if has_spills else []
    if odd := odd_parts.narrow_infos(stored):
        notes.append(f"The infos {odd} fit no JAX array, and are strings under '<key>{TEXT}'.")
    # Observations and infos have a row more than each episode has steps: the first is the reset's.
    first = fields["first"]
    after = np.arange(len(first)) + np.cumsum(first)
    observations = obs.join(stored, notes)
    fields["obs"], fields["next_obs"] = (trees.rows(observations, at) for at in (after - 1, after))
    del observations
    fields["action"] = action.join(stored, notes)
    if left_out := odd_parts.drop_uncodable(stored):
        notes.append(f"{left_out} are left out: they have too many different strings.")
    if per_episode:
        notes.append(f"The infos {sorted(per_episode)} are left out: they have no row a step.")

    lengths = [len(part["first"]) for part in steps]
    infos = _join_infos(stored, [length + 1 for length in lengths])
    fields["info"] = trees.rows(infos, after)
    fields["reset_info"] = trees.zero_unless(first, trees.rows(infos, after - 1))
    if any(name.startswith(OBS_MASK) for episode in stored for name in episode):

        def join_masks(name: str, space: Any) -> np.ndarray:
            masks = [
                episode[name][:-1] if name in episode else np.ones((length, *space.shape), bool)
                for episode, length in zip(stored, lengths, strict=True)
            ]
            return np.concatenate(masks)

        fields["obs_mask"] = spaces.map_space(join_masks, dataset.observation_space, path=OBS_MASK)
    if all(ACTION_MASK in episode for episode in stored):
        masks = np.concatenate([episode[ACTION_MASK] for episode in stored])
        fields["action_mask"], fields["next_action_mask"] = masks[after - 1], masks[after]
    return jax.tree.map(lambda leaf: jnp.asarray(leaf[:, None]), Transition(**fields)), notes


class _Values:
    """The observations or the actions of all episodes, part by part."""

    def __init__(self, space: Space[Any], name: str) -> None:
        self._space, self._name = space, name
        self._leaves = dict(odd_parts.parts(space))
        self._pieces: dict[Keys, list[Any]] = {keys: [] for keys in self._leaves}

    def add(self, values: PyTree, episode: "EpisodeData", rows: int, noun: str) -> None:
        for keys, pieces in self._pieces.items():
            pieces.append(functools.reduce(operator.getitem, keys, values))
            if len(pieces[-1]) != rows:
                raise UsageError(
                    f"Episode {episode.id} has {len(episode)} steps but not {rows} {noun}, so its "
                    "transitions are unknown. Leave it out with dataset.filter_episodes."
                )

    def join(self, stored: list[Columns], notes: list[str]) -> PyTree[np.ndarray]:
        """The parts that JAX can hold. Each other one is added to its episode's infos, as text."""
        arrays, too_wide = {}, None
        for keys, space in self._leaves.items():
            if odd_parts.is_array(space):
                values, path = np.concatenate(self._pieces[keys]), self._path(keys)
                try:
                    arrays[keys] = odd_parts.narrow_part(space, values, f"The dataset's {path}")
                    del self._pieces[keys]
                except UsageError as error:
                    too_wide = error
        if too_wide and not arrays:
            raise too_wide
        taken = {name.partition("/")[0] for episode in stored for name in episode}
        for keys, pieces in self._pieces.items():
            key = "/".join(map(str, keys)) or self._name
            key += TEXT if odd_parts.is_array(self._leaves[keys]) else ""
            while key in taken or layout.escape(key) in taken:
                key = f"{self._name}/{key}"
            taken.add(name := layout.escape(key))
            for episode, piece in zip(stored, pieces, strict=True):
                skipped = int(self._name == "action")  # The reset's row has no action.
                episode[name] = odd_parts.as_text([""] * skipped + list(piece))
                episode[layout.mask_name(name)] = np.arange(len(episode[name])) >= skipped
            notes.append(f"{self._path(keys)} fits no JAX array, and is a string in info[{key!r}].")
        tree = odd_parts.rebuild(self._space, arrays.get)
        return {} if tree is None else tree

    def _path(self, keys: Keys) -> str:
        return self._name + "".join(f"[{key!r}]" for key in keys)


def _check_fits(dataset: "MinariDataset", infos: Columns) -> None:
    def row_bytes(space: Space[Any]) -> int:
        leaves = [leaf for _, leaf in odd_parts.parts(space) if odd_parts.is_array(leaf)]
        return memory.size_of([spaces.layout(leaf) for leaf in leaves])

    twice = row_bytes(dataset.observation_space) + sum(c[:1].nbytes for c in infos.values())
    size = dataset.total_steps * (2 * twice + row_bytes(dataset.action_space) + _STEP_BYTES)
    what = f"the {dataset.total_steps:,} steps of {dataset.id}"
    remedy = "Load a part at a time: from_minari(dataset, range(100))."
    memory.check_fits(f"A Transition of {what}", size, remedy)
    memory.check_fits(f"Reading and joining {what}", 2 * size, remedy, host=True)


def _episodes(dataset: "MinariDataset") -> Iterator["EpisodeData"]:
    """The episodes that have steps."""
    if dataset.storage.FORMAT == "hdf5":
        yield from filter(len, dataset.iterate_episodes())
        return
    # One at a time: Arrow reads many together only if they have the same infos.
    for episode in filter(len, map(dataset.__getitem__, range(len(dataset)))):
        if len(episode) >= ARROW_MAX_STEPS:
            (metadata,) = dataset.storage.get_episode_metadata([episode.id])
            if metadata["total_steps"] != len(episode):
                raise UsageError(
                    f"Episode {episode.id} has {metadata['total_steps']:,} steps, of which Minari "
                    f"reads only {len(episode):,} in this format. Leave it out with "
                    "minari.MinariDataset(dataset.storage, episode_indices)."
                )
        yield episode


def _steps(episode: "EpisodeData") -> dict[str, np.ndarray]:
    count = len(episode)
    if episode.rewards.size != count:
        raise UsageError(
            f"Episode {episode.id} has rewards of shape {episode.rewards.shape}, but a step has "
            "one reward. Store one number for each step, such as their weighted sum."
        )
    rewards = episode.rewards.reshape(count).astype(np.float64)
    terminated, truncated = (
        flags.reshape(count).astype(bool) for flags in (episode.terminations, episode.truncations)
    )
    path, remedy = f"A reward or the return of episode {episode.id}", "Scale the rewards down."
    reward, total = conform.narrowed(
        np.stack([rewards, np.cumsum(rewards)]), np.dtype(np.float32), path, remedy
    )
    return {
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "first": np.arange(count) == 0,
        "valid": np.ones(count, bool),
        "episode_return": total,
        "episode_length": np.arange(1, count + 1, dtype=np.int32),
        "episode_done": terminated | truncated,
        "fault": np.zeros(count, np.int32),
    }


def _join_infos(episodes: Iterable[Columns], rows: Iterable[int]) -> Info:
    """One `Info` of all the rows. Like episodes are joined in NumPy, and only the rest padded."""
    infos = []
    pairs = zip(episodes, rows, strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: layout.schema(pair[0])):
        parts, counts = zip(*group, strict=True)
        stored = concatenate(parts)
        infos.append(layout.to_info(stored, sum(counts)))
    like = padding.unite([trees.rows(info, 0) for info in infos])
    return concatenate([padding.pad(info, like) for info in infos])
