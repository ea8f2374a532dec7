"""A program as one JAX primitive, which is compiled for the platform that it is lowered on."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxenvs.fused.emit import Runs, count_threads, emit
from jaxenvs.fused.launch import cpu, cuda
from jaxenvs.fused.program import Program
from jaxenvs.fused.scalarise.refusals import Refusal, Site

_LAUNCHERS = {"cpu": cpu, "cuda": cuda, "gpu": cuda}

_kernel = Primitive("fused_kernel")
_kernel.multiple_results = True


def run_program(
    program: Program, inputs: Sequence[jax.Array], like: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """The program's outputs. Keys go in and come out as their words."""
    return _kernel.bind(*inputs, program=program, like=tuple(like), runs=())


def _shapes(like: Sequence[Any], runs: Sequence[Runs]) -> list[Any]:
    counts = [axis.size for axis in runs]
    return [jax.core.ShapedArray((*counts, *one.shape), one.dtype) for one in like]


def _run(platform: str, *inputs: jax.Array, program: Program, like: Any, runs: Any) -> Any:
    from jax.experimental.buffer_callback import buffer_callback  # JAX plans to replace it.

    if platform not in _LAUNCHERS:
        raise Refusal.at(Site(f"on {platform}"), "kernels are for NVIDIA's GPUs and for CPUs")
    shapes = _shapes(like, runs)
    if not any(math.prod(one.shape) for one in shapes):
        return [jnp.zeros(one.shape, one.dtype) for one in shapes]
    run = _LAUNCHERS[platform].launcher(emit(program, runs), count_threads(program, runs))

    def callback(context: Any, outputs: list[Any], *inputs: Any) -> None:
        run(context, (*inputs, *outputs))

    return buffer_callback(callback, shapes)(*inputs)


def _lower(context: mlir.LoweringRuleContext, *inputs: Any, **params: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:
        raise Refusal.at(Site("under jax.export"), "this process compiles and launches the kernel")
    (platform,) = context.module_context.platforms
    return mlir.lower_fun(lambda *args: _run(platform, *args, **params))(context, *inputs)


def _vmap(inputs: Sequence[jax.Array], axes: Sequence[Any], *, runs: Any, **params: Any) -> Any:
    """More threads, in the same one launch. What the runs share is not copied."""
    has_axis = tuple(axis is not None for axis in axes)
    pairs = zip(inputs, axes, strict=True)
    inputs = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    runs = Runs(len(inputs[has_axis.index(True)]), has_axis), *runs
    outputs = _kernel.bind(*inputs, runs=runs, **params)
    return outputs, [0] * len(outputs)


def _refuse_gradient(*_: Any, **__: Any) -> NoReturn:
    remedy = "Pass the weights and the start through jax.lax.stop_gradient before the call"
    raise Refusal.at(Site("under a gradient"), "a kernel has no derivative", remedy)


_kernel.def_impl(lambda *inputs, **params: _run(jax.default_backend(), *inputs, **params))
_kernel.def_abstract_eval(lambda *_, program, like, runs: _shapes(like, runs))
mlir.register_lowering(_kernel, _lower, cacheable=False)
batching.primitive_batchers[_kernel] = _vmap
ad.primitive_jvps[_kernel] = _refuse_gradient
