"""`GymStepper`: what a stepper must know of Gymnasium's envs, here or in a worker."""

import contextlib
import copy
import functools
import inspect
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from ..host.serial_stepper import SerialStepper
from ..host.stepper import PROBE_ROW, RefusalError, notify
from . import diagnosis, muting, old_api, probe_env, sources
from .probe_env import ProbeEnv


class GymStepper(SerialStepper):
    """Steps the envs that a factory makes."""

    announce_limit = staticmethod(sources.announce_limit)
    five_values = staticmethod(old_api.five_values)
    access_env = staticmethod(sources.access)

    def __init__(self, factory: Callable[[], Any], in_worker: bool = False) -> None:
        super().__init__(in_worker)
        self._factory = factory
        self._probe_env: ProbeEnv | None = None
        self._first: sources.Traits | None = None
        self._logs: set[str] = set()
        self._shared: dict[str, bytes] = {}
        self._probe_rngs: Iterator[int] = iter(())

    def build(self, rows: list[int], to_set: Any = None) -> list[Any]:
        self._cores = {id(sources.core_of(env)) for env in self._envs.values()}
        # A probe env that comes after the real envs may open their logs again.
        with muting.preserved(self._logs if rows == [PROBE_ROW] else ()):
            return super().build(rows, to_set)

    def make_env(self) -> tuple[Any, sources.Traits]:
        counts = None if self._first else self._counts()
        env = sources.build(self._factory)
        core = id(sources.core_of(env))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close_env, env)
            if core in self._cores:
                raise RefusalError(
                    "The factory returned the same env twice. Make a new one in each call."
                )
            traits = sources.traits_of(env)
            # Most envs have none, and looking slows their steps.
            if (self._first is None and old_api.has_custom_layer(env)) or self._logs:
                traits = traits._replace(logs=muting.log_paths(env))
            if self._first is None:
                self._first = traits = traits._replace(is_numbered=counts != self._counts())
                self.observation_space = traits.observation_space
                self.action_space = traits.action_space
                self._whole_space = old_api.modern_space(env.observation_space)
            on_failure.pop_all()
        self._cores.add(core)
        self._logs.update(traits.logs)
        return env, traits

    def _counts(self) -> list[Any]:
        factory: Any = self._factory
        factory = factory.loaded if isinstance(factory, _ShippedFactory) else factory
        is_extended = isinstance(factory, sources.WithAdditions)
        return probe_env.counts_in(factory.factory if is_extended else factory)

    def draw(self, env: Any) -> Any:
        return _draw(env)

    def describe(self, error: Exception) -> str:
        text = super().describe(error)
        return text + diagnosis.advice_on(text)

    def reset_env(self, env: Any, seed: int | None, options: Any = None) -> tuple[Any, Any]:
        if options is not None:  # Only today's API has them.
            return env.reset(seed=seed, options=options)
        return old_api.reset(env, seed, self._whole_space)

    def probe(self, method: Callable[..., object], *arguments: object) -> object:
        """Call a method of the `ProbeEnv`."""
        if self._probe_env is None:
            self._probe_env = ProbeEnv(self._envs[PROBE_ROW])
            # Its streams stay in place until it is dropped, since swapping them is slow.
            self._probe_rngs = iter(self._rngs.each([PROBE_ROW], look=True))
            next(self._probe_rngs)
            self._shared = probe_env.shared_state(self._envs[PROBE_ROW])
        return method(self._probe_env, *arguments)

    def drop(self, rows: list[int]) -> None:
        if self._probe_env is None or PROBE_ROW not in rows:
            return super().drop(rows)
        probed, self._probe_env = self._probe_env, None
        probe_env.warn_of_changes(self._envs[PROBE_ROW], self._shared)
        with probed.muted():
            super().drop([PROBE_ROW])
        next(self._probe_rngs, None)
        return super().drop(rows)


class _ShippedFactory:
    """The parent's factory, with the ids that are registered there."""

    def __init__(self, pickled: bytes, specs: dict[str, bytes]) -> None:
        self._pickled, self._specs = pickled, specs
        # The rest wait until one is missed, since loading a spec may import a heavy package.
        self._register([name for name in specs if name in gymnasium.registry])

    def _register(self, ids: list[str]) -> None:
        for name in ids:
            with contextlib.suppress(Exception):  # It shows as a missing id, if it is needed.
                gymnasium.registry[name] = pickle.loads(self._specs.pop(name))

    @functools.cached_property
    def loaded(self) -> Any:
        try:
            return pickle.loads(self._pickled)
        except Exception as error:
            raise RefusalError(
                f"A worker could not load the factory ({error!r}). Make its modules "
                "importable, or pass workers=0."
            ) from error

    def __call__(self) -> Any:
        try:
            return self.loaded()
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            if not self._specs:
                raise
        self._register(list(self._specs))
        return self.loaded()


