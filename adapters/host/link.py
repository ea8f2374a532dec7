"""The host's side of a batch: it admits only the latest state, and one call at a time."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxenvs.core.errors import UsageError
from jaxenvs.core.faults import name_envs

from .packing import Packing
from .protocol import HostEnvs

# A host state is a stamp: a random name for the run since `reset`, and a count of its calls.
STAMP = jax.ShapeDtypeStruct((2,), np.uint32)

_STALE = (
    "This state is stale: {name} runs on the host and has one live state, the one that its latest "
    "call returned. Pass that one, or call reset. A host state cannot be stepped twice, restored "
    "from a checkpoint or given to another batch, and reset, evaluate and take end it. Within one "
    "jitted function XLA may run a reset before steps that it does not depend on: move it to "
    "another call, or use reset_where."
)
_FAILED = "This state is stale: an earlier call of {name} failed. Call reset to start again."
_CLOSED = "This batch of {name} is closed. Make a new one with make_vec."
_TAKEN = (
    "This batch of {name} gave its envs away in take, so it and its states are stale. "
    "Use the batch and the state that take returned."
)

Arrays = list[np.ndarray]


class Link:
    """Compiled code holds this and not the backend, so that the backend can be collected.

    The methods that take `inputs` and `outputs` are host functions. Each list starts with a stamp,
    but for the inputs of `reset`, and goes on with blocks: a command's or a mask, and the board's.
    """

    def __init__(self, envs: HostEnvs, name: str, commands: Packing) -> None:
        self.envs, self._name = envs, name
        self._command_blocks, self._command = commands.views()
        self._in_flight = np.zeros(envs.board.num_envs, bool)
        self._any_in_flight = False
        self._stamp: list[int] | None = None
        self._has_failed = False
        self._ended: str | None = None
        self._lock = threading.RLock()

    def reset(self, inputs: Arrays, outputs: Arrays) -> None:
        with self._lock:
            self._check_open()
            self._stamp = [int.from_bytes(os.urandom(4)), 0]
            self._in_flight[:] = self._any_in_flight = False
            seeds = inputs[0].reshape(-1, 2)[: len(self._in_flight)]
            self._advance(outputs, self.envs.reset, seeds)
            self._mark_reported(slice(None))

    def reset_where(self, inputs: Arrays, outputs: Arrays) -> None:
        with self._lock:
            self._check_idle(inputs[0], "reset_where")
            mask = self._mask(inputs)
            self._advance(outputs, self.envs.reset_where, mask)
            self._mark_reported(slice(None))

    def step(self, autoreset: bool, inputs: Arrays, outputs: Arrays) -> None:
        with self._lock:
            if inputs[0].tolist() != self._stamp or self._any_in_flight or self._ended:
                self._check_idle(inputs[0], "step")
            self._advance(outputs, self.envs.step, *self._read_command(inputs), autoreset)
            self._mark_reported(slice(None))

    def send(self, autoreset: bool, inputs: Arrays, outputs: Arrays) -> None:
        with self._lock:
            self._check_live(inputs[0])
            actions, active, at_limit = self._read_command(inputs)
            self._refuse_in_flight(self._in_flight & active, "send")
            self._advance(outputs, self.envs.send, actions, active, at_limit, autoreset)
            self._in_flight |= active
            self._any_in_flight = bool(self._in_flight.any())

    def recv(self, inputs: Arrays, outputs: Arrays) -> None:
        with self._lock:
            self._check_live(inputs[0])
            mask = self._mask(inputs)
            self._advance(outputs, self.envs.recv, mask & self._in_flight)
            self._in_flight &= ~mask
            self._any_in_flight = bool(self._in_flight.any())
            self._mark_reported(mask)

    def refuse(self, message: str) -> Callable[[Arrays, Arrays], None]:
        """A host function that raises `message`, unless the state has a worse fault."""
        return functools.partial(self._refuse, message)

    def _refuse(self, message: str, inputs: Arrays, _: Arrays) -> None:
        self._check_live(inputs[0])
        raise UsageError(message)

    @contextlib.contextmanager
    def idle(self, stamp: np.ndarray, method: str) -> Iterator[HostEnvs]:
        """Lend the envs, outside any callback, to the holder of the live state."""
        with self._lock:
            self._check_idle(stamp, method)
            yield self.envs

    def retire(self) -> None:
        """Note that the envs now belong to another link."""
        self._ended = _TAKEN

    def begin(self) -> np.ndarray:
        """The first stamp of envs that are already running."""
        self._stamp = [int.from_bytes(os.urandom(4)), 0]
        return np.array(self._stamp, np.uint32)

    def close(self) -> None:
        """Close the envs once. A callback that hangs does not hold this up for long."""
        is_locked = self._lock.acquire(timeout=1)
        try:
            if self._ended is None:
                self._ended = _CLOSED
                self.envs.close()
        finally:
            if is_locked:
                self._lock.release()

    def _advance(self, outputs: Arrays, method: Callable[..., None], *arguments: object) -> None:
        """Call the envs, then report the next stamp and, if `outputs` has room, the board."""
        assert self._stamp is not None
        run, count = self._stamp
        self._stamp, self._has_failed = None, True
        method(*arguments)
        self._stamp, self._has_failed = [run, (count + 1) & 0xFFFFFFFF], False
        outputs[0][0], outputs[0][1] = self._stamp
        for index, block in enumerate(self.envs.board.blocks if len(outputs) > 1 else (), 1):
            outputs[index][...] = block

    def _mark_reported(self, rows: np.ndarray | slice) -> None:
        if self.envs.board.restarted is not None:
            self.envs.board.restarted[rows] = False

    def _read_command(self, inputs: Arrays) -> tuple[object, np.ndarray, np.ndarray]:
        for index, block in enumerate(self._command_blocks, 1):
            block[...] = inputs[index]
        return self._command

    def _mask(self, inputs: Arrays) -> np.ndarray:
        return inputs[1].astype(bool) if len(inputs) > 1 else np.zeros(0, bool)

    def _check_open(self) -> None:
        if self._ended is not None:
            raise UsageError(self._ended.format(name=self._name))

    def _check_live(self, stamp: np.ndarray) -> None:
        self._check_open()
        if stamp.tolist() != self._stamp:
            raise UsageError((_FAILED if self._has_failed else _STALE).format(name=self._name))

    def _check_idle(self, stamp: np.ndarray, method: str) -> None:
        self._check_live(stamp)
        if self._any_in_flight:
            self._refuse_in_flight(self._in_flight, method)

    def _refuse_in_flight(self, mask: np.ndarray, method: str) -> None:
        if mask.any():
            raise UsageError(
                f"{method} was called with {name_envs(self.envs.rows[mask])} of {self._name} in "
                "flight. Call recv for every env that was sent, or reset."
            )
