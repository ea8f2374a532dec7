"""Action masks: where each task keeps them, which actions they allow, and drawing among those."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete, Space
from jaxtyping import PyTree

from jaxenvs.core import spaces, trees
from jaxenvs.core.backend import Backend, Observed, ObsExtras, Outcome, Task
from jaxenvs.core.errors import UsageError
from jaxenvs.core.info import Info, Text, bundles, columns_of
from jaxenvs.core.vec_env import VecEnv, row_shape
from jaxenvs.numerics import choices, threefry
from jaxenvs.vector import mixed


def as_flags(mask: jax.Array) -> jax.Array:
    """Positive is legal. So a mask of 0 and -inf, meant to be added, allows nothing: a fault."""
    return mask if mask.dtype == bool else mask > 0


def masked_space(envs: VecEnv) -> Space[Any]:
    """The space that one env's mask describes. In a mixed batch, that is the widest task's."""
    if envs.single_action_space is not None or envs.action_mask is None:
        return envs.action_space if envs.single_action_space is None else envs.single_action_space
    starts = np.unique(envs.action_space.start)  # type: ignore[attr-defined]
    if len(starts) > 1:
        return envs.action_space
    return Discrete(envs.action_mask.shape[1], start=starts[0] if len(starts) else 0)


class Rules:
    """Reads masks of one shape. An action is one or more independent *choices* among options.

    A `Discrete` is one choice. So is a `MultiDiscrete` whose mask has the shape `nvec`, an entry
    for each combination. Otherwise each of its parts is a choice, and the mask lists their options
    in a row each or, as for MaskablePPO, end to end.
    """

    def __init__(self, space: Space[Any], shape: tuple[int, ...], owner: object = "") -> None:
        if not isinstance(space, Discrete | MultiDiscrete) or len(space.shape or ()) > 1:
            raise UsageError(
                f"Action masks need one Discrete action space, or a MultiDiscrete vector, but "
                f"{owner} has {space}. Pass action_masks=False to make_vec."
            )
        sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
        forms = [tuple(sizes), (len(sizes), max(sizes)), (sum(sizes),)]
        forms = forms[: 1 if isinstance(space, Discrete) else None]
        if shape not in forms:
            raise UsageError(
                f"The action mask of {owner} has the shape {shape}, but {space} needs "
                f"{' or '.join(map(str, dict.fromkeys(forms)))}. Give one flag for each action."
            )
        if forms.count(shape) > 1 and len(sizes) > 1:
            raise UsageError(
                f"The action mask of {owner} has the shape {shape}, which for {space} could be an "
                "entry for each combination, or a row for each part. Give the parts end to end, "
                f"as {forms[2]}, or make the actions one Discrete."
            )
        self._space, self._sizes, self._rank = space, sizes, len(shape)
        self._is_joint, self._is_table = shape == forms[0], len(shape) > 1

    @classmethod
    def of(cls, envs: VecEnv, mask: Any) -> Self:
        """For a batch's masks, which have a row for each of some envs."""
        return cls(masked_space(envs), mask.shape[len(row_shape(envs, 0)) :], envs)

    def _rows(self, mask: Any) -> tuple[int, ...]:
        return mask.shape[: mask.ndim - self._rank]

    def _options(self, mask: Any) -> list[Any]:
        """For each choice, `[*rows, options]`."""
        if self._is_joint:
            return [mask.reshape(*self._rows(mask), math.prod(self._sizes))]
        if self._is_table:
            return [mask[..., part, :size] for part, size in enumerate(self._sizes)]
        ends = np.cumsum(self._sizes).tolist()
        return [mask[..., end - size : end] for end, size in zip(ends, self._sizes, strict=True)]

    def _picks(self, actions: Any) -> list[Any]:
        starts = np.ravel(self._space.start).tolist()
        columns = (actions if self._space.shape else actions[..., None]).astype(np.int32)
        parts = [columns[..., part] - start for part, start in enumerate(starts)]
        if not self._is_joint:
            return parts
        return [sum(x * math.prod(self._sizes[part + 1 :]) for part, x in enumerate(parts))]

    def _actions(self, picks: list[jax.Array]) -> jax.Array:
        if self._is_joint and len(self._sizes) > 1:
            strides = [math.prod(self._sizes[part + 1 :]) for part in range(len(self._sizes))]
            picks = [picks[0] // by % size for by, size in zip(strides, self._sizes, strict=True)]
        starts = np.ravel(self._space.start).tolist()
        parts = [pick + start for pick, start in zip(picks, starts, strict=True)]
        actions = jnp.stack(parts, -1) if self._space.shape else parts[0]
        return actions.astype(spaces.dtype_of(self._space))

    def end_to_end(self, mask: np.ndarray) -> np.ndarray:
        """In the form that MaskablePPO reads."""
        if self._is_joint and len(self._sizes) > 1:
            raise UsageError(
                f"The mask has an entry for each combination of {self._space}, so it cannot be "
                "given part by part. Flatten the actions to one Discrete in a wrapper."
            )
        return np.concatenate(self._options(mask), axis=1)

    def is_empty(self, mask: jax.Array) -> jax.Array:
        """For each row, whether some choice has no legal option."""
        return trees.any_of(choices.count(one) == 0 for one in self._options(mask))

    def forbids(self, mask: Any, actions: Any) -> Any:
        """For each row, in JAX or NumPy, whether its action is masked. An empty mask bars none."""
        pairs = zip(self._options(mask), self._picks(actions), strict=True)
        return trees.any_of(choices.rules_out(options, pick) for options, pick in pairs)

    def first(self, mask: jax.Array) -> jax.Array:
        """Each env's first legal action."""
        return self._actions([choices.first(options) for options in self._options(mask)])

    def sample(self, mask: jax.Array, key: jax.Array) -> jax.Array:
        """For each row, a legal action, drawn uniformly."""
        each = self._options(mask)
        bits = threefry.bits(key, (len(each), *self._rows(mask)))
        return self._actions([choices.draw(one, bits[part]) for part, one in enumerate(each)])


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
        self._widths = mixed.action_mask(backend.tasks, np.arange(len(backend.tasks)))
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

    def observed(self, observed: Observed, env_ids: Any = None) -> Observed:
        """With the masks of the envs' latest resets. `env_ids` gives the env of each row."""
        if not self:
            return observed
        return observed.replace(
            extras=self._read(observed.extras, observed.obs, observed.reset_info, env_ids)
        )

    def outcome(self, outcome: Outcome, env_ids: Any = None) -> Outcome:
        """With the masks of the step too."""
        if not self:
            return outcome
        extras = self._read(outcome.next_extras, outcome.next_obs, outcome.info, env_ids)
        return outcome.replace(
            observed=self.observed(outcome.observed, env_ids), next_extras=extras
        )

    def _read(self, extras: ObsExtras, obs: PyTree, info: Info, env_ids: Any) -> ObsExtras:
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