def in_worker(pickled: bytes, specs: dict[str, bytes]) -> GymStepper:
    """A worker's stepper."""
    warnings.filterwarnings("ignore", ".*Overriding environment")
    return GymStepper(_ShippedFactory(pickled, specs), in_worker=True)


def _draw(env: Any) -> Any:
    """An env's picture, or None. It may have been built with no `render_mode`, to run faster."""
    if not callable(getattr(env, "render", None)):
        return None
    if "mode" in inspect.signature(env.render).parameters:  # The old API.
        return env.render(mode="rgb_array")
    core = sources.core_of(env)
    if getattr(core, "render_mode", "") is not None:
        return env.render()
    try:
        frame = _draw_as_rgb_array(env)
    except Exception:
        if not _add_drawing_parts(core):
            raise
    else:
        if _shows_something(frame) or not _add_drawing_parts(core):
            return _checked(core, frame)
    return _checked(core, _draw_as_rgb_array(env))


def _shows_something(frame: Any) -> bool:
    pixels = np.asarray(frame if hasattr(frame, "shape") else ())
    return pixels.size > 0 and bool(pixels.min() != pixels.max())


def _checked(core: Any, frame: Any) -> Any:
    has_modes = "rgb_array" in getattr(core, "metadata", {}).get("render_modes", ())
    if has_modes and hasattr(frame, "shape") and not np.any(frame):
        notify(
            "Its picture is empty or black. If it draws only when it is built to, pass "
            "render_mode='rgb_array' to make_vec, or to the env in the factory."
        )
    return frame


def _draw_as_rgb_array(env: Any) -> Any:
    """The mode also goes to envs inside the env, to which mazes and kitchens leave the drawing."""
    core = sources.core_of(env)
    inner = (part for part in muting.parts_of(core) if isinstance(part, gymnasium.Env))
    with contextlib.ExitStack() as stack:
        for one in (core, *map(sources.core_of, inner)):
            if one.render_mode is None:
                one.render_mode = "rgb_array"
                stack.callback(setattr, one, "render_mode", None)
        return env.render()


def _add_drawing_parts(core: Any) -> bool:
    """Give an id's env what its constructor makes only for "rgb_array": whether there was any."""
    try:
        if core.spec is None or "rgb_array" not in core.metadata["render_modes"]:
            return False
        with (
            muting.preserved(muting.log_paths(core)),
            gymnasium.make(core.spec) as plain,
            gymnasium.make(core.spec, render_mode="rgb_array") as drawing,
        ):
            without, own = vars(plain.unwrapped), vars(drawing.unwrapped)
            names = {name for name in own if type(own[name]) is not type(without.get(name))}
            # A switch or a size that the mode decides, unless the live env has changed it.
            names |= {
                name
                for name, value in own.items()
                if isinstance(value, int | float | str)
                and name not in names
                and value != without[name] == vars(core).get(name)
            }
            # A part that refers to the env that made it must refer to this one instead.
            shared = (own.keys() & vars(core).keys()) - names
            memo = {id(own[name]): vars(core)[name] for name in shared if _is_object(own[name])}
            memo[id(drawing.unwrapped)] = core
            memo |= {id(one): one for name in names for one in _of_pygame(own[name])}
            parts = copy.deepcopy({name: own[name] for name in names - {"render_mode"}}, memo)
    except Exception:  # The error of the first attempt says more.
        return False
    vars(core).update(parts)
    return bool(parts)


def _is_object(value: object) -> bool:
    """Whether it has an identity of its own. Equal constants can be one object by chance."""
    return not isinstance(value, int | float | str | bytes | tuple | None)


def _of_pygame(value: object) -> list[Any]:
    """Screens and clocks, which cannot be copied, and hold nothing of the env."""
    items = value if isinstance(value, tuple) else (value,)
    return [one for one in items if type(one).__module__.startswith("pygame")]
