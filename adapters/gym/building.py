"""Making a pool and building its envs, with the probe env where it disturbs least."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable

import cloudpickle
import gymnasium

from jaxenvs.core import memory, spaces
from jaxenvs.core.errors import EnvError, EnvWarning, UsageError

from ..host import cores, infos
from ..host.info_writing import Form, Path
from ..host.local_envs import LocalEnvs
from ..host.pool import Pool
from ..host.pool_context import PoolContext
from ..host.stepper import PROBE_ROW, Call, Stepper
from ..host.worker_pool import WorkerPool
from . import probe
from .probe import InfoProbe
from .sources import Source, Traits
from .stepper import GymStepper, in_worker

_WORKER_BYTES = 41_000_000  # Python, with NumPy and Gymnasium loaded.
_ENV_BYTES = 2_000  # About the least that an env and its generator take.


class Builder:
    """Chooses where the envs run, and builds them there.

    Attributes:
        pool: in this process, until workers turn out to be wanted.
        forms: of the infos, as declared and as seen.
        everyone: the traits of each env of the batch.
    """

    def __init__(
        self,
        context: PoolContext,
        source: Source,
        num_envs: int,
        forms: list[tuple[Path, Form]],
        timeout: float | None,
    ) -> None:
        self._context, self._source = context, source
        self._num_envs, self._timeout = num_envs, timeout
        self.pool: Pool = LocalEnvs(context, GymStepper(source.factory))
        self.forms = forms
        self.everyone: list[Traits] = []

    def close(self) -> None:
        """Close whichever pool there is by now."""
        self.pool.close()

    def build(self, workers: int | None, isolates: bool, probe_steps: int | None) -> Traits:
        """Build every env, and give the traits that all have."""
        self._check_memory(0, None)
        if probe_steps == 0 and self._num_envs:
            self._build_envs(self._choose_workers(workers, isolates, None, None))
            return _common(self.everyone)
        # The probe env, too, is then kept out of this process.
        self._add_workers(int(isolates) if workers is None else workers)
        (first,) = self._build([[PROBE_ROW]])
        must_move = workers is None and first.uses_jax and isinstance(self.pool, LocalEnvs)
        if first.is_numbered and self._num_envs and not must_move:
            self._build_numbered(first, workers, probe_steps)
            return _common(self.everyone)
        found = self._probe(probe_steps)
        self._check_memory(0, first)
        self._build_envs(self._choose_workers(workers, isolates, first, found))
        self._note_leftovers(first)
        return _common([first, *self.everyone])

    def _build_numbered(self, first: Traits, workers: int | None, probe_steps: int | None) -> None:
        """The factory counts its calls. So the first env stays, and the probe env comes last."""
        self.pool.call(0, Call(Stepper.renumber, {PROBE_ROW: 0}))
        self.everyone.append(first)
        self._build_envs(workers or 0)
        _common(self.everyone)
        try:
            (probed,) = self._build([[PROBE_ROW]])
        except Exception as error:
            self._context.note(
                "The factory could not make one more env, to probe after the batch's own, so the "
                f"infos are unknown. Pass probe_steps=0, and name them in info_spec. {error}"
            )
            return
        found = self._probe(probe_steps)
        self._note_leftovers(probed)
        if workers is None and self._default_workers(found):
            self._context.note(
                "The factory counts its calls, so its envs run one after another in one process. "
                "Pass workers=2 for a count in each worker, or workers=0 to accept it."
            )

    def _probe(self, steps: int | None) -> InfoProbe:
        found = probe.run(self.pool, steps, self._source.max_episode_steps)
        self.forms += found.forms
        return found

    def _default_workers(self, found: InfoProbe | None) -> int:
        costs = (None, 0) if found is None else (found.step_seconds, found.spread)
        return cores.default_workers(self._num_envs, cores.usable_cores(), *costs)

    def _note_leftovers(self, probed: Traits) -> None:
        used = {path for one in self.everyone for path in one.logs}
        for path in filter(os.path.exists, set(probed.logs) - used):
            self._context.note(
                f"The probe env that make_vec builds, to learn the infos, left {path} with no "
                "episode in it. To build none, pass probe_steps=0, and name the infos in info_spec."
            )

    def _check_memory(self, workers: int, traits: Traits | None) -> None:
        row = _ENV_BYTES
        if traits is not None:
            template = infos.template_of(self.forms)
            # Each is there for a step and for a reset, in the shared memory and in the time step.
            row += 4 * memory.size_of((spaces.layout(traits.observation_space), template))
            row += 2 * memory.size_of(spaces.layout(traits.action_space))
        what = f"A batch of {self._num_envs:,} envs of {self._context.name}"
        remedy = "Pass a smaller num_envs, or shrink the observations and infos in a wrapper."
        if workers:
            what += f" in {workers:,} workers"
            remedy = f"Pass fewer workers: there are {cores.usable_cores()} cores for them."
        memory.check_fits(what, row * self._num_envs + workers * _WORKER_BYTES, remedy, host=True)

    def _choose_workers(
        self, workers: int | None, isolates: bool, traits: Traits | None, found: InfoProbe | None
    ) -> int:
        if workers is not None:
            return workers
        count = self._default_workers(found)
        if isolates:
            return max(count, 1)
        if traits and traits.uses_jax:  # JAX work inside a callback can deadlock.
            count = max(count, 1)
        if not count or os.name != "posix":
            return 0
        try:
            _pack_factory(self._source.factory)
        except UsageError:
            warnings.warn(
                "The factory cannot be pickled, so its envs run one after another in this process. "
                "Pass workers=2 to see why, or workers=0 to accept it.",
                EnvWarning,
                stacklevel=1,
            )
            return 0
        return count

    def _add_workers(self, workers: int) -> None:
        """Bring the pool up to this many workers, if that is any."""
        if not (count := min(workers, self._num_envs)):
            return
        self._check_memory(count, None)
        if not isinstance(self.pool, WorkerPool):
            factory = _pack_factory(self._source.factory)
            make = functools.partial(in_worker, factory, _specs())
            self.pool = WorkerPool(self._context, make, self._timeout)
        self.pool.grow(count)

    def _build_envs(self, workers: int) -> None:
        """Share the rows out, and build their envs side by side."""
        self._add_workers(workers)
        self.pool.share_out(self._num_envs)
        if not (shares := self.pool.shares):
            return
        # One env shows the size of the whole, before the others take any memory.
        self.everyone += self._build([rows[:1] for rows in shares])
        self._check_memory(0, self.everyone[0])
        self.everyone += self._build(shares)
        if len(shares) > 1 and any(one.is_numbered for one in self.everyone):
            self._context.note(
                "The factory counts its calls, and each worker has a count of its own, so "
                "numbers repeat. Pass workers=0 or 1, or give make_vec a list of factories."
            )

    def _build(self, shares: list[list[int]]) -> list[Traits]:
        """The new envs' traits. Spaces that no array can hold are refused."""
        traits, name = self.pool.build(shares, " Try workers=0."), self._context.name
        for one in traits[:1]:
            spaces.layout(one.observation_space, f"The observation_space of {name}")
            spaces.layout(one.action_space, f"The action_space of {name}")
        return traits


