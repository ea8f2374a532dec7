"""The host's side of a batch: it accepts only the latest state, and one call at a time."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxenvs.core.attributes import Access
from jaxenvs.core.errors import UsageError

from .callback import HostFunction, Spans
from .interrupts import GO_ON, listener
from .packing import Packing
from .protocol import HostEnvs, HostResults
from .step_flags import BUSY
from .worker_pool import Watch, WorkerPool

# A host state is a stamp: a random name for the run since `reset`, and a count of its calls.
STAMP = jax.ShapeDtypeStruct((2,), np.uint32)

_STALE = (
    "This state is stale: {name} runs on the host and has one live state, the one that its latest "
    "call returned. A state cannot be stepped twice, and reset, evaluate and Ctrl-C end it. Pass "
    f"the live one. {GO_ON}"
)
_FAILED = f"This state is stale: an earlier call of {{name}} failed. {GO_ON}"
_FOREIGN = (
    "This state is stale: it is not of this batch of {name}, or is {most} resets old. "
    "Call reset, or load_state_dict to resume a saved run."
)
_CLOSED = "This batch of {name} is closed. Make a new one with make_vec."
_TAKEN = (
    "This batch of {name} gave its envs away in take, so it and its states are stale. "
    "Use the batch and the state that take returned."
)
_NO_COPY = (
    "A batch of {name} cannot be pickled or copied: its envs live on the host, outside any state. "
    "Keep envs.spec, and build a new batch with jaxenvs.make_vec(spec)."
)
_MOST_RUNS = 256  # Whose states can still be saved, or start new episodes.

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
        self.reporter, self.queued_at = _Reporter(envs.results), np.zeros(envs.results.num_envs)
        self._command_blocks, self._command = commands.views()
        self._stamp: list[int] | None = None
        self._seeds: dict[int, np.ndarray] = {}  # Of the latest runs, by name.
        self._due_seeds: np.ndarray | None = None  # For the call that opens a resumed run.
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

    def check_and_run(
        self,
        fn: HostFunction,
        message: Callable[[int], str],
        is_reset: bool,
        inputs: Arrays,
        outputs: Arrays,
    ) -> Spans | None:
        """Run a host function, if the stamp is live and the word after it names no bad row.

        To reset or restore all the envs needs nothing of their past, so a stale stamp will do.
        """
        with self._lock:
            listener.check()
            *stamp, bad_row = inputs[0].tolist()
            if is_reset and stamp != self._stamp and _mask(inputs).all():
                old = self._seeds_of(stamp[0]).tolist()
                new = [np.random.SeedSequence([*seed, stamp[1]]).generate_state(2) for seed in old]
                self._due_seeds = self._begin(np.array(new, np.uint32))
                return fn(inputs, outputs)
            self._check_live(stamp)
            if bad_row:
                raise UsageError(message(bad_row - 1))
            return fn(inputs, outputs)

    def reset_where(self, options: Packing | None, inputs: Arrays, outputs: Arrays) -> None:
        seeds, self._due_seeds = self._due_seeds, None
        method, first = (
            (self.envs.reset_where, _mask(inputs)) if seeds is None else (self.envs.reset, seeds)
        )
        self._advance(outputs, method, first, *_read_options(options, inputs))
        self._report(outputs)

    def snapshot(self, save: Callable[..., None], inputs: Arrays, outputs: Arrays) -> None:
        """The stamp stays as it is."""
        self._advance(outputs, save, self.envs, outputs[1:], by=0)

    def restore(self, load: Callable[..., None], inputs: Arrays, outputs: Arrays) -> None:
        seeds, self._due_seeds = self._due_seeds, None
        if seeds is not None:  # The envs may have failed, or may never have started.
            self._advance(outputs, self.envs.reset, seeds, by=0)
        self._advance(outputs, load, self.envs, inputs[2:], _mask(inputs))
        self._report(outputs)

    def is_live(self, stamp: np.ndarray) -> bool:
        """Outside any callback: whether the envs stand where this stamp left them."""
        return self._ended is None and stamp.tolist() == self._stamp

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
        outputs[0][:-1], outputs[0][-1] = self._seeds_of(int(inputs[0][0])).ravel(), 0

    def load(self, inputs: Arrays, outputs: Arrays) -> None:
        """Open a run from its seeds, and the count of calls that follows them."""
        with self._lock:
            self._due_seeds = self._begin(inputs[0], int(inputs[0][-1]))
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

    def _begin(self, words: np.ndarray, calls: int = 0) -> np.ndarray:
        """Open a new run, which ends every earlier state: its seeds `[N, 2]`."""
        self._check_open()
        run = int.from_bytes(os.urandom(4))
        self._stamp, self._due_seeds, self._has_failed = [run, calls], None, False
        seeds = words.ravel()[: 2 * self.envs.results.num_envs].reshape(-1, 2)
        self._seeds = dict(list(self._seeds.items())[1 - _MOST_RUNS :]) | {run: seeds.copy()}
        return seeds.copy()

    def _seeds_of(self, run: int) -> np.ndarray:
        if run not in self._seeds:
            raise UsageError(_FOREIGN.format(name=self._name, most=_MOST_RUNS))
        return self._seeds[run]

    def _advance(
        self, outputs: Arrays, method: Callable[..., None], *arguments: object, by: int = 1
    ) -> None:
        """Call the envs, then report the next stamp."""
        assert self._stamp is not None
        run, count = self._stamp
        self._stamp, self._has_failed = None, True
        method(*arguments)
        self._stamp, self._has_failed = [run, (count + by) & 0xFFFFFFFF], False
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
            self._seeds_of(stamp[0])
            raise UsageError((_FAILED if self._has_failed else _STALE).format(name=self._name))


def _mask(inputs: Arrays) -> np.ndarray:
    return inputs[1].astype(bool) if len(inputs) > 1 else np.zeros(0, bool)


def _read_options(packing: Packing | None, inputs: Arrays) -> list[Any]:
    """A reset's further argument, if the last blocks hold one."""
    return [] if packing is None else [packing.read(inputs[len(inputs) - len(packing.blocks) :])]


