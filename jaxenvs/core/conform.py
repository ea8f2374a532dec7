"""The one check that a value has the shape, and the kind of dtype, that its place needs."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import PyTree

from jaxenvs.core import spaces
from jaxenvs.core.errors import UsageError
from jaxenvs.core.trees import describe, is_traced


def as_array(value: object) -> Any:
    """`value` as a JAX array, or as a NumPy copy, which its caller cannot edit during the call.

    What is no array, such as a dict, has the dtype object.
    """
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value) if is_traced(value) else np.array(value)
    except (TypeError, ValueError):
        return np.empty((), object)


def real_number(
    name: str, value: Any, low: float, high: float = math.inf, *, may_be_traced: bool = False
) -> Any:
    """A finite scalar from `low` to `high`, as a float. A traced one is passed on unchecked."""
    array = as_array(value)
    is_scalar, is_concrete = array.shape == () and _kind(array.dtype) in "iuf", not is_traced(array)
    if is_scalar and not is_concrete and may_be_traced:
        return value
    if is_scalar and is_concrete and math.isfinite(array) and low <= float(array) <= high:
        return float(array)
    kind = "number" if may_be_traced else "plain number"
    wanted = f"from {low} to {high}" if math.isfinite(high) else f"of at least {low}"
    raise UsageError(f"{name} must be a {kind} {wanted}, not {value!r}.")


def checked(
    value: object,
    wanted: jax.ShapeDtypeStruct,
    path: str,
    *,
    owner: object = "its space",
    remedy: str = "",
    kinds: str = "",
) -> Any:
    """`value` as an array of the wanted shape, still in its own dtype.

    Args:
        value: what was given.
        wanted: its shape and dtype.
        path: the value's name, for the message.
        owner: what needs that shape and dtype, for the message.
        remedy: a sentence. By default, to reshape or to cast the value.
        kinds: NumPy's letters for the dtypes to accept. By default, any that a cast to the wanted
            one would not round to whole numbers.
    """
    array = as_array(value)
    kind = _kind(array.dtype)
    kinds = kinds or ("biuf" if _kind(wanted.dtype) == "f" else "biu")
    if array.shape == wanted.shape and kind in kinds:
        return array
    found, detail, fix = describe(array), "", "Cast it."
    if kind not in "biufc":
        found, fix = f"a {type(value).__name__}", "Pass one array."
    elif array.shape != wanted.shape:
        detail, fix = f": {path} has shape {array.shape}, not {wanted.shape}", "Reshape it."
    raise UsageError(
        f"{path} is {found}, but {owner} needs {describe(wanted)}{detail}. {remedy or fix}"
    )


def to_layout(tree: PyTree, like: PyTree, path: str, **wording: str) -> PyTree:
    """`tree` as JAX arrays in the dtypes of `like`, a tree of shapes and dtypes."""

    def cast(keys: Any, wanted: jax.ShapeDtypeStruct, value: object) -> jax.Array:
        array = checked(value, wanted, path + jax.tree_util.keystr(keys), **wording)
        return jnp.asarray(array).astype(wanted.dtype)

    return jax.tree.map_with_path(cast, like, tree)


def to_space(
    tree: PyTree, space: Space[Any], path: str, axes: tuple[int, ...] = (), remedy: str = ""
) -> PyTree:
    """Values of `space` with these leading axes, as JAX arrays in its dtypes.

    Integers that their dtype might not hold are left as they are, for `narrow_to_space`.
    """

    def cast(path: str, leaf: Any, value: object) -> jax.Array:
        dtype = spaces.dtype_of(leaf)
        array = checked(value, jax.ShapeDtypeStruct(axes + leaf.shape, dtype), path, remedy=remedy)
        if not _may_wrap(array.dtype, dtype):
            return _kept_inside(leaf, jnp.asarray(array).astype(dtype))
        if isinstance(array, jax.Array):
            return array
        return jnp.asarray(narrowed(array, dtype, path, "Give the space a wider dtype."))

    return spaces.map_space(cast, space, tree, path=path)


def _kept_inside(leaf: Any, values: jax.Array) -> jax.Array:
    """A value on a float64 bound that rounded outwards, as 0.1 does, moves just inside it."""
    if _kind(values.dtype) != "f" or values.dtype == leaf.dtype:
        return values
    for rounded, inner in zip(spaces.bounds(leaf), spaces.inner_bounds(leaf), strict=True):
        if (rounded != inner).any():
            outer, step = (
                np.broadcast_to(x, values.shape)
                for x in (
                    rounded,
                    np.subtract(inner, rounded, out=np.zeros_like(inner), where=rounded != inner),
                )
            )
            values = jnp.where(values == outer, values + step, values)
    return values


def narrow_to_space(tree: PyTree, space: Space[Any], axes: int = 0) -> tuple[PyTree, Any]:
    """Finish `to_space`. Also gives a bool for each row whose value changed; None if none can."""
    verdicts = []

    def cast(_: str, leaf: Any, value: jax.Array) -> jax.Array:
        dtype = spaces.dtype_of(leaf)
        if _may_wrap(value.dtype, dtype):
            limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = spaces.within(value, *map(np.asarray, limits))
            verdicts.append(~fits.all(axis=range(axes, value.ndim)))
        return value.astype(dtype)

    tree = spaces.map_space(cast, space, tree)
    return tree, functools.reduce(operator.or_, verdicts) if verdicts else None


def _may_wrap(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return _kind(source) in "iu" and _kind(target) in "biu" and not np.can_cast(source, target)


def narrowed(
    exact: np.ndarray, dtype: np.dtype[Any], path: str, remedy: str = "Turn on jax_enable_x64."
) -> np.ndarray:
    """`exact` as `dtype`, unless that would wrap an integer round or overflow a float."""
    with np.errstate(over="ignore"):
        narrow = exact.astype(dtype, copy=False)
    changed = np.isinf(narrow) != np.isinf(exact) if _kind(dtype) in "fc" else narrow != exact
    if changed.any():
        raise UsageError(
            f"{path} does not fit {dtype}: {exact[changed][0]} is too large for it. {remedy}"
        )
    return narrow


def _kind(dtype: Any) -> str:
    """NumPy's letter, which it lacks for bfloat16 and for keys."""
    if jnp.issubdtype(dtype, jnp.floating):
        return "f"
    return dtype.kind if isinstance(dtype, np.dtype) else "O"
