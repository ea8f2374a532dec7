"""The host's side of a batch: it admits only the latest state, and one call at a time."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from jaxenvs.core.attributes import Access
from jaxenvs.core.errors import UsageError

from .bridge import HostFunction, Spans
from .interrupts import listener
from .packing import Packing
from .protocol import HostEnvs
from .reporting import Reporter

# A host state is a stamp: a random name for the run since `reset`, and a count of its calls.
STAMP = jax.ShapeDtypeStruct((2,), np.uint32)

_STALE = (
    "This state is stale: {name} runs on the host and has one live state, the one that its latest "
    "call returned. Pass that one, or call reset. A host state cannot be stepped twice or given "
    "to another batch, and reset, evaluate, take and Ctrl-C end it; to resume a run, use "
    "load_state_dict. Under jit, a reset or an evaluate waits for the states that its own function "
    "has seen, but not from inside an inner jit, scan or cond: give that one a batch of its own, "
    "or a jitted call of its own."
)
_FAILED = "This state is stale: an earlier call of {name} failed. Call reset to start again."
_CLOSED = "This batch of {name} is closed. Make a new one with make_vec."
_TAKEN = (
    "This batch of {name} gave its envs away in take, so it and its states are stale. "
    "Use the batch and the state that take returned."
)
_NO_COPY = (
    "A batch of {name} cannot be pickled or copied: its envs live on the host, outside any state. "
    "Keep envs.spec, and build a new batch with jaxenvs.make_vec(spec)."
)
_MOST_RUNS = 16  # Whose states can still be saved.

Arrays = list[np.ndarray]


class Session:
    """Compiled code holds this and not the backend, so that the backend can be collected.

    The methods that take `inputs` and `outputs` are host functions. Each list starts with a stamp,
    but for the inputs of `reset` and `load`, and goes on with blocks of a command, of a mask, of a
    reset's options or of the results.

    Attributes:
        queued_at: when each env was last sent to step, or else received, by `time.monotonic`.
    """

    def __init__(self, envs: HostEnvs, name: str, commands: Packing) -> None:
        self.envs, self._name = envs, name
        self.reporter, self.queued_at = Reporter(envs.results), np.zeros(envs.results.num_envs)
        self._command_blocks, self._command = commands.views()
        self._stamp: list[int] | None = None
        self._seeds: dict[int, np.ndarray] = {}  # Of the latest runs, by name.
        self._due_seeds: np.ndarray | None = None  # After `load`: for the reset that follows.
        self._has_failed = False
        self._ended: str | None = None
        self._lock = threading.RLock()
        listener.open(self)

    def __reduce__(self) -> NoReturn:
        raise UsageError(_NO_COPY.format(name=self._name))

    def reset(self, options: Packing | None, inputs: Arrays, outputs: Arrays) -> None:
        with self._lock:
            seeds = self._begin(inputs[0])
            self._advance(outputs, self.envs.reset, seeds, *_read_options(options, inputs))
            self._report(outputs)

    def admit(
        self, fn: HostFunction, why: Callable[[int], str], inputs: Arrays, outputs: Arrays
    ) -> Spans | None:
        """Run one of the next five, if the stamp is live and the word after it names no culprit."""
        with self._lock:
            listener.check()
            *stamp, culprit = inputs[0].tolist()
            self._check_live(stamp)
            if culprit:
                raise UsageError(why(culprit - 1))
            return fn(inputs, outputs)

    def reset_where(self, options: Packing | None, inputs: Arrays, outputs: Arrays) -> None:
        seeds, self._due_seeds = self._due_seeds, None
        if seeds is None:
            self._advance(
                outputs, self.envs.reset_where, _mask(inputs), *_read_options(options, inputs)
            )
        else:
            self._advance(outputs, self.envs.reset, seeds)
        self._report(outputs)

    def step(self, autoreset: bool, inputs: Arrays, outputs: Arrays) -> Spans:
        actions, active, at_limit = self._read_command(inputs)
        self._advance(outputs, self.envs._step, actions, active, at_limit, autoreset)
        return self._report(outputs, active)

    def send(self, autoreset: bool, inputs: Arrays, outputs: Arrays) -> None:
        actions, active, at_limit = self._read_command(inputs)
        self.queued_at[active] = time.monotonic()
        self._advance(outputs, self.envs.send, actions, active, at_limit, autoreset)

    def recv(self, inputs: Arrays, outputs: Arrays) -> Spans:
        return self._receive(outputs, _mask(inputs))

    def recv_rows(self, inputs: Arrays, outputs: Arrays) -> Spans:
        mask, env_ids = np.zeros(len(self.queued_at), bool), inputs[1].astype(np.intp)
        mask[env_ids] = True
        return self._receive(outputs, mask, env_ids)

    def _receive(self, outputs: Arrays, mask: np.ndarray, env_ids: Any = None) -> Spans:
        self._advance(outputs, self.envs.recv, mask)
        self.queued_at[mask] = time.monotonic()
        return self._report(outputs, mask, env_ids, told=mask)

    @contextlib.contextmanager
    def holding(self, stamp: np.ndarray) -> Iterator[None]:
        """Keep other calls out, if the stamp is live."""
        with self._lock:
            self._check_live(stamp.tolist())
            yield

    def save(self, inputs: Arrays, outputs: Arrays) -> None:
        """Give the seeds of a stamp's run. That run may be over, and the envs closed."""
        run = int(inputs[0][0])
        if run not in self._seeds:
            raise UsageError(_STALE.format(name=self._name))
        outputs[0][:-1], outputs[0][-1] = self._seeds[run].ravel(), 0

    def load(self, inputs: Arrays, outputs: Arrays) -> None:
        with self._lock:
            self._due_seeds = self._begin(inputs[0])
            outputs[0][:] = self._stamp

    def render(self, stamp: np.ndarray, index: int) -> np.ndarray:
        """Outside any callback: one env's picture."""
        with self.holding(stamp):
            return self.envs.render(index)

    def access(self, accesses: Mapping[int, Access]) -> dict[int, Any]:
        """Outside any callback: reach some envs' attributes."""
        with self._lock:
            self._check_open()
            return self.envs._access(self._name, accesses)

    def take(self, stamp: np.ndarray, indices: np.ndarray) -> tuple[HostEnvs, np.ndarray]:
        """Outside any callback: give some envs away, with their seeds, and end."""
        with self.holding(stamp):
            kept, self._ended = self.envs.take(indices), _TAKEN
            return kept, self._seeds[int(stamp[0])][indices]

    def adopt(self, seeds: np.ndarray) -> np.ndarray:
        """The first stamp of envs that are already running."""
        self._begin(seeds)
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
            listener.close(self)

    def _begin(self, words: np.ndarray) -> np.ndarray:
        """Open a new run, which ends every earlier state: its seeds `[N, 2]`."""
        self._check_open()
        run = int.from_bytes(os.urandom(4))
        self._stamp, self._due_seeds, self._has_failed = [run, 0], None, False
        seeds = words.ravel()[: 2 * self.envs.results.num_envs].reshape(-1, 2)
        self._seeds = dict(list(self._seeds.items())[1 - _MOST_RUNS :]) | {run: seeds.copy()}
        return seeds.copy()

    def _advance(self, outputs: Arrays, method: Callable[..., None], *arguments: object) -> None:
        """Call the envs, then report the next stamp."""
        assert self._stamp is not None
        run, count = self._stamp
        self._stamp, self._has_failed = None, True
        method(*arguments)
        self._stamp, self._has_failed = [run, (count + 1) & 0xFFFFFFFF], False
        outputs[0][0], outputs[0][1] = self._stamp

    def _report(
        self, outputs: Arrays, stepped: Any = None, env_ids: Any = None, told: Any = slice(None)
    ) -> Spans:
        results = self.envs.results
        spans = self.reporter.write(results, outputs, stepped, env_ids)
        if results.restarted is not None:
            results.restarted[told] = False
        return spans

    def _read_command(self, inputs: Arrays) -> tuple[object, np.ndarray, np.ndarray]:
        for index, block in enumerate(self._command_blocks, 1):
            block[...] = inputs[index]
        return self._command

    def _check_open(self) -> None:
        if self._ended is not None:
            raise UsageError(self._ended.format(name=self._name))

    def _check_live(self, stamp: list[int]) -> None:
        if self._ended or stamp != self._stamp:
            self._check_open()
            raise UsageError((_FAILED if self._has_failed else _STALE).format(name=self._name))


def _mask(inputs: Arrays) -> np.ndarray:
    return inputs[1].astype(bool) if len(inputs) > 1 else np.zeros(0, bool)


def _read_options(packing: Packing | None, inputs: Arrays) -> list[Any]:
    """A reset's further argument, if the last blocks hold one."""
    if packing is None:
        return []
    blocks, options = packing.views()
    for block, given in zip(blocks, inputs[len(inputs) - len(blocks) :], strict=True):
        block[...] = given
    return [options]
