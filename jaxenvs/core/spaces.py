"""Gymnasium's spaces as JAX sees them: their layout, and jittable `sample` and `contains`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from gymnasium.vector.utils import batch_space
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from jaxenvs.core.errors import UsageError
from jaxenvs.core.keys import as_key
from jaxenvs.core.trees import flatten
from jaxenvs.numerics import threefry

_LEAF_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)


def map_space(fn: Callable[..., Any], space: Space[Any], *values: Any, path: str = "") -> PyTree:
    """Build a dict-and-tuple tree of `fn(path, leaf_space, *leaf_values)`, in the space's order.

    Raises:
        UsageError: for an unsupported space, or a value with another structure.
    """
    if isinstance(space, _LEAF_SPACES):
        return fn(path, space, *values)

    def child(key: str | int) -> PyTree:
        parts = (value[key] for value in values)
        return map_space(fn, space[key], *parts, path=f"{path}[{key!r}]")  # type: ignore[index]

    for value in values:
        _check_container(space, value, path or "The value")
    if isinstance(space, Dict):
        return {key: child(key) for key in space.spaces}
    if isinstance(space, Tuple):
        return tuple(child(index) for index in range(len(space)))
    raise UsageError(
        f"{path or 'The space'} is a {type(space).__name__}, which has no fixed array form. "
        "Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
    )


def map_leaves(fn: Callable[..., Space[Any]], first: Space[Any], *others: Any) -> Space[Any]:
    """The space with `fn` of these spaces' leaves in their place, its keys in the same order."""
    if isinstance(first, Dict):
        parts = [(key, map_leaves(fn, *(one[key] for one in (first, *others)))) for key in first]
        return Dict(parts)
    if isinstance(first, Tuple):
        return Tuple(map_leaves(fn, *parts) for parts in zip(first, *others, strict=True))
    return fn(first, *others)


def batched(space: Space[Any], axes: tuple[int, ...]) -> Space[Any]:
    """The space of values with these axes in front."""

    def batch_leaf(leaf: Any) -> Space[Any]:
        if isinstance(leaf, Discrete):  # Batched twice, Gymnasium would make it a Box.
            return MultiDiscrete(np.full(axes, leaf.n), leaf.dtype, start=np.full(axes, leaf.start))
        return functools.reduce(batch_space, reversed(axes), leaf)

    return batch_space(space, axes[0]) if len(axes) == 1 else map_leaves(batch_leaf, space)


def _check_container(space: Space[Any], value: object, path: str) -> None:
    if isinstance(space, Dict):
        wanted = f"a dict with keys {list(space.spaces)}"
        fits = isinstance(value, Mapping) and set(value) == set(space.spaces)
    elif isinstance(space, Tuple):
        wanted = f"a tuple of {len(space)}"
        fits = isinstance(value, tuple | list) and len(value) == len(space)
    else:
        return
    if not fits:
        found = "an array" if hasattr(value, "shape") else f"a {type(value).__name__}"
        if isinstance(value, Mapping):
            found += f" with keys {list(value)}"
        elif isinstance(value, tuple | list):
            found += f" of {len(value)}"
        raise UsageError(f"{path} is {found}, but its space needs {wanted}.")


def dtype_of(space: Space[Any]) -> np.dtype[Any]:
    """The dtype that JAX holds a leaf space's values in."""
    return np.dtype(jax.dtypes.canonicalize_dtype(space.dtype))


