"""A batch as a Stable-Baselines3 `VecEnv`."""

from typing import TYPE_CHECKING

from gymnasium.vector import AutoresetMode

from jaxenvs.core.errors import import_extra
from jaxenvs.core.vec_env import VecEnv

from .driver import Driver

if TYPE_CHECKING:
    from .sb3_vec_env import SB3VecEnv


def to_sb3(envs: VecEnv, *, render_mode: str | None = None) -> "SB3VecEnv":
    """A Stable-Baselines3 `VecEnv`. Each step is one compiled call.

    It reports `info["episode"]` from the raw totals, so it needs no `Monitor`. For a goal env it
    answers the `compute_reward` calls of `HerReplayBuffer`.

    Args:
        envs: any batch whose envs share an action space, whatever its `autoreset`. Closing the
            export closes it.
        render_mode: None or "rgb_array". By default, the mode that the envs were made with.
    """
    driver = Driver(envs, AutoresetMode.SAME_STEP, "to_sb3")
    import_extra("stable_baselines3", "sb3")
    from .sb3_vec_env import SB3VecEnv

    return SB3VecEnv(driver, render_mode)
