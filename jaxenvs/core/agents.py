"""`Agents`: who plays in an env, and how values of their own spaces lie along one axis."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.errors import EnvError


@dataclasses.dataclass(frozen=True)
class Agents:
    """Each agent's name and spaces. Spaces that no padding could join are refused."""

    names: tuple[str, ...]
    observation_spaces: tuple[Space[Any], ...]
    action_spaces: tuple[Space[Any], ...]

    def __post_init__(self) -> None:
        def observation_form(_: str, leaf: Any) -> object:
            return len(leaf.shape)

        def action_form(path: str, leaf: Any) -> object:
            if isinstance(leaf, Box):
                return len(leaf.shape), leaf.dtype.kind
            return int(leaf.start) if isinstance(leaf, Discrete) and not path else leaf

        rules = (
            (self.observation_spaces, observation_form, "one structure and rank"),
            (
                self.action_spaces,
                action_form,
                "to be Discrete with one start, or Boxes of one rank",
            ),
        )
        for each, form, need in rules:
            forms = []
            for at, space in enumerate(each):
                forms.append(spaces.map_space(form, space))
                if forms[at] != forms[0]:
                    raise EnvError(
                        f"{self.names[0]} has {each[0]} and {self.names[at]} has {space}. To share "
                        f"an axis, spaces that differ need {need}. Make them agree."
                    )

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def observation_space(self) -> Space[Any]:
        """One agent's, padded."""
        return spaces.cover(self.observation_spaces)

    @functools.cached_property
    def action_space(self) -> Space[Any]:
        """One agent's, padded."""
        return spaces.cover(self.action_spaces)

    def joint_action_space(self, *axes: int) -> Space[Any]:
        """That of all the agents' actions, each with its own bounds. `axes` go in front."""
        rows = (*axes, len(self))
        if all(space == self.action_space for space in self.action_spaces):
            return spaces.batched(self.action_space, rows)
        return spaces.stack(self.action_spaces, np.broadcast_to(np.arange(len(self)), rows))

    @functools.cached_property
    def action_mask(self) -> np.ndarray | None:
        """If their `Discrete` spaces differ, the actions that each agent has at all."""
        widths = spaces.widths(self.action_spaces)
        return None if widths is None or widths.all() else widths

    def obs_mask(self, *axes: int) -> PyTree | None:
        """If their observations differ in shape, where those are real. `axes` go in front."""

        def real(like: Any, *own: Any) -> np.ndarray:
            mask = np.zeros((len(self), *like.shape), bool)
            for agent, leaf in enumerate(own):
                region: Any = (agent, *map(slice, leaf.shape))
                mask[region] = True
            return mask

        masks = jax.tree.map(
            real, *map(spaces.layout, (self.observation_space, *self.observation_spaces))
        )
        if all(mask.all() for mask in jax.tree.leaves(masks)):
            return None
        return jax.tree.map(lambda mask: jnp.broadcast_to(mask, (*axes, *mask.shape)), masks)


def stack_padded(each: Sequence[PyTree], axis: int = 0) -> PyTree:
    """The agents' own values on a new axis, padded with zeros along those after it."""

    def stack(*leaves: jax.Array) -> jax.Array:
        shape = tuple(map(max, zip(*(leaf.shape[axis:] for leaf in leaves), strict=True)))
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(*(leaf.dtype for leaf in leaves)))
        return jnp.stack([trees.pad_to(leaf.astype(dtype), shape) for leaf in leaves], axis)

    return jax.tree.map(stack, *each)


def unpadded(space: Space[Any], padded: PyTree, *index: Any) -> PyTree:
    """One agent's value of its own space. `index` picks it along the axes in front."""
    return spaces.map_space(lambda _, leaf, x: x[*index, *map(slice, leaf.shape)], space, padded)