def layout(space: Space[Any], path: str = "") -> PyTree[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of one value."""
    return map_space(
        lambda _, leaf: jax.ShapeDtypeStruct(leaf.shape, dtype_of(leaf)), space, path=path
    )


def zeros(space: Space[Any], batch_shape: tuple[int, ...] = ()) -> PyTree[Array]:
    """Zeros laid out like the space's values."""
    return map_space(lambda _, leaf: jnp.zeros(batch_shape + leaf.shape, dtype_of(leaf)), space)


def leaves_of(space: Space[Any]) -> list[Any]:
    """The leaf spaces, in the order of a value's leaves."""
    return jax.tree.leaves(map_space(lambda _, leaf: leaf, space))


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """A leaf space's inclusive bounds, in JAX's dtype. One that is the same throughout is 0-d."""
    low: npt.ArrayLike
    high: npt.ArrayLike
    if isinstance(space, Box):
        low, high = space.low, space.high
    elif isinstance(space, MultiBinary):
        low, high = 0, 1
    else:
        low = space.start
        high = space.start + ((space.n if isinstance(space, Discrete) else space.nvec) - 1)
    dtype = dtype_of(space)

    def narrow(bound: npt.ArrayLike) -> np.ndarray:
        bound = np.asarray(bound)
        if dtype.kind in "iu" and bound.dtype != dtype:
            bound = np.clip(bound, np.iinfo(dtype).min, np.iinfo(dtype).max)
        if bound.size and (bound == bound.flat[0]).all():
            bound = bound.flat[0]
        with np.errstate(over="ignore"):
            return np.asarray(bound).astype(dtype)

    return narrow(low), narrow(high)


def inner_bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """`bounds`, but a float64 bound that has no exact form in JAX's dtype is rounded inwards."""
    low, high = bounds(space)
    if low.dtype.kind != "f" or low.dtype == space.dtype:
        return low, high
    inner_low = np.where(low < space.low, np.nextafter(low, high), low)
    return inner_low, np.where(high > space.high, np.nextafter(high, low), high)


def to_own_dtype(space: Any, values: np.ndarray) -> np.ndarray:
    """Values from JAX in a leaf space's own dtype. Those on a rounded bound go to the true one."""
    own = np.array(values, space.dtype)
    if own.dtype.kind != "f" or own.dtype == values.dtype:
        return own
    low, high = bounds(space)
    own = np.where((values >= low) & (values <= high), own.clip(space.low, space.high), own)
    exact = space.low, space.high
    for rounded, inner, true in zip((low, high), inner_bounds(space), exact, strict=True):
        own = np.where((values == inner) & (inner != rounded), true, own)
    return own


def within(x: jax.Array, low: np.ndarray, high: np.ndarray) -> jax.Array:
    """Compare `x` with bounds of any dtype, element by element, with no value wrapping round."""
    if x.dtype == bool:
        x = x.astype(jnp.uint8)
    possible: bool | np.ndarray = True
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = jnp.iinfo(x.dtype)
        if low.dtype.kind in "fb":
            return within(x.astype(float), low, high)
        possible = (low <= limits.max) & (high >= limits.min)
        low, high = (np.clip(bound, limits.min, limits.max) for bound in (low, high))
    with np.errstate(over="ignore"):
        least, most = (jnp.broadcast_to(np.asarray(b, x.dtype), x.shape) for b in (low, high))
    inside = (x >= least) & (x <= most)
    return inside if np.all(possible) else inside & jnp.broadcast_to(possible, x.shape)


def contains(space: Space[Any], x: PyTree[ArrayLike]) -> Bool[Array, ""]:
    """Whether `x` is in `space`. It works under `jit` and `vmap`.

    Args:
        space: a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those.
        x: one value. A wrong structure or shape gives false, and so does a float for a space of
            integers.

    Examples:
        >>> bool(contains(Discrete(3), 2)), bool(contains(Discrete(3), 2.0))
        (True, False)
    """
    layout(space)  # An unsupported space is an error, not a false.

    def leaf_contains(_: str, leaf: Space[Any], value: object) -> jax.Array:
        if not isinstance(value, jax.Array):
            exact = np.asarray(value)
            if exact.dtype.kind not in "biuf":
                return jnp.asarray(False)
            value = jnp.asarray(exact)
            if exact.dtype.kind in "iu" and (exact.astype(value.dtype) != exact).any():
                return jnp.asarray(False)
        is_fraction = jnp.issubdtype(value.dtype, jnp.inexact)
        if value.shape != leaf.shape or (is_fraction and dtype_of(leaf).kind != "f"):
            return jnp.asarray(False)
        return within(value, *bounds(leaf)).all()

    try:
        verdicts = map_space(leaf_contains, space, x)
    except UsageError:
        return jnp.asarray(False)
    return functools.reduce(jnp.logical_and, jax.tree.leaves(verdicts), jnp.asarray(True))


def sample(space: Space[Any], key: PRNGKeyArray) -> PyTree[Array]:
    """Draw from `space` with Gymnasium's distributions. It works under `jit` and `vmap`.

    Bounded values are uniform, half-bounded floats exponential, and unbounded floats normal.

    Args:
        space: a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those.
        key: one key. For many values, `vmap` over keys.

    Examples:
        >>> sample(Box(-1, 1, (3,)), jax.random.key(0)).shape
        (3,)
    """
    leaves, structure = flatten(map_space(lambda _, leaf: leaf, space))
    key = as_key(key)
    keys = [key] if len(leaves) == 1 else list(jax.random.split(key, len(leaves)))
    return structure.unflatten(map(_sample_leaf, leaves, keys))


def _sample_leaf(space: Any, key: jax.Array) -> jax.Array:
    draw = _sample_floats if dtype_of(space).kind == "f" else _sample_integers
    low, high = inner_bounds(space)
    return draw(key, space.shape, low, high).astype(dtype_of(space))


def _sample_integers(
    key: jax.Array, shape: tuple[int, ...], low: np.ndarray, high: np.ndarray
) -> jax.Array:
    word: Any = np.uint64 if low.dtype.itemsize == 8 else np.uint32
    with np.errstate(over="ignore"):
        spread = high.astype(word) - low.astype(word)
    if np.all(spread < 2**12):
        # The top word of bits * count, in halves. Its bias is under 1e-6, and it does not divide.
        count, half = spread.astype(np.uint32) + np.uint32(1), np.uint32(16)
        bits = threefry.bits(key, shape)
        offset = ((bits >> half) * count + ((bits & np.uint32(0xFFFF)) * count >> half)) >> half
    else:
        is_whole_range = spread == np.iinfo(word).max
        count = np.where(is_whole_range, 0, spread).astype(word) + word(1)
        part = jax.random.randint(key, shape, word(0), count, word)
        offset = jnp.where(is_whole_range, jax.random.bits(key, shape, word), part)
    return offset.astype(word) + low.astype(word)


def _sample_floats(
    key: jax.Array, shape: tuple[int, ...], low: np.ndarray, high: np.ndarray
) -> jax.Array:
    dtype = np.promote_types(low.dtype, np.float32)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    start, end = np.where(has_low, low, 0).astype(dtype), np.where(has_high, high, 0).astype(dtype)
    fraction = threefry.uniform(key, shape).astype(dtype)
    # Not start + (end - start) * fraction: the width of a very wide box overflows.
    value = start * (1 - fraction) + end * fraction
    if not (has_low.all() and has_high.all()):
        tail = -jnp.log1p(-fraction)
        normal = jax.random.normal(key, shape, dtype)
        unbounded = jnp.where(has_low, start + tail, jnp.where(has_high, end - tail, normal))
        value = jnp.where(has_low & has_high, value, unbounded)
    return jnp.clip(value, low.astype(dtype), high.astype(dtype))


def cover(each: Sequence[Space[Any]]) -> Space[Any]:
    """The smallest space that holds the values of all, padded with zeros."""

    def cover_leaves(*leaves: Any) -> Space[Any]:
        if all(leaf == leaves[0] for leaf in leaves):
            return leaves[0]
        lows, highs = _bounds_table(leaves)
        low, high = lows.min(axis=0), highs.max(axis=0)
        if all(isinstance(leaf, Discrete) for leaf in leaves):
            return Discrete(int(high - low + 1), start=int(low))
        return Box(np.asarray(low), np.asarray(high), dtype=lows.dtype)

    return map_leaves(cover_leaves, *each)


def stack(each: Sequence[Space[Any]], choice: np.ndarray) -> Space[Any]:
    """A space with the axes of `choice` in front, where each row has the bounds of one of these."""

    def stack_leaves(*leaves: Any) -> Space[Any]:
        low, high = (bound[choice] for bound in _bounds_table(leaves))
        if isinstance(leaves[0], Box):
            return Box(low, high, dtype=low.dtype)
        if isinstance(leaves[0], MultiBinary) and low.size:
            return MultiBinary(low.shape)
        return MultiDiscrete(high.astype(int) - low + 1, start=low)

    return map_leaves(stack_leaves, *each)


def widths(each: Sequence[Space[Any]]) -> np.ndarray | None:
    """If all are `Discrete`: for each, whether it has a j-th value."""
    sizes = [space.n for space in each if isinstance(space, Discrete)]
    return np.arange(max(sizes)) < np.asarray(sizes)[:, None] if len(sizes) == len(each) else None


def _bounds_table(leaves: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Low and high bounds with a row for each space, zero where it is padded."""
    shape = map(max, zip(*(leaf.shape for leaf in leaves), strict=True))
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*(leaf.dtype for leaf in leaves)))
    table = np.zeros((2, len(leaves), *shape), dtype)
    for row, leaf in enumerate(leaves):
        for side, bound in enumerate(bounds(leaf)):
            region: Any = (side, row, *map(slice, leaf.shape))
            table[region] = bound
    return table[0], table[1]
