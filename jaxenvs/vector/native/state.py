"""A native backend's state. Its field names are part of checkpoint format 1, and cannot change."""

from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import PyTree

from jaxenvs.core import trees
from jaxenvs.core.backend import Extras
from jaxenvs.core.info import Info, bundles
from jaxenvs.core.keys import Seeded, serializing_keys
from jaxenvs.core.nodes import Node, optional
from jaxenvs.vector.native import resets

# In `next_episode`, with `per_env`: the running episode was restored, and brought its own values.
BORROWS = np.uint32(2**31)


class Origin(Node):
    """What stays fixed for one env: the two words of its seed, and its `per_env` fields."""

    seed: tuple[jax.Array, jax.Array]
    fields: dict[str, PyTree]
    level: dict[str, PyTree] | None = optional()  # Only within a reset that was given `fields=`.


class Slot(Node):
    """What a reset replaces for one env."""

    state: PyTree
    obs: PyTree  # As `columns`, less what `shared_obs` finds in the state.
    reset_info: Info | None  # None if a reset has no info.
    fields: dict[str, PyTree]  # This episode's draws of `randomize`.
    extras: Extras = optional()  # The reset's.

    def bundled(self) -> Self:
        """As compiled code holds it."""
        return self.replace(reset_info=bundles.close(self.reset_info))


@serializing_keys
class NativeState(Node, Seeded):
    """The native backend's part of a batch's state.

    Between calls, `origin.fields` holds the values of the envs that borrow. Within one, `bind` has
    moved those to `borrowed`, and put the batch's own in their place.
    """

    origin: Origin
    slots: Slot
    next_episode: jax.Array
    spare: resets.Prefetched | None
    borrowed: dict[str, PyTree] | None = optional()

    def fields(self) -> dict[str, PyTree]:
        """For a bound state: the running episodes' values of all the fields that vary."""
        own = self.origin.fields
        if self.borrowed is not None:
            own = trees.where(self.next_episode >= BORROWS, self.borrowed, own)
        return own | self.slots.fields

    def reseeded(self, draw_like: Callable[[jax.Array], jax.Array]) -> Self:
        origin = self.origin.replace(seed=jax.tree.map(draw_like, self.origin.seed))
        return self.replace(origin=origin, spare=self.spare and self.spare.spent(self.next_episode))
