"""`Snapshot`: running episodes, as values."""

from typing import Any, Self

from flax import struct
from jaxtyping import Array, Bool, Float32, Int32, PyTree

from jaxenvs.core import trees
from jaxenvs.core.indexing import index_leading
from jaxenvs.core.keys import serializing_keys


class WrapperRows(struct.PyTreeNode):
    """What one wrapper remembers of each env."""

    rows: PyTree
    owner: str = struct.field(pytree_node=False)


@serializing_keys
class Snapshot(struct.PyTreeNode):
    """What `envs.snapshot` gives and `envs.restore` takes. Every leaf has a row for each env.

    Pick rows with `jaxenvs.take(snapshot, indices)`, or by indexing. In a mixed batch's, `env`,
    `fields` and `obs` are tuples with an item for each task, which is zero in other tasks' rows.

    Attributes:
        env: the state that the env's own `reset` or `step` gave.
        fields: by name, this episode's values of the fields that `randomize` or `per_env` sets.
        obs: the env's own observation, before any wrapper.
        task: the env's entry in `task_names`.
        episode_return: the sum of this episode's rewards so far.
        episode_length: the count of its inner steps so far.
        ended: the episode is over, and waits for a reset. It is None for a batch with autoresets.
    """

    env: PyTree[Array]
    fields: PyTree[Array]
    obs: PyTree[Array]
    task: Int32[Array, " envs"]
    episode_return: Float32[Array, " envs *agents"]
    episode_length: Int32[Array, " envs"]
    ended: Bool[Array, " envs"] | None
    _rest: dict[str, PyTree[Array]]
    _wrappers: tuple[WrapperRows, ...]  # Innermost first.
    _settings: tuple[tuple[str, str], ...] = struct.field(pytree_node=False)

    __iter__ = None  # Python would otherwise unpack one by indexing it.

    def __getitem__(self, index: Any) -> Self:
        """Some rows, as in `snapshot[:2]`."""
        return index_leading(self, index, self.task.shape)

    def __repr__(self) -> str:
        names = ("env", "fields", "episode_length")
        parts = (f"{name}={trees.summarize(getattr(self, name))}" for name in names)
        return f"Snapshot({', '.join(parts)})"
