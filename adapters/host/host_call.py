"""A callback as one JAX primitive, so that each transformation works on it or says why not."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jaxenvs.core.errors import UsageError

_UNDER_VMAP = (
    "A host batch cannot run under an outer jax.vmap: its envs have one live state, which cannot "
    "be copied. Pass runs= to make_vec, with the size of the one vmap, or use a native env."
)
_ON_EACH_DEVICE = (
    "A host batch cannot run under jax.shard_map or jax.pmap: every device would step the same "
    "envs. Step it outside, and shard the time steps, or use a native env."
)
_EXPORTED = (
    "A host batch cannot go through jax.export: its envs are Python objects of this process. "
    "Export the policy alone, or use a native env."
)

_host_call = Primitive("host_call")
_host_call.multiple_results = True


def host_call(fn: Callable[..., list[jax.Array]], *inputs: jax.Array) -> list[jax.Array]:
    """`fn(*inputs)`, where `fn` calls back to the host. No gradient flows through it."""
    mesh = jax.sharding.get_abstract_mesh()
    if any(mesh.shape[axis] > 1 for axis in mesh.manual_axes):
        raise UsageError(_ON_EACH_DEVICE)
    inputs = jax.lax.stop_gradient(inputs)
    return _host_call.bind(*inputs, call=jax.make_jaxpr(fn)(*inputs))


@_host_call.def_impl
def _run(*inputs: jax.Array, call: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(call)(*inputs)


@_host_call.def_effectful_abstract_eval
def _describe(*_: Any, call: ClosedJaxpr) -> tuple[Any, Any]:
    # `checkpoint` and `custom_vjp` refuse a callback's own effect. They accept that of a debug
    # callback, and `checkpoint` then keeps the results rather than step the envs again.
    return call.out_avals, jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _lower(context: mlir.LoweringRuleContext, *inputs: Any, call: ClosedJaxpr) -> Any:
    if context.module_context.lowering_parameters.for_export:
        raise UsageError(_EXPORTED)
    return mlir.lower_fun(jaxpr_as_fun(call))(context, *inputs)


def _refuse_vmap(*_: Any, call: ClosedJaxpr) -> NoReturn:
    raise UsageError(_UNDER_VMAP)


mlir.register_lowering(_host_call, _lower, cacheable=False)  # On a TPU each has its own channel.
batching.primitive_batchers[_host_call] = _refuse_vmap
