"""A stream of its own, seeded from the key, for each env that draws from a global generator.

Swapping a generator's state costs far more than a cheap env's step. So a stepper swaps only the
generators that its envs were seen to use, and looks for others in ever fewer calls.
"""

import contextlib
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .events import DrewGlobally, DrewInBuild, Event

States = dict[str, Any]  # By the generator's name.
_APART = 0x5EED5EED  # An env may give its own seed to a generator, and that must show as a change.


class _Generator(NamedTuple):
    get: Callable[[], Any]  # A state that `==` can compare.
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    words = state["state"]
    return state | {"state": {name: np.asarray(word).tolist() for name, word in words.items()}}


_BUILT_IN = {
    "np.random": _Generator(_numpy_state, np.random.set_state, np.random.seed),
    "random": _Generator(random.getstate, random.setstate, random.seed),
}


def _generators() -> dict[str, _Generator]:
    torch: Any = sys.modules.get("torch")
    if (own := getattr(torch, "default_generator", None)) is None:
        return _BUILT_IN
    generator = _Generator(
        lambda: bytes(own.get_state().numpy()),
        lambda state: own.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        own.manual_seed,
    )
    return _BUILT_IN | {"torch": generator}


def get_states(names: Iterable[str] = _BUILT_IN) -> States:
    """The states of these global generators."""
    generators = _generators()
    return {name: generators[name].get() for name in names}


def set_states(states: States) -> None:
    """The inverse of `get_states`."""
    generators = _generators()
    for name, state in states.items():
        generators[name].set(state)


class GlobalRngs:
    """The streams of one stepper's envs.

    Args:
        emit: takes each event.
        is_alone: nothing but the envs runs in this process.

    Attributes:
        used: the names of the generators that are swapped.
        trial: how many of the first calls all look for others.
        origin: the states from which envs are built.
    """

    def __init__(self, emit: Callable[[Event], None], is_alone: bool) -> None:
        self.used: set[str] = set()
        self.trial, self._is_alone = 0, is_alone
        self.origin: States = {}
        self._emit, self._thread = emit, threading.get_ident()
        self._seeds: dict[int, int] = {}
        self._own: dict[int, States] = {}
        self._left: States = {}  # What the last call that looked left behind.
        self._calls, self._builds_draw = 0, True

    def seed(self, row: int, seed: int) -> None:
        """Start a row's streams again."""
        self._seeds[row], self._own[row] = int(seed) % 2**32, {}

    def renumber(self, new_rows: dict[int, int]) -> None:
        """Move these envs' streams to new rows."""
        self._seeds = {new_rows[row]: one for row, one in self._seeds.items() if row in new_rows}
        self._own = {new_rows[row]: one for row, one in self._own.items() if row in new_rows}

    def each(self, rows: list[int], look: bool = False) -> Iterable[int]:
        """The rows, each with its streams in place until the next is asked for."""
        calls = self._calls = self._calls + 1
        look = look or calls <= self.trial or not calls & (calls - 1)
        # On another thread, the user's own draws could fall inside the call.
        if look and rows and threading.get_ident() == self._thread:
            return self._looking(rows)
        return self._swapping(rows, self.used) if self.used else rows

    def _swapping(self, rows: list[int], names: set[str]) -> Iterator[int]:
        generators = {name: one for name, one in _generators().items() if name in names}
        outside = {} if self._is_alone else get_states(generators)
        try:
            for row in rows:
                own = self._own.setdefault(row, {})
                for name, generator in generators.items():
                    if name in own:
                        generator.set(own[name])
                    else:
                        generator.seed(self._seeds.get(row, 0) ^ _APART)
                yield row
                own |= {name: generator.get() for name, generator in generators.items()}
        finally:
            set_states(outside)

    def _looking(self, rows: list[int]) -> Iterator[int]:
        """The first row has a stream of every generator. If it draws, so have the others."""
        unused = _generators().keys() - self.used
        outside = get_states(unused)
        self._note_changes({name: self._left[name] for name in unused & self._left.keys()})
        try:
            for row in self._swapping(rows[:1], unused | self.used):
                before = get_states(unused)
                yield row
                self._note_changes(before, is_in_time=True)
            for name in unused - self.used:
                del self._own[rows[0]][name]
            before = get_states(unused - self.used)
            yield from self._swapping(rows[1:], self.used) if self.used else rows[1:]
            self._note_changes(before)
        finally:
            set_states(outside)
        self._left = outside if self._is_alone else {}

    def _note_changes(self, before: States, is_in_time: bool = False) -> None:
        for name, state in get_states(before).items():
            if state != before[name] and name not in self.used:
                self.used.add(name)
                self._emit(DrewGlobally(name, is_in_time))

    @contextlib.contextmanager
    def building(self, row: int) -> Iterator[None]:
        """The first env is built on the user's own stream, and the others on offshoots of it."""
        if not self._builds_draw:
            self._left = {}
            yield
            return
        outside = get_states()
        try:
            set_states(self.origin)
            for name, state in self.origin.items() if row > 0 else ():
                _BUILT_IN[name].seed(zlib.crc32(f"{state} {row}".encode()))
            before = get_states()
            yield
            changed = {name: one for name, one in get_states().items() if one != before[name]}
        finally:
            set_states(outside)
        self._builds_draw = bool(changed)
        if changed and row == 0:
            self._emit(DrewInBuild(changed))
