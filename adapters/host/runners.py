"""A pool as `gym/probe.py` still calls it. This goes once that file takes a `Pool`."""

from collections.abc import Callable
from typing import Any

from .events import Failed
from .pool import Pool
from .stepper import Call


class WorkerLostError(Exception):
    pass


class Runner:
    def __init__(self, pool: Pool, to_call: Callable[..., Call]) -> None:
        self._pool, self._to_call, self.name = pool, to_call, pool.context.name

    def call(self, method: str, *args: Any) -> tuple[Any, list[Any]]:
        result, failures = self._pool.call(0, self._to_call(*args), int(method == "drop"))
        failed = [one for one in failures if isinstance(one, Failed)]
        if failed != failures:
            raise WorkerLostError
        return result, [("failure", one.row, one.kind.__name__, one.text) for one in failed]

    def hear(self, events: list[Any]) -> list[Any]:
        return events

    def revive(self) -> None:
        self._pool.revive(0)


class LocalRunner(Runner):
    pass
