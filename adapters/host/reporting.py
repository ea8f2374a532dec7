"""Speed trick: of a large result, only the rows that will be read cross from the host.

A last observation crosses only where an episode ended, and `recv` copies only the rows that it
gives. Small results cross whole, since they share one block, and so one copy.
"""

import jax
import numpy as np

from .bridge import Spans
from .protocol import HostResults


class Reporter:
    """Copies results into a callback's outputs. The first output is not its concern.

    Attributes:
        rare: the outputs that are written only in the spans that `write` gives.
    """

    def __init__(self, results: HostResults) -> None:
        self._count, self._packing = results.num_envs, results.packing
        finals = jax.tree.leaves(results.final_obs)
        self.rare = tuple(
            block + 1
            for block in self._packing.large
            if any(np.may_share_memory(results.blocks[block], leaf) for leaf in finals)
        )
        self._usual = [at for at in range(1, len(results.blocks) + 1) if at not in self.rare]

    def like(self, rows: int | None = None) -> list[jax.ShapeDtypeStruct]:
        """The outputs for all envs, or for this many."""
        blocks = list(self._packing.blocks)
        for block in self._packing.large if rows is not None else ():
            size = blocks[block].size // self._count * rows
            blocks[block] = jax.ShapeDtypeStruct((size,), blocks[block].dtype)
        return blocks

    def write(
        self,
        results: HostResults,
        outputs: list[np.ndarray],
        stepped: np.ndarray | None,
        env_ids: np.ndarray | None = None,
    ) -> Spans:
        """Copy all rows, or those of `env_ids`. `stepped` masks the envs that may have ended."""
        blocks = results.blocks
        for index in self._usual:
            if env_ids is None or index - 1 not in self._packing.large:
                outputs[index][...] = blocks[index - 1]
            else:  # With "clip", NumPy copies through no buffer.
                rows = outputs[index].reshape(len(env_ids), -1)
                blocks[index - 1].reshape(self._count, -1).take(env_ids, 0, rows, "clip")
        if not self.rare or stepped is None:
            return ()
        ended = (results.terminated | results.truncated) & stepped
        places = (ended if env_ids is None else ended[env_ids]).nonzero()[0]
        if not len(places):
            return ()
        sources, spans = places if env_ids is None else env_ids[places], []
        for index in self.rare:
            rows = blocks[index - 1].reshape(self._count, -1)
            width = rows.shape[1]
            outputs[index].reshape(-1, width)[places] = rows[sources]
            runs = np.split(places, (np.diff(places) > 1).nonzero()[0] + 1)
            spans += [(index, int(run[0]) * width, (int(run[-1]) + 1) * width) for run in runs]
        return spans
