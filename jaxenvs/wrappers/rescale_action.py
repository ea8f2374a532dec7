"""`RescaleAction`: continuous actions, in a range of the caller's choice."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxenvs.core.errors import UsageError
from jaxenvs.core.spaces import leaves_of
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.vector.guards import shape_of, space_of
from jaxenvs.wrappers.arguments import is_continuous
from jaxenvs.wrappers.box_action import BoxAction


class RescaleAction(BoxAction):
    """Maps continuous actions linearly from `[min_action, max_action]` to each env's bounds.

    An action outside that range lands outside the env's. To prevent it, add `ClipAction`.

    Args:
        envs: a batch whose continuous actions are bounded.
        min_action: a number, or an array that broadcasts to one env's action.
        max_action: likewise.

    Examples:
        >>> import jaxenvs
        >>> RescaleAction(jaxenvs.make_vec("Pendulum-v1"), 0, 1).single_action_space
        Box(0.0, 1.0, (1,), float32)
    """

    def __init__(
        self, envs: VecEnv, min_action: npt.ArrayLike = -1.0, max_action: npt.ArrayLike = 1.0
    ) -> None:
        try:
            low, high = np.array(min_action, float), np.array(max_action, float)
            if not (np.isfinite(low) & np.isfinite(high) & (low < high)).all():
                raise ValueError("each minimum must be finite and below its maximum")
            super().__init__(envs, low, high)
            for leaf in filter(is_continuous, leaves_of(space_of(envs))):
                np.broadcast_to(low + high, shape_of(envs, leaf))
                if not leaf.is_bounded():
                    raise UsageError(
                        f"RescaleAction needs bounded actions, but {envs!r} has {leaf}. If "
                        "ClipAction is inside it, swap the two."
                    )
        except UsageError:
            raise
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"RescaleAction cannot use min_action={min_action!r} and max_action="
                f"{max_action!r}: {error}. Give numbers, or arrays shaped like one env's action."
            ) from None

    def _convert(self, action: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        start, end = (
            jnp.broadcast_to(np.asarray(bound, action.dtype), action.shape)
            for bound in (self._low, self._high)
        )
        fraction = (action - start) / (end - start)
        value = low * (1 - fraction) + high * fraction
        # Rounding must not carry an action that is in range out of it.
        inside = (action >= start) & (action <= end)
        value = jnp.where(inside & (value < low), low, value)
        return jnp.where(inside & (value > high), high, value)
