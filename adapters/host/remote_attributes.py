"""The parent's side of `call`, `get_attr` and `set_attr`."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from jaxenvs.core.attributes import Access
from jaxenvs.core.errors import EnvError, UsageError


class RemoteAttributes:
    """Passes accesses to runners, and remembers what was set, for envs that replace failed ones."""

    def __init__(self) -> None:
        self._set: dict[int, dict[str, Any]] = {}  # For each row and name, the access as sent.

    def access(
        self,
        call: Callable[[dict[int, Any]], Any],
        accesses: Mapping[int, Access],
        is_local: bool,
        name: Callable[[list[int]], str],
    ) -> dict[int, Any]:
        """The result for each of these rows, from `call` of their runner. `name` words rows."""
        if not accesses:
            return {}
        sent = {row: tuple(one) if is_local else _pickled(one) for row, one in accesses.items()}
        replies, results = call(sent)[0], {}
        for row, (failure, value) in replies.items():
            access = accesses[row]
            if failure == "missing":
                raise AttributeError(f"{name([row])} has no attribute {access.name!r}.")
            if failure:
                raise EnvError(f"For {access.name!r}, {name([row])} failed:\n{value}")
            if access.operation == "set":
                latest = self._set.setdefault(row, {})
                latest.pop(access.name, None)  # They are set again in the order that they were.
                latest[access.name] = sent[row]
            results[row] = value if is_local else pickle.loads(value)
        return results

    def set_on(self, rows: list[int]) -> dict[int, list[Any]]:
        """What `Stepper.build` must set on new envs in these rows."""
        return {row: list(self._set[row].values()) for row in rows if row in self._set}

    def take(self, new_rows: Mapping[int, int]) -> "RemoteAttributes":
        """The record for the envs that are kept, under their new rows."""
        heir = RemoteAttributes()
        heir._set = {new_rows[row]: own for row, own in self._set.items() if row in new_rows}
        return heir


def _pickled(access: Access) -> bytes:
    try:
        return cloudpickle.dumps(tuple(access))
    except Exception as error:
        raise UsageError(
            f"The arguments for {access.name!r} cannot be sent to a worker ({error!r}). Pass "
            "values that can be pickled, or make the batch with workers=0."
        ) from error
