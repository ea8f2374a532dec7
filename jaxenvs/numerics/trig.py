"""Speed trick: a sine and a cosine that vectorise on CPU.

XLA calls the C library once for each element. These reduce the angle to a quarter turn either
side of zero and evaluate a polynomial. The float32 error is under 3e-7 up to 10,000 radians, and
then under the spacing of the angles that float32 can hold. Past ten million, where that spacing is
a radian, a result is merely within [-1, 1]. Other dtypes, and XLA on other devices, use the
built-in functions.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxenvs.numerics.fusion import stored
from jaxenvs.numerics.threads import is_for_threads

_Function = Callable[[jax.Array], jax.Array]

# Pi in three parts. The first two have few bits, so their whole multiples are exact in float32.
_PI_PARTS = (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7)
# Least-squares fits on Chebyshev nodes, in powers of the squared angle.
_SINE = (1.0, -1.666665652e-01, 8.333005176e-03, -1.980583193e-04, 2.598462270e-06)
_COSINE = (1.0, -4.999992884e-01, 4.166390426e-02, -1.385530896e-03, 2.318067317e-05)


def _reduce(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The angle less its nearest whole number of half turns, and an int of that number's parity."""
    half_turns = jnp.floor(angle * (1 / math.pi) + 0.5)
    for part in _PI_PARTS:
        angle = angle - half_turns * part
    # The sum leaves the number in the float's low bits, which is cheaper than a conversion.
    return angle, lax.bitcast_convert_type(half_turns + 1.5 * 2**23, jnp.int32)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _finish(value: jax.Array, half_turns: jax.Array) -> jax.Array:
    """Undo a rounding past 1, which would leave an observation space, and set the sign."""
    value = jnp.where(value > 1, 1, jnp.where(value < -1, -1, value))
    bits = lax.bitcast_convert_type(value, jnp.int32) ^ (half_turns << 31)
    return stored(lax.bitcast_convert_type(bits, jnp.float32))


def polynomial_sin(angle: jax.Array) -> jax.Array:
    """The sine of float32 angles, by polynomial on any device."""
    rest, half_turns = _reduce(angle)
    return _finish(rest * _polynomial(_SINE, rest * rest), half_turns)


def polynomial_cos(angle: jax.Array) -> jax.Array:
    """The cosine of float32 angles, by polynomial on any device."""
    rest, half_turns = _reduce(angle)
    return _finish(_polynomial(_COSINE, rest * rest), half_turns)


def _fastest(angle: jax.Array, polynomial: _Function, built_in: _Function) -> jax.Array:
    if angle.dtype != jnp.float32:
        return built_in(angle)
    if is_for_threads():  # CUDA's own sine has a branch, which a thread cannot work past.
        return polynomial(angle)
    return lax.platform_dependent(angle, cpu=polynomial, default=built_in)


@jax.custom_jvp
@jax.jit
def sin(angle: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The sine: a polynomial for float32 on CPU and in fused kernels, and `jnp.sin` elsewhere.

    Args:
        angle: in radians. Up to 10,000, the error is under 3e-7.

    Examples:
        >>> round(float(sin(0.5)), 3)
        0.479
    """
    return _fastest(angle, polynomial_sin, jnp.sin)


@jax.custom_jvp
@jax.jit
def cos(angle: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The cosine: a polynomial for float32 on CPU and in fused kernels, and `jnp.cos` elsewhere.

    Args:
        angle: in radians. Up to 10,000, the error is under 3e-7.

    Examples:
        >>> round(float(cos(0.5)), 3)
        0.878
    """
    return _fastest(angle, polynomial_cos, jnp.cos)


sin.defjvps(lambda tangent, _, angle: tangent * cos(angle))
cos.defjvps(lambda tangent, _, angle: -tangent * sin(angle))


def wrap_angle(angle: jax.Array) -> jax.Array:
    """The same direction, within half a turn of zero."""
    return angle - 2 * math.pi * jnp.floor(angle * (0.5 / math.pi) + 0.5)
