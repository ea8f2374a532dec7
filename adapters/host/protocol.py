"""What `CallbackBackend` needs from a set of envs: plain NumPy methods that write on a `Board`."""

import abc
import copy
from collections.abc import Collection
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space

from jaxenvs.core import spaces
from jaxenvs.core.backend import SpilledInfo
from jaxenvs.core.info import Info
from jaxenvs.core.trees import PyTree

from .packing import Packing


class Board:
    """The envs' latest results: NumPy arrays with a row for each env, in JAX's dtypes.

    Write into the arrays (`board.reward[i] = r`, `board.info["lives"][i] = n`), and never rebind
    them. All start as zeros, masks too, and a row keeps its values until it is written again.

    Args:
        optional: which of "obs_mask", "score", "life_lost" and "restarted" to hold. The others
            are None.

    Attributes:
        obs: where each env now stands, after any reset.
        final_obs: the last observation of an episode. Write it whenever a step terminates or
            truncates, with or without `autoreset`. Elsewhere `obs` serves as the step's result.
        reward, terminated, truncated, info: of the env's latest step.
        reset_info: of the env's latest reset. Like `info`, it must be zero where its mask is false.
        obs_mask: a tree like `obs` of one bool for each env: the env gave that part.
        score, life_lost: as in `Outcome`.
        restarted: as in `View`. The envs set it, and the backend clears it once it is reported.
    """

    obs: PyTree
    final_obs: PyTree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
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
        info_template: Info,
        optional: Collection[str] = (),
    ) -> None:
        obs = spaces.layout(observation_space, "observation_space")
        number, flag = jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((), np.bool_)
        extras = {"score": number, "life_lost": flag, "restarted": flag}
        extras["obs_mask"] = jax.tree.map(lambda _: flag, obs)
        self.info_template = info_template
        self._row = {"obs": obs, "final_obs": obs, "reward": number}
        self._row |= {"terminated": flag, "truncated": flag}
        self._row |= {"info": info_template, "reset_info": info_template}
        self._row |= {name: extras[name] for name in optional}
        self._lay_out(num_envs)

    def _lay_out(self, num_envs: int) -> None:
        def column(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((num_envs, *leaf.shape), leaf.dtype)

        self.num_envs = num_envs
        self.packing = Packing(jax.tree.map(column, self._row))
        self.blocks, self._columns = self.packing.views()
        vars(self).update(self._columns)

    def move_to(self, memory: Any) -> None:
        """Keep the values in this buffer, of at least `packing.nbytes`, from now on."""
        blocks, self._columns = self.packing.views(memory)
        for new, old in zip(blocks, self.blocks, strict=True):
            new[:] = old
        self.blocks = blocks
        vars(self).update(self._columns)

    def take(self, indices: np.ndarray) -> Self:
        """A new board with copies of these rows."""
        board = copy.copy(self)
        board._lay_out(len(indices))
        jax.tree.map(lambda new, old: np.copyto(new, old[indices]), board._columns, self._columns)
        return board


class HostEnvs(abc.ABC):
    """Some envs that run outside XLA. There may be none.

    The methods run inside callbacks, one at a time, on any thread, and must not compute with JAX.
    Their array arguments are reused after the call, so copy what is kept. After one raises, the
    next call is `reset` or `close`. No env is in flight during `step`, `reset_where`, `take` or
    `render`.

    Attributes:
        board: where results are written.
        rows: each env's index in the whole batch, for messages. The backend keeps it up to date.
    """

    def __init__(self, board: Board) -> None:
        self.board = board
        self.rows = np.arange(board.num_envs)

    @abc.abstractmethod
    def reset(self, seeds: np.ndarray) -> None:
        """Discard steps in flight, and start every env afresh from its uint32 seed `[N, 2]`."""

    @abc.abstractmethod
    def reset_where(self, mask: np.ndarray) -> None:
        """Start the next episode of the envs in `mask`, with no new seed."""

    @abc.abstractmethod
    def send(
        self, actions: PyTree, active: np.ndarray, at_limit: np.ndarray, autoreset: bool
    ) -> None:
        """Start a step of the `active` envs, which are idle. The arguments are a `Command`'s."""

    @abc.abstractmethod
    def recv(self, mask: np.ndarray) -> None:
        """Return once the envs in `mask`, which are all in flight, have results on the board."""

    def step(
        self, actions: PyTree, active: np.ndarray, at_limit: np.ndarray, autoreset: bool
    ) -> None:
        """Step the `active` envs and wait for them."""
        self.send(actions, active, at_limit, autoreset)
        self.recv(active)

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> "HostEnvs":
        """Hand these envs, as they stand, to a new set (see `Board.take`), and close the others.

        This set is then dropped without a call of `close`; only `spilled_infos` may follow.
        """

    @abc.abstractmethod
    def render(self, index: int) -> np.ndarray:
        """One env as a uint8 RGB image."""

    def latest_run(self) -> tuple[int, list[SpilledInfo]]:
        """As `Backend.latest_run`."""
        return 0, []

    def spilled_infos(self) -> list[SpilledInfo]:
        """The info values that did not fit, oldest first. It must work after `close` too."""
        return []

    @abc.abstractmethod
    def close(self) -> None:
        """Release everything, whatever is in flight. It is called at most once."""