class _Reporter:
    """Copies results into a callback's outputs. The first output is not its concern.

    Speed trick: of a large result, only the rows that will be read cross from the host. A last
    observation crosses only where an episode ended, and `recv` copies only the rows that it gives.
    Small results cross whole, since they share one block, and so one copy.

    Attributes:
        rare: the outputs that are written only in the spans that `write` gives.
    """

    def __init__(self, results: HostResults) -> None:
        self._count, self._packing = results.num_envs, results.packing
        finals = jax.tree.leaves(results.final_obs)
        self.rare = tuple(
            block + 1
            for block in self._packing.large
            if any(np.may_share_memory(results.blocks[block], leaf) for leaf in finals)
        )
        self._usual = [at for at in range(1, len(results.blocks) + 1) if at not in self.rare]

    def like(self, rows: int | None = None) -> list[jax.ShapeDtypeStruct]:
        """The outputs for all envs, or for this many."""
        blocks = list(self._packing.blocks)
        for block in self._packing.large if rows is not None else ():
            size = blocks[block].size // self._count * rows
            blocks[block] = jax.ShapeDtypeStruct((size,), blocks[block].dtype)
        return blocks

    def write(
        self,
        results: HostResults,
        outputs: list[np.ndarray],
        stepped: np.ndarray | None,
        env_ids: np.ndarray | None = None,
    ) -> Spans:
        """Copy all rows, or those of `env_ids`. `stepped` masks the envs that may have ended."""
        blocks = results.blocks
        for index in self._usual:
            if env_ids is None or index - 1 not in self._packing.large:
                outputs[index][...] = blocks[index - 1]
            else:  # With "clip", NumPy copies through no buffer.
                rows = outputs[index].reshape(len(env_ids), -1)
                blocks[index - 1].reshape(self._count, -1).take(env_ids, 0, rows, "clip")
        if not self.rare or stepped is None:
            return ()
        ended = (results.terminated | results.truncated) & stepped
        places = (ended if env_ids is None else ended[env_ids]).nonzero()[0]
        if not len(places):
            return ()
        sources, spans = places if env_ids is None else env_ids[places], []
        for index in self.rare:
            rows = blocks[index - 1].reshape(self._count, -1)
            width = rows.shape[1]
            outputs[index].reshape(-1, width)[places] = rows[sources]
            runs = np.split(places, (np.diff(places) > 1).nonzero()[0] + 1)
            spans += [(index, int(run[0]) * width, (int(run[-1]) + 1) * width) for run in runs]
        return spans


class FirstReady:
    """A host function that waits until enough envs have finished, and names the first.

    An env whose worker is lost counts as finished, so that the `recv` that follows deals with it.
    So does one that no worker runs, since only that `recv` can tell when it is done.

    Args:
        parts: each session, with its envs' indices in the whole batch.
    """

    def __init__(self, parts: Sequence[tuple[Session, np.ndarray]]) -> None:
        self._parts = parts
        self._watch: Watch | None = None

    def __call__(self, inputs: Arrays, outputs: Arrays) -> None:
        """From each env's place in the queue (0 if it is idle) and each part's stamp, to ids."""
        places, count = inputs[0], len(outputs[0])
        in_flight, ends = places > 0, np.full(len(places), np.inf)
        may_stay_busy = int(np.count_nonzero(in_flight)) - count  # If negative, `recv` refuses.
        with contextlib.ExitStack() as stack:
            pools: list[tuple[WorkerPool, np.ndarray, np.ndarray]] = []
            for (session, rows), stamp in zip(self._parts, inputs[1:], strict=True):
                stack.enter_context(session.holding(stamp))
                ends[rows] = session.queued_at
                if pool := session.envs._watched():
                    pools.append((pool, in_flight[rows], rows))
                    stack.callback(pool.flags.expect_nothing)
                    pool.flags.expect(in_flight[rows].tobytes(), may_stay_busy)
            watch = self._watch = self._watch or Watch([pool for pool, *_ in pools])

            def busy(pool: WorkerPool, sent: np.ndarray) -> np.ndarray:
                marked = sent & (pool.flags.status == BUSY)
                return marked & ~pool.lost_rows(sent) if watch.has_lost else marked

            if may_stay_busy >= 0:
                watch.until(
                    lambda: sum(np.count_nonzero(busy(*one[:2])) for one in pools) <= may_stay_busy
                )
            for pool, sent, rows in pools:
                is_busy = busy(pool, sent)  # First, since a worker writes the time before the flag.
                ends[rows] = np.where(is_busy, np.inf, np.maximum(ends[rows], pool.flags.ends))
        outputs[0][:] = np.lexsort((places, ends, ~in_flight))[:count]
