"""A batch's envs one by one, as `call`, `get_attr` and `set_attr` of a vector env see them."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np

from jaxenvs.core.attributes import Access
from jaxenvs.core.errors import UsageError

from . import batches, descriptions, goals
from .driver import Driver

NO_ENVS = "An export has no list of envs. Reach them with get_attr, set_attr and {}."


class SubEnvs:
    """Answers for each env what a Gymnasium env would have, and passes the rest on to it.

    Attributes:
        render_mode: the one asked for, or else that which all the envs were made with.
        is_gymnasium: for each env, whether it is a Python object with attributes of its own.
    """

    def __init__(self, driver: Driver, render_mode: str | None) -> None:
        self._driver, envs = driver, driver.envs
        self.is_gymnasium = batches.rows_on(envs, "gymnasium")
        tasks = envs.task_ids if batches.inside(envs) else np.zeros(envs.num_envs, int)
        _, firsts, inverse = np.unique(tasks, return_index=True, return_inverse=True)
        modes = {row: descriptions.own_render_mode(envs, row) for row in firsts.tolist()}
        if render_mode is None and len(set(modes.values())) == 1:
            render_mode = modes[0]
        self.render_mode = render_mode
        alike = [row for row, mode in modes.items() if mode == render_mode]
        self._renders_itself = self.is_gymnasium & np.isin(firsts[inverse], alike)
        if render_mode not in (None, "rgb_array") and not self._renders_itself.all():
            raise UsageError(
                "render_mode must be None, 'rgb_array', or what Gymnasium envs were made with, "
                f"not {render_mode!r}. For a window, wrap an 'rgb_array' export in Gymnasium's "
                "HumanRendering."
            )

    def get(self, name: str, rows: Iterable[int]) -> list[Any]:
        """An attribute of each of these envs."""
        return self._read(Access("get", name), rows)

    def call(
        self, name: str, rows: Iterable[int], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        """A method's result from each of these envs. What cannot be called is read."""
        return self._read(Access("call", name, args, kwargs), rows)

    def set(self, name: str, values: Mapping[int, Any]) -> None:
        """Set an attribute of some envs, by row."""
        # One that refuses comes first, so that no env is changed.
        for is_gymnasium in (False, True):
            rows = [row for row in values if self.is_gymnasium[row] == is_gymnasium]
            self._driver.envs._access({row: Access("set", name, (values[row],)) for row in rows})

    def has(self, name: str) -> bool:
        """Whether every env has this attribute. It need not leave a worker for that."""
        rows = range(len(self.is_gymnasium))
        try:
            if self.is_gymnasium.all() and name not in goals.NAMES and not self._is_mask(name):
                with contextlib.suppress(AttributeError):  # An env of the old API.
                    return all(self.call("has_wrapper_attr", rows, (name,), {}))
            self.get(name, rows)
        except AttributeError:
            return False
        return True

    def are_wrapped(self, wrapper_class: type, rows: list[int]) -> list[bool]:
        """Whether each of these envs has such a Gymnasium wrapper."""
        access = Access("wrapped", "wrappers", (wrapper_class,))
        found = self._driver.envs._access({row: access for row in rows if self.is_gymnasium[row]})
        return [found.get(row, False) for row in rows]

    def render(self, rows: Iterable[int]) -> list[Any]:
        """What each of these envs renders in the export's mode."""
        if self.render_mode is None:
            gymnasium.logger.warn("To render, pass render_mode='rgb_array' to the export.")
            return [None for _ in rows]
        return self.draw(rows)

    def draw(self, rows: Iterable[int]) -> list[Any]:
        """As `render`, but with no mode it gives pictures."""
        rows, own = list(rows), self._renders_itself & (self.render_mode is not None)
        frames = self._driver.envs._access(
            {row: Access("call", "render") for row in rows if own[row]}
        )
        return [frames[row] if own[row] else self._driver.render(row) for row in rows]

    def _read(self, access: Access, rows: Iterable[int]) -> list[Any]:
        rows, envs, name = list(rows), self._driver.envs, access.name
        if name == "render" and access.operation == "call" and not (access.args or access.kwargs):
            return self.render(rows)
        if self._is_mask(name):
            if access.operation == "call":
                return list(self._driver.action_masks()[rows])
            return [lambda row=row: self._driver.action_masks()[row] for row in rows]
        if goals.offers(envs, name):
            function = functools.partial(goals.compute, envs, name)
            is_called = access.operation == "call"
            return [
                function(*access.args, **access.kwargs) if is_called else function for _ in rows
            ]
        if name in goals.NAMES and (envs.goals is not None or not self.is_gymnasium.all()):
            # Libraries take any env that has such a method for a goal env.
            raise AttributeError(f"The envs of {envs!r} have no {name!r}.")
        if name in ("render_mode", "observation_space", "action_space", "metadata", "spec"):
            return [self._describe(name, row) for row in rows]
        results = envs._access(dict.fromkeys(rows, access))
        return [results[row] for row in rows]

    def _is_mask(self, name: str) -> bool:
        return name == "action_masks" and self._driver.has_masks

    def _describe(self, name: str, row: int) -> Any:
        envs = self._driver.envs
        if name == "render_mode":
            return self.render_mode
        if name.endswith("_space"):  # A copy, since seeding a space changes it.
            return copy.deepcopy(getattr(envs, f"single_{name}"))
        return getattr(descriptions, name)(envs, row, self.render_mode)
