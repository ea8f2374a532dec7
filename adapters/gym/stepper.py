"""`GymStepper`: what a stepper must know of Gymnasium's envs, here or in a worker."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium

from ..host.stepping import SPARE, RefusalError, Stepper
from . import attributes, old_api, sources
from .spare_env import SpareEnv


class GymStepper(Stepper):
    """Steps the envs that a factory makes."""

    announce_limit = staticmethod(sources.announce_limit)
    five_values = staticmethod(old_api.five_values)
    access_env = staticmethod(attributes.access)
    draw = staticmethod(sources.draw)

    def __init__(self, factory: Callable[[], Any]) -> None:
        super().__init__()
        self._factory = factory
        self._spare: SpareEnv | None = None

    def build(self, rows: list[int], to_set: Any = None) -> list[tuple[Any, ...]]:
        self._cores = {id(sources.core_of(env)) for env in self._envs.values()}
        return super().build(rows, to_set)

    def make_env(self) -> tuple[Any, tuple[Any, ...]]:
        env = sources.build(self._factory)
        core = id(sources.core_of(env))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close_env, env)
            if core in self._cores:
                raise RefusalError(
                    "The factory returned the same env twice. Make a new one in each call."
                )
            self._traits = sources.traits_of(env)
            on_failure.pop_all()
        self._cores.add(core)
        self.action_space = self._traits.action_space
        return env, tuple(self._traits)

    def reset_env(self, env: Any, seed: int | None, options: Any = None) -> tuple[Any, Any]:
        if options is not None:  # Only today's API has them.
            return env.reset(seed=seed, options=options)
        return old_api.reset(env, seed, self._traits.observation_space)

    def probe(self, method: str, *arguments: object) -> object:
        """Call a method of the `SpareEnv`."""
        self._spare = self._spare or SpareEnv(self._envs[SPARE], self._traits)
        return getattr(self._spare, method)(*arguments)

    def drop(self, rows: list[int]) -> None:
        super().drop(rows)
        self._spare = None


def in_worker(pickled: bytes, specs: dict[str, bytes], load: Callable[[bytes], Any]) -> GymStepper:
    """A stepper for the parent's factory, with the ids that are registered there."""

    def register(ids: list[str]) -> None:
        for name in ids:
            with contextlib.suppress(Exception):  # It shows as a missing id, if it is needed.
                gymnasium.registry[name] = load(specs.pop(name))

    # The rest wait until one is missed, since loading a spec may import a heavy package.
    register([name for name in specs if name in gymnasium.registry])
    warnings.filterwarnings("ignore", ".*Overriding environment")
    loaded: list[Callable[[], Any]] = []

    def make() -> Any:
        if not loaded:
            try:
                loaded.append(load(pickled))
            except Exception as error:
                raise RefusalError(
                    f"A worker could not load the factory ({error!r}). Make its modules "
                    "importable, or pass workers=0."
                ) from error
        try:
            return loaded[0]()
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            if not specs:
                raise
        register(list(specs))
        return loaded[0]()

    return GymStepper(make)
