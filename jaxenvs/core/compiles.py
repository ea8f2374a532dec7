"""Copying and pickling an object that holds compiled functions, which are bound to it."""

from typing import Any


class Compiles:
    """Attributes named `_jit_...` are left out of a copy, which makes its own."""

    def _make_jits(self) -> None:
        """Set those that are not made on first use."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_jit_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_jits()
