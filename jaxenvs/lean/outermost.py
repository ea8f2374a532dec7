"""What a loop of small arrays can ask of XLA on a CPU, when no transformation is around it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state
from jaxtyping import PyTree

from jaxenvs.lean import primitives
from jaxenvs.numerics import jaxprs

OPTIONS = {
    # XLA shares a kernel out among threads when handing over still costs more than the work.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,  # Where the CPU has such vectors.
}
_LARGEST = 2**18  # Elements in one array.

_IN_ONE_KERNEL = primitives.PLAIN | {
    *(
        "cond",
        "while",
        "scan",
        "platform_index",
        "custom_jvp_call",
        "custom_vmap_call",
        "dynamic_slice",
    ),
}
_NEWEST_TESTED = (0, 12)  # The request is in XLA's own terms, which a later release may change.

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_outermost() -> bool:
    """Whether the caller is under no `jit`, `vmap`, `grad` or the like."""
    return get_opaque_trace_state() == _UNTRANSFORMED


def is_small(carry: PyTree, weights: PyTree, num_envs: int) -> bool:
    """Whether a loop that is about to be jitted is the outermost, on a CPU, with small arrays."""
    if jax.default_backend() != "cpu" or not is_outermost():
        return False
    sizes = [getattr(leaf, "size", 1) for leaf in jax.tree.leaves(carry)]
    shapes = (getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(weights))
    layers = [num_envs * min(shape[-2:]) for shape in shapes if len(shape) > 1]
    return max(sizes + layers) <= _LARGEST


def as_one_kernel(loop: Callable[..., Any], step: ClosedJaxpr) -> Callable[..., Any]:
    """`loop` as one function of machine code, as XLA compiles its own tiny loops, if it can be."""
    names = {equation.primitive.name for equation in jaxprs.within(step.jaxpr.eqns)}
    if not names <= _IN_ONE_KERNEL or jax.__version_info__[:2] > _NEWEST_TESTED:
        return loop
    request = {"xla_cpu_small_call": "true", "inlineable": "false"}
    return lambda *args: set_xla_metadata(jax.jit(loop)(*args), **request)
