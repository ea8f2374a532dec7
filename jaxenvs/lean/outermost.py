"""What a loop of small arrays can ask of XLA on a CPU, when no transformation is around it."""

import functools
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

OPTIONS = {
    # XLA shares a kernel out among threads when handing over still costs more than the work.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,  # Where the CPU has such vectors.
    "xla_cpu_copy_insertion_use_region_analysis": True,  # Fewer copies of the carry.
    # Kernels that reuse buffers run in turn, where others would be handed to another thread.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_LARGEST = 2**16  # Elements in one array. With twice as many, two cores break even.

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


@functools.cache
def options() -> dict[str, Any]:
    """Those of `OPTIONS` that this XLA has. They change only speed, and XLA retires some."""
    return {name: value for name, value in OPTIONS.items() if _is_known(name, value)}


def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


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
