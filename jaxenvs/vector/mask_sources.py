"""Where each task of a batch keeps its action mask, and reading it from there."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.backend import Backend, Extras, Outcome, Task, View
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, Text, bundles, columns_of
from jaxenvs.vector import joined_spaces
from jaxenvs.vector.legal_actions import Rules, as_flags

KEY = "action_mask"


def _shapes_by_source(part: Backend) -> dict[str, tuple[int, ...]]:
    """Of the masks that a task has, the preferred one first."""
    agents, infos = part.tasks[0].agents, part.info_template
    obs = trees.with_axes(spaces.layout(part.observation_space), *[len(agents)] if agents else [])
    is_array = not isinstance(columns_of(infos).get(KEY), Info | Text)
    found: dict[str, Any] = {
        "own": (part.extras_template or {}).get(KEY),
        "info": infos.get(KEY) if is_array else None,
        "obs": obs.get(KEY) if isinstance(obs, Mapping) else None,
    }
    return {source: one.shape for source, one in found.items() if hasattr(one, "shape")}


class MaskSources:
    """Adds the masks to a backend's results. A task, or a step, with none has every action legal.

    Args:
        backend: of the whole batch.
        asked: `make_vec`'s `action_masks`.
    """

    def __init__(self, backend: Backend, asked: bool | str | None) -> None:
        self._task_ids, self._sources = backend.task_ids, {}
        self._widths = joined_spaces.action_mask(backend.tasks, np.arange(len(backend.tasks)))
        agents = backend.tasks[0].agents
        self._by_agent = None if agents is None else agents.action_mask
        self._is_mixed, shapes = len(backend.tasks) > 1, set()
        for task, part in enumerate(backend.parts):
            found = _shapes_by_source(part)
            source = next(iter(found), None)
            if source == "own" or (source and asked):
                _check_shape(part.tasks[0], found[source])
                self._sources[task] = source
                shapes.add(found[source])
        names = " and ".join(task.name for task in backend.tasks)
        if asked is True and not shapes and self._by_agent is None:
            raise UsageError(
                f"action_masks=True, but {names} gave no info[{KEY!r}] or obs[{KEY!r}], and has no "
                "method action_masks. Add one, or pass action_masks='auto' to go on without. If "
                "the info comes only later, name it in info_spec."
            )
        self.shape = next(iter(shapes), None) if self._widths is None else self._widths.shape[1:]
        if shapes and not _can_share([task.action_space for task in backend.tasks], shapes):
            raise UsageError(
                f"{names} cannot share action masks: they need Discrete actions with one start, "
                "or else the same space and masks of one shape. Make a batch for each."
            )

    def __bool__(self) -> bool:
        return bool(self._sources) or self._by_agent is not None

    def view(self, view: View, env_ids: Any = None) -> View:
        """With the masks of the envs' latest resets. `env_ids` gives the env of each row."""
        if not self:
            return view
        return view.replace(extras=self._read(view.extras, view.obs, view.reset_info, env_ids))

    def outcome(self, outcome: Outcome, env_ids: Any = None) -> Outcome:
        """With the masks of the step too."""
        if not self:
            return outcome
        extras = self._read(outcome.next_extras, outcome.next_obs, outcome.info, env_ids)
        return outcome.replace(view=self.view(outcome.view, env_ids), next_extras=extras)

    def _read(self, extras: Extras, obs: PyTree, info: Info, env_ids: Any) -> Extras:
        def widened(values: jax.Array) -> jax.Array:
            return trees.pad_to(as_flags(values), self.shape or ())

        def read(source: str) -> jax.Array:
            if source != "info":
                return widened((extras if source == "own" else obs)[KEY])  # type: ignore[index]
            opened = bundles.as_info(info)
            return widened(opened[KEY]) | ~trees.expand_like(opened.mask[KEY], opened[KEY])

        masks = {source: read(source) for source in dict.fromkeys(self._sources.values())}
        mask: Any = next(iter(masks.values()), True)
        if self._by_agent is not None:
            count = len(jax.tree.leaves(obs)[0])
            mask &= jnp.broadcast_to(self._by_agent, (count, *self._by_agent.shape))
        if self._is_mixed:
            tasks = self._task_ids if env_ids is None else jnp.asarray(self._task_ids)[env_ids]
            mask = jnp.ones_like(mask)
            for task, source in self._sources.items():
                mask = trees.where(tasks == task, masks[source], mask)
            mask &= True if self._widths is None else jnp.asarray(self._widths)[tasks]
        return {**(extras or {}), KEY: mask}


def _check_shape(task: Task, shape: tuple[int, ...]) -> None:
    if task.agents is not None and shape[:1] != (len(task.agents),):
        raise UsageError(
            f"The action mask of {task.name} has the shape {shape}, but needs a row for each of "
            f"its {len(task.agents)} agents. Stack them."
        )
    Rules(task.action_space, shape[task.agents is not None :], task.name)


def _can_share(each: list[Any], shapes: set[tuple[int, ...]]) -> bool:
    first: Space[Any] = each[0]
    if not first.shape:
        return all(space.start == each[0].start for space in each)
    return len(shapes) == 1 and all(space == first for space in each)