def _pack_factory(factory: Callable[[], object]) -> bytes:
    """Lambdas, and classes from a script or a notebook, go by value."""
    try:
        return cloudpickle.dumps(factory)
    except Exception as error:
        raise UsageError(
            f"The factory cannot be sent to a worker ({error!r}). Create such objects inside "
            "the factory, or pass workers=0."
        ) from error


def _specs() -> dict[str, bytes]:
    """Gymnasium's registry, since a factory may use an id that only this process registered."""
    specs = {}
    for name, spec in list(gymnasium.registry.items()):
        with contextlib.suppress(Exception):  # An unrelated id must not stop this batch.
            specs[name] = cloudpickle.dumps(spec)
    return specs


def _common(everyone: list[Traits]) -> Traits:
    first = everyone[0]
    for other in everyone[1:]:
        for name in ("observation_space", "action_space"):
            if getattr(other, name) != getattr(first, name):
                raise EnvError(
                    f"Copies of {first.name} differ in {name}: {getattr(first, name)} and "
                    f"{getattr(other, name)}. Give make_vec a list, with a factory for each kind."
                )
    if len({(one.own_limit, one.limit_shows) for one in everyone}) > 1:
        limits = [one.own_limit or 0 for one in everyone]
        return first._replace(own_limit=max(limits) if all(limits) else None, limit_shows=False)
    return first
