"""A native backend's state."""

from collections.abc import Callable
from typing import Self

import jax
from flax import struct
from jaxtyping import PyTree

from jaxenvs.core import old_formats
from jaxenvs.core.backend import ObsExtras
from jaxenvs.core.info import Info
from jaxenvs.core.keys import Seeded
from jaxenvs.vector.native import resets


class Origin(struct.PyTreeNode):
    """All that the start of an env's episode depends on, besides the episode's number."""

    seed: tuple[jax.Array, jax.Array]
    fields: dict[str, PyTree]  # Those of `per_env`.
    chosen: dict[str, PyTree] | None = None  # Those that the reset was given as `fields=`.


@old_formats.converted_by(old_formats.slot)
class Slot(struct.PyTreeNode):
    """What a reset replaces for one env."""

    state: PyTree
    obs: PyTree  # As `columns`, less what `SharedObs` finds in the state.
    reset_info: Info | None  # None if a reset has no info.
    fields: dict[str, PyTree]  # This episode's draws of `randomize`.
    extras: ObsExtras = None  # The reset's.


@old_formats.converted_by(old_formats.native_state)
class NativeState(struct.PyTreeNode, Seeded):
    """The native backend's part of a batch's state."""

    seed: tuple[jax.Array, jax.Array]  # Its two words.
    slots: Slot
    next_episode: jax.Array
    prefetched: resets.Prefetched | None
    # With `per_env`, an episode from a snapshot keeps its own values of those fields until it ends.
    restored_fields: dict[str, PyTree]
    has_restored_fields: jax.Array | None

    def reseeded(self, draw_like: Callable[[jax.Array], jax.Array]) -> Self:
        prefetched = self.prefetched and self.prefetched.spent(self.next_episode)
        return self.replace(seed=jax.tree.map(draw_like, self.seed), prefetched=prefetched)
