"""A Minari dataset's folder: creating it, adding to it, and keeping it readable throughout."""

import contextlib
import dataclasses
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from jaxenvs.core.errors import UsageError, check_choice, import_extra

from . import layout
from .episodes import Episode
from .layout import METADATA_KEY

FORMATS = {"hdf5": "h5py", "arrow": "pyarrow"}
# Arrow splits a longer episode into record batches, and Minari reads each as an episode.
ARROW_MAX_STEPS = 32_767


@dataclasses.dataclass(frozen=True)
class Contents:
    """What all the episodes of a dataset share."""

    observation_space: Space[Any]
    action_space: Space[Any]
    env_spec: EnvSpec | None
    metadata: Mapping[str, Any]


def import_minari(module: str = "") -> ModuleType:
    """Minari or one of its modules."""
    return import_extra(f"minari.{module}".rstrip("."), "minari")


def find(dataset_id: str) -> Path:
    """The folder for this id, which must be well formed."""
    try:
        import_minari("dataset.minari_dataset").parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(
            f"{dataset_id!r} is no Minari dataset id. Write one like 'cartpole/random-v0': an "
            "optional namespace of two or more characters, a name, and a version."
        ) from None
    # Minari cannot write under a relative path.
    return import_minari("storage").get_dataset_path(dataset_id).absolute()


def is_dataset(path: Path) -> bool:
    """Whether Minari takes this folder for a dataset."""
    return (path / "data").is_dir()


def check_format(data_format: str) -> None:
    """Refuse an unknown format, or one whose packages are missing."""
    check_choice("data_format", data_format, FORMATS)
    for module in (FORMATS[data_format], "PIL"):
        import_extra(module, "minari")


def _new_storage(folder: Path, contents: Contents, data_format: str) -> Any:
    storage = import_minari("dataset.minari_storage").MinariStorage.new(
        folder / "data",
        contents.observation_space,
        contents.action_space,
        contents.env_spec,
        data_format,
        jpeg_encoding=False,
    )
    storage.update_episodes([])  # Until then the HDF5 file is not one.
    return storage


def create(dataset_id: str, contents: Contents, data_format: str) -> None:
    """Make an empty dataset, in place of any that has this id. A failure leaves nothing behind."""
    path = find(dataset_id)
    namespace, namespaces = dataset_id.rpartition("/")[0], import_minari("namespace")
    # Minari passes over hidden folders.
    root = import_minari("storage").get_dataset_path().absolute()
    with tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch, uninterrupted():
        draft = Path(scratch, "new")
        draft.mkdir()
        identity = {"dataset_id": dataset_id, "minari_version": import_minari().__version__}
        _new_storage(draft, contents, data_format).update_metadata(
            {**contents.metadata, **identity}
        )
        if namespace and namespace not in namespaces.list_local_namespaces():
            namespaces.create_namespace(namespace)
        if path.exists():
            shutil.move(path, Path(scratch, "old"))
        shutil.move(draft, path)


def check_round_trip(episode: Episode, contents: Contents, data_format: str, what: str) -> None:
    """Write a sample episode to a spare folder, and refuse it unless Minari reads it back."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _new_storage(Path(scratch), contents, data_format).update_episodes([_buffer(episode)])
            storage = import_minari("dataset.minari_storage").MinariStorage.read(f"{scratch}/data")
            (data,) = storage.get_episodes([0])
        data = import_minari().EpisodeData(**data)
        read = (data.observations, data.actions, layout.read_columns(data))
        written = (episode.observations, episode.actions, episode.infos)
        jax.tree.map(np.testing.assert_array_equal, read, written)
    except OSError:
        raise
    except Exception as error:  # Each format fails in its own ways.
        cause = " ".join(str(error).split())[:200]
        raise UsageError(
            f"Minari's {data_format} format cannot hold {what} ({type(error).__name__}: {cause}). "
            "Try the other data_format. HDF5 takes no '/' in the key of a Dict space, Arrow no "
            "complex numbers, and neither an empty space."
        ) from error


def _buffer(episode: Episode) -> Any:
    # Arrow cannot read a 1-D array back, but can a list of its scalars, which keep their dtype.
    infos = {name: list(c) if c.ndim == 1 else c for name, c in episode.infos.items()}
    return import_minari("data_collector").EpisodeBuffer(**episode._asdict() | {"infos": infos})


class Store:
    """An existing dataset, open for more episodes."""

    def __init__(self, path: Path) -> None:
        try:
            self._storage = import_minari().MinariDataset(path / "data").storage
        except (ValueError, KeyError) as error:
            raise UsageError(
                f"Minari cannot open the dataset in {path} ({error}). Replace it with "
                "overwrite=True, or choose another id."
            ) from error
        self.metadata = self._storage.metadata
        self.data_format = self.metadata["data_format"]
        self.total_episodes, self.total_steps = self._totals()
        # Minari walks every file for this after each Arrow episode, which takes quadratic time.
        self._measure = self._storage.get_size
        size = self.metadata.get("dataset_size", 0.0)
        self._storage.get_size = lambda: size
        self._may_have_debris = True

    def _totals(self) -> tuple[int, int]:
        metadata = self._storage.metadata
        return metadata["total_episodes"], metadata["total_steps"]

    def note(self, **values: object) -> None:
        """Save values in jaxenvs' part of the metadata."""
        self.metadata[METADATA_KEY] |= values
        self._storage.update_metadata({METADATA_KEY: self.metadata[METADATA_KEY]})

    def write(self, episodes: Sequence[Episode]) -> None:
        """Add all the episodes, or on a failure none."""
        if not episodes:
            return
        if self._totals() != (self.total_episodes, self.total_steps):
            raise UsageError(
                f"Something else has changed {self.metadata['dataset_id']} since this writer "
                "opened it. Give each writer its own dataset, or let them append in turn."
            )
        if self._may_have_debris:
            self._clear_debris()
        self._may_have_debris = True
        self._storage.update_episodes(map(_buffer, episodes))
        self._may_have_debris = False
        self.total_episodes, self.total_steps = self._totals()

    def _clear_debris(self) -> None:
        """Remove what a failed write left uncounted: HDF5 would number new episodes after it."""
        if self.data_format == "hdf5":
            path = self._storage.data_path / "main_data.hdf5"
            with import_extra("h5py", "minari").File(path, "a") as file:
                for index in range(self.total_episodes, len(file)):
                    del file[f"episode_{index}"]

    def close(self) -> None:
        """Bring the recorded size up to date."""
        self._storage.update_metadata({"dataset_size": self._measure()})


def is_in_use(error: OSError) -> bool:
    """Whether HDF5 failed because another process, or this one, is reading the file."""
    return isinstance(error, BlockingIOError) or "already open" in str(error)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            previous(*caught[0])
