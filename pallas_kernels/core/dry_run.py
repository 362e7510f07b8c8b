"""Checks a call before it is split, so that a mistake gets the error that it would get on one device."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import PyTree

from pallas_kernels.core import calls, partition
from pallas_kernels.core.signature import Kind, Signature
from pallas_kernels.core.types import Keywords


def check(function: Callable[..., PyTree], signature: Signature, given: Keywords) -> None:
    """Traces an op's body on the whole arrays' shapes. It takes the values of integers that are known."""
    kinds = {name: x.kind for name, x in signature.arguments.items()}
    known = {name: x for name, x in given.items() if kinds.get(name) == Kind.INTEGERS and _is_known(x)}
    # Scalars are checked later, since each new value would need a new trace. "xla" has no limits on a device's share.
    rest = {name: x for name, x in given.items() if name not in known and kinds.get(name) != Kind.SCALAR}
    call, arrays = calls.bind(function, partition.as_arrays(signature, rest) | {"implementation": "xla"})
    shapes = jax.tree.map(_unsharded, arrays)
    if known or not _is_hashable(call):
        jax.eval_shape(lambda arrays: call(arrays | known), shapes)
    else:
        _cached.eval_shape(call, shapes)


@functools.partial(jax.jit, static_argnums=0)
def _cached(call: calls.BoundFunction, arrays: Keywords) -> PyTree:
    return call(arrays)


def _is_known(integers: PyTree) -> bool:
    arrays = [x for x in jax.tree.leaves(integers) if isinstance(x, jax.Array)]
    return integers is not None and all(not isinstance(x, jax.core.Tracer) and x.is_fully_addressable for x in arrays)


def _is_hashable(call: calls.BoundFunction) -> bool:
    try:
        hash(call)
    except TypeError:  # The op will say which argument is wrong.
        return False
    return True


def _unsharded(x: jax.Array) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    sharding = aval.sharding.update(spec=jax.P()) if aval.sharding.mesh.manual_axes else None
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type)
