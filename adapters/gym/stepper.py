"""`GymStepper`: what a stepper must know of Gymnasium's envs, here or in a worker."""

import contextlib
import functools
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from ..host.serial_stepper import SerialStepper
from ..host.stepping import SPARE, RefusalError
from . import attributes, counting, diagnosis, drawing, old_api, shared_state, side_effects, sources
from .additions import WithAdditions
from .spare_env import SpareEnv


class GymStepper(SerialStepper):
    """Steps the envs that a factory makes."""

    announce_limit = staticmethod(sources.announce_limit)
    five_values = staticmethod(old_api.five_values)
    access_env = staticmethod(attributes.access)
    draw = staticmethod(drawing.draw)

    def __init__(self, factory: Callable[[], Any], in_worker: bool = False) -> None:
        super().__init__(in_worker)
        self._factory = factory
        self._spare: SpareEnv | None = None
        self._first: sources.Traits | None = None
        self._logs: set[str] = set()
        self._shared: dict[str, bytes] = {}
        self._spare_streams: Iterator[int] = iter(())

    def build(self, rows: list[int], to_set: Any = None) -> list[tuple[Any, ...]]:
        self._cores = {id(sources.core_of(env)) for env in self._envs.values()}
        # A spare that comes after the real envs may open their logs again.
        with side_effects.preserved(self._logs if rows == [SPARE] else ()):
            return super().build(rows, to_set)

    def make_env(self) -> tuple[Any, tuple[Any, ...]]:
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
                traits = traits._replace(logs=side_effects.log_paths(env))
            if self._first is None:
                self._first = traits = traits._replace(is_numbered=counts != self._counts())
                self.observation_space = traits.observation_space
                self.action_space = traits.action_space
                self._whole_space = old_api.modern_space(env.observation_space)
            on_failure.pop_all()
        self._cores.add(core)
        self._logs.update(traits.logs)
        return env, tuple(traits)

    def _counts(self) -> list[Any]:
        factory: Any = self._factory
        factory = factory.loaded if isinstance(factory, _ShippedFactory) else factory
        is_extended = isinstance(factory, WithAdditions)
        return counting.counts_in(factory.factory if is_extended else factory)

    def describe(self, error: Exception) -> tuple[str, str]:
        kind, text = super().describe(error)
        return kind, text + diagnosis.advice_on(text)

    def reset_env(self, env: Any, seed: int | None, options: Any = None) -> tuple[Any, Any]:
        if options is not None:  # Only today's API has them.
            return env.reset(seed=seed, options=options)
        return old_api.reset(env, seed, self._whole_space)

    def probe(self, method: str, *arguments: object) -> object:
        """Call a method of the `SpareEnv`."""
        if self._spare is None:
            self._spare = SpareEnv(self._envs[SPARE])
            # Its streams stay in place until it is dropped, since swapping them is slow.
            self._spare_streams = iter(self._streams.each([SPARE], look=True))
            next(self._spare_streams)
            self._shared = shared_state.snapshot(self._envs[SPARE])
        return getattr(self._spare, method)(*arguments)

    def drop(self, rows: list[int]) -> None:
        if self._spare is None or SPARE not in rows:
            return super().drop(rows)
        spare, self._spare = self._spare, None
        shared_state.warn_of_changes(self._envs[SPARE], self._shared)
        with spare.muted():
            super().drop([SPARE])
        next(self._spare_streams, None)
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
