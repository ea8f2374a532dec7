"""What `CallbackBackend` needs from a set of envs: NumPy methods that fill `HostResults`."""

import abc
import copy
from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space
from jaxtyping import Bool, Float32, Int, PyTree, Shaped, UInt8, UInt32

from jaxenvs.core import attributes, spaces
from jaxenvs.core.attributes import Access
from jaxenvs.core.backend import Spill
from jaxenvs.core.errors import EnvError, UsageError, check_choice
from jaxenvs.core.info import Info, bundles
from jaxenvs.core.trees import with_axes

from . import infos
from .packing import Packing

_INFOS = ("info", "reset_info")


class HostResults:
    """The envs' latest results: NumPy arrays with a row for each env, in JAX's dtypes.

    Write into the arrays (`results.reward[i] = r`), and never rebind them. All start as zeros, and
    a row keeps its values until it is written again. Nothing checks what is written.

    Args:
        num_envs: the rows.
        observation_space: one env's observations.
        info_spec: `{"key": example}`, with an example number for each info key.
        optional: which of "obs_mask", "score", "life_lost" and "restarted" to hold. The others
            are None.

    Attributes:
        obs: where each env now stands, after any reset: an array `[envs, ...]`, or dicts and
            tuples of them, as the space has.
        final_obs: the last observation of an episode. Write it whenever a step terminates or
            truncates, with or without `autoreset`. Elsewhere `obs` serves as the step's result.
        reward: of the env's latest step.
        terminated: likewise.
        truncated: likewise.
        info: likewise. Write `info["key"][i]`, and set `info.mask["key"][i]`. A value must be zero
            where its mask is false.
        reset_info: the same, for the env's latest reset.
        obs_mask: a tree like `obs` of one bool for each env: the env gave that part.
        score: the reward before clipping, for the totals.
        life_lost: the step is done, but the game and its totals go on.
        restarted: the env failed and was replaced. The backend clears it once it is reported.
    """

    obs: PyTree
    final_obs: PyTree
    reward: Float32[np.ndarray, " envs"]
    terminated: Bool[np.ndarray, " envs"]
    truncated: Bool[np.ndarray, " envs"]
    info: Info
    reset_info: Info
    obs_mask: PyTree = None
    score: Any = None
    life_lost: Any = None
    restarted: Any = None

    def __init__(
        self,
        num_envs: int,
        observation_space: Space[Any],
        info_spec: Mapping[str, Any] | None = None,
        optional: Collection[str] = (),
    ) -> None:
        obs = spaces.layout(observation_space, "observation_space")
        number, flag = jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((), np.bool_)
        extras = {"score": number, "life_lost": flag, "restarted": flag}
        extras["obs_mask"] = jax.tree.map(lambda _: flag, obs)
        if not isinstance(info_spec, Info):
            info_spec = infos.template_of(infos.declared_forms(info_spec or {}))
        self.info_template = info_spec
        for name in optional:
            check_choice("An optional column", name, extras)
        self._row = {"obs": obs, "final_obs": obs, "reward": number}
        self._row |= {"terminated": flag, "truncated": flag}
        self._row |= dict.fromkeys(_INFOS, bundles.template(info_spec))
        self._row |= {name: extras[name] for name in optional}
        self._lay_out(num_envs)

    def _lay_out(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.packing = Packing(with_axes(self._row, num_envs))
        self.blocks, self._columns = self.packing.views()
        self._expose()

    def _move_to(self, memory: np.ndarray) -> None:
        """Keep the values in this buffer, of at least `packing.nbytes`, from now on."""
        blocks, self._columns = self.packing.views(memory)
        for new, old in zip(blocks, self.blocks, strict=True):
            new[:] = old
        self.blocks = blocks
        self._expose()

    def _expose(self) -> None:
        vars(self).update(self._columns, **{x: bundles.views(self._columns[x]) for x in _INFOS})

    def __setattr__(self, name: str, value: object) -> None:
        # `results.reward += 1` sets the same array again.
        is_column = name in HostResults.__annotations__
        if is_column and value is not getattr(self, name, None):
            raise UsageError(
                f"JAX reads the arrays that HostResults made, so a new results.{name} would be "
                f"ignored. Write into it: results.{name}[...] = values. For an optional one, name "
                "it in optional=."
            )
        super().__setattr__(name, value)

    def take(self, indices: np.ndarray) -> Self:
        """New results with copies of some rows.

        Args:
            indices: the rows, in their new order.
        """
        results = copy.copy(self)
        results._lay_out(len(indices))
        jax.tree.map(lambda new, old: np.copyto(new, old[indices]), results._columns, self._columns)
        return results


class HostEnvs(abc.ABC):
    """Some envs that run outside XLA. A subclass defines `reset`, `reset_where` and `send`.

    The methods run inside callbacks, one at a time, on any thread, and must not compute with JAX.
    Their array arguments are reused after the call, so copy what is kept. After one raises, the
    next call is `reset` or `close`. No env is in flight during `reset_where`, `take`, `render`,
    `snapshot` or `restore`.

    Args:
        results: where the methods write.

    Attributes:
        results: where the methods write.
        rows: each env's index in the whole batch, for messages. The backend keeps it up to date.
    """

    def __init__(self, results: HostResults) -> None:
        self.results = results
        self.rows = np.arange(results.num_envs)

    @abc.abstractmethod
    def reset(self, seeds: UInt32[np.ndarray, "envs 2"]) -> None:
        """Discard steps in flight, start every env afresh, and write `obs`.

        Args:
            seeds: two random words for each env.
        """

    @abc.abstractmethod
    def reset_where(self, mask: Bool[np.ndarray, " envs"]) -> None:
        """Start the next episode of some envs, with no new seed, and write their `obs`.

        Args:
            mask: the envs to reset.
        """

    @abc.abstractmethod
    def send(
        self,
        actions: PyTree[Shaped[np.ndarray, "envs ..."]],
        active: Bool[np.ndarray, " envs"],
        at_limit: Bool[np.ndarray, " envs"],
        autoreset: bool,
    ) -> None:
        """Step some envs, or only start their steps and let `recv` wait for them.

        Args:
            actions: a valid one for each env, in JAX's dtypes for the space.
            active: the envs to step. Leave the others, and their rows, exactly as they are.
            at_limit: the envs for which this step is the last allowed: set `truncated`.
            autoreset: whether to reset an env in the step that ends it.
        """

    def recv(self, mask: Bool[np.ndarray, " envs"]) -> None:  # noqa: B027 (`send` may do it all)
        """Return once the steps in flight of some envs are written.

        Args:
            mask: the envs to wait for. Some may have no step in flight.
        """

    def _step(
        self, actions: PyTree, active: np.ndarray, at_limit: np.ndarray, autoreset: bool
    ) -> None:
        self.send(actions, active, at_limit, autoreset)
        self.recv(active)
        if at_limit.any():
            self._check_truncated(at_limit & active)

    def _check_truncated(self, due: np.ndarray) -> None:
        results = self.results
        is_replaced = False if results.restarted is None else results.restarted
        if (due & ~(results.truncated | results.terminated | is_replaced)).any():
            raise EnvError(
                f"{type(self).__name__}.send let an env run past its time limit. Set "
                "results.truncated wherever at_limit is true."
            )

    def take(self, indices: Int[np.ndarray, " kept"]) -> "HostEnvs":
        """Optional: hand some envs to a new set, with `results.take(indices)`, and close the rest.

        This set is then dropped without a call of `close`.

        Args:
            indices: the envs to keep, in their new order. There may be none.
        """
        raise UsageError(f"{type(self).__name__} does not define take. Pause envs with active=.")

    def render(self, index: int) -> UInt8[np.ndarray, "height width 3"]:
        """Optional: draw one env.

        Args:
            index: its row in `results`.
        """
        raise UsageError(f"{type(self).__name__} does not define render(self, index).")

    def snapshot(self) -> dict[str, Shaped[np.ndarray, "envs ..."]]:
        """Optional, with `restore`: all that decides how each env goes on, as arrays by name.

        Shapes and dtypes never change. To learn them, the backend calls `reset` and then this once,
        when it is made. Two names have a meaning. "key" holds uint32 words from which the running
        episode draws, and `envs.restore(key=)` replaces them. "seed" is whatever decides later
        episodes, which an env keeps unless a checkpoint is being loaded.
        """
        raise NotImplementedError

    def restore(
        self, saved: dict[str, Shaped[np.ndarray, "envs ..."]], mask: Bool[np.ndarray, " envs"]
    ) -> None:
        """Optional, with `snapshot`: put saved episodes in place of some envs' own.

        The backend has checked that they are whole, and has put back their `obs` and `reset_info`.

        Args:
            saved: rows that `snapshot` gave, perhaps for other envs or in another process. It has
                "seed" only if they come from a checkpoint.
            mask: the envs to restore. The other rows of `saved` mean nothing.
        """
        raise NotImplementedError

    def _example_snapshot(self) -> dict[str, np.ndarray]:
        self.reset(np.zeros((len(self.rows), 2), np.uint32))
        return self.snapshot()

    def _snapshot_format(self) -> str:
        """It goes into each row's checksum, so stored rows open only while it stays the same."""
        return ""

    def _snapshot_in_words(self) -> str:
        """Envs that differ in this refuse each other's snapshots, even with `strict=False`."""
        return ""

    def _shared_settings(self) -> dict[str, str]:
        """What both a snapshot and a checkpoint compare."""
        return {}

    def _access(self, task: str, accesses: Mapping[int, Access]) -> dict[int, Any]:
        """As `Backend.access`."""
        raise attributes.refusal(task, next(iter(accesses.values())))

    def _settings(self) -> dict[str, str]:
        """What a checkpoint compares, as in `Backend.settings`. It must work after `close` too."""
        return {}

    def _watched(self) -> Any:
        """The `WorkerPool` that tells which steps have ended, if any can."""
        return None

    def _spills(self) -> list[Spill]:
        """As `Backend.spills`. It must work after `close` and `take` too."""
        return []

    def close(self) -> None:  # noqa: B027 (some envs hold nothing)
        """Optional: release everything, whatever is in flight. It is called at most once."""
