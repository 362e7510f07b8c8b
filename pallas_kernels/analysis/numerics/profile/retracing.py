"""Runs a jaxpr as ordinary JAX code on one device, as it is or in float64. Each equation keeps its line.

A kernel becomes the loop that the fast interpreter runs, and a `shard_map` becomes a `vmap` over its mesh axes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.analysis import primitives, private, walker
from pallas_kernels.analysis.evaluator import Evaluator, on_one_device
from pallas_kernels.analysis.numerics import interpreters, substitutes
from pallas_kernels.analysis.walker import Aval, Eqn, Jaxpr
from pallas_kernels.core.meshes import axis_names

PASSED_ON = primitives.ANNOTATIONS | primitives.names(
    "multiple_of optimization_barrier reshard with_memory_space_constraint"
)
_NEEDS_ITS_DTYPES = primitives.names("bitcast bitcast_convert_type nextafter random_gamma rng_uniform")


def _permuted(x: jax.Array, axis_name: Any, perm: Sequence[tuple[int, int]]) -> jax.Array:
    """`ppermute`, in which a device that gets nothing has zeros."""
    source = np.full(lax.axis_size(axis_name), -1)
    for sender, receiver in perm:
        source[receiver] = sender
    own = jnp.asarray(source)[lax.axis_index(axis_name)]
    return jnp.where(own >= 0, lax.all_gather(x, axis_name)[own], jnp.zeros_like(x))


_UNDER_VMAP: dict[str, Callable[..., jax.Array]] = {  # The collectives that `vmap` lacks.
    "ppermute": _permuted,
    "psum_invariant": lambda x, axes, **_: lax.psum(x, axes),
    "all_gather_invariant": lambda x, axis_name, all_gather_dimension, tiled, **_: lax.all_gather(
        x, axis_name, axis=all_gather_dimension, tiled=tiled
    ),
}


def wide(dtype: DTypeLike) -> DTypeLike:
    """The dtype of a value's shadow."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.complex128
    return np.float64 if jnp.issubdtype(dtype, jnp.floating) else dtype


def widened(x: Any) -> Any:
    return x if x.dtype == wide(x.dtype) else x.astype(wide(x.dtype))


def on_the_chip(eqn: Eqn, args: Sequence[ArrayLike], on: str) -> Sequence[Any]:
    """The results of an equation that holds no program, as `emulate` computes them."""
    if eqn.primitive.name in PASSED_ON:
        return args
    return walker.bind(substitutes.substitute(on_one_device(eqn), on), args)


def in_float64(eqn: Eqn, args: Sequence[Any]) -> Sequence[Any]:
    """The same for the shadow."""
    name = eqn.primitive.name
    if name in PASSED_ON or name == "reduce_precision":
        return args
    eqn = on_one_device(eqn)
    if name in _NEEDS_ITS_DTYPES or primitives.is_foreign(name):
        args = [
            x.astype(var.aval.dtype) if primitives.is_float(var) else x for var, x in zip(eqn.invars, args, strict=True)
        ]
        return list(map(widened, walker.bind(eqn, args)))

    changes: dict[str, object] = {}
    for key, param in eqn.params.items():
        if key in ("dtype", "new_dtype", "preferred_element_type") and param is not None:
            changes[key] = np.dtype(wide(param)) if jnp.issubdtype(param, jnp.inexact) else param
        elif key == "precision":
            changes[key] = (lax.Precision.HIGHEST,) * 2
        elif any(isinstance(x, Jaxpr) for x in jax.tree.leaves(param)):  # How a scatter or a reduction combines, say.
            changes[key] = jax.tree.map(_jaxpr_in_float64, param)
    return list(map(widened, walker.bind(eqn, args, **changes)))


@functools.lru_cache(maxsize=256)
def _jaxpr_in_float64(jaxpr: Jaxpr) -> Jaxpr:
    shapes = [_shape(var.aval, wide) for var in walker.inputs(jaxpr)]
    closed = jax.make_jaxpr(lambda *args: Retracer(None).walk(jaxpr, args))(*shapes)
    return closed if isinstance(jaxpr, core.ClosedJaxpr) else closed.jaxpr


def _shape(aval: Aval, dtype_of: Callable[[DTypeLike], DTypeLike] = lambda x: x) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, dtype_of(aval.dtype))


def as_plain_jaxpr(eqn: Eqn, on: str) -> Jaxpr:
    """A kernel, a `shard_map` or a batched `while`, as a function that has none of them. Nothing is rounded yet."""
    retracer = Retracer(on, rounds=False)
    return jax.make_jaxpr(lambda *args: retracer.run(eqn, list(args)))(*(_shape(var.aval) for var in eqn.invars))


class Retracer(Evaluator):
    """Runs equations as a chip would, or in float64.

    Args:
      on: the chip; or None for float64.
      rounds: False leaves the equations as they are.
    """

    def __init__(self, on: str | None, rounds: bool = True) -> None:
        self._on = on
        self._rounds = rounds

    def constant(self, value: ArrayLike) -> Any:
        array = value if isinstance(value, jax.Array) else np.asarray(value, jax.typeof(value).dtype)
        return array if self._on else widened(array)

    def _dispatch(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        info = eqn.source_info
        with source_info_util.user_context(info.traceback, name_stack=info.name_stack):
            if (inner := walker.called(eqn)) is not None:  # Its lines go on with those of the equation around it.
                return jax.jit(functools.partial(self.walk, inner))(args)
            return super()._dispatch(eqn, args)

    def primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in _UNDER_VMAP:
            return [_UNDER_VMAP[name](x, **eqn.params) for x in args]
        if self._on is None:
            return in_float64(eqn, args)
        if self._rounds or name in PASSED_ON:
            return on_the_chip(eqn, args, self._on)
        return walker.bind(on_one_device(eqn), args)

    def on_cond(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        which, *operands = args
        return lax.switch(
            which, [functools.partial(self.walk, x) for x in walker.branches(eqn, self._on or "")], operands
        )

    def on_pallas_call(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        kernel = interpreters.for_the_fast_one(eqn)
        shapes = [_shape(var.aval) for var in eqn.invars]
        with jax.enable_x64(False):
            plain = jax.make_jaxpr(functools.partial(private.in_the_fast_interpreter, kernel))(*shapes)
        return self.walk(private.expanded(plain), args)

    def on_shard_map(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        manual = eqn.params.get("newly_manual_axes") or eqn.params.get("manual_axes")
        sizes = {axis: size for axis, size in eqn.params["mesh"].shape.items() if axis in manual}
        run = functools.partial(self.walk, eqn.params["jaxpr"])
        for axis, size in reversed(sizes.items()):
            run = jax.vmap(run, axis_name=axis, axis_size=size)  # type: ignore[assignment]
        shards = run([_shards(x, spec, sizes) for x, spec in zip(args, eqn.params["in_specs"], strict=True)])
        return [_whole(x, spec, sizes) for x, spec in zip(shards, eqn.params["out_specs"], strict=True)]


def _splitting(spec: jax.P, ndim: int, sizes: dict[str, int]) -> list[tuple[str, ...]]:
    named = [*spec.partitions, *[None] * ndim][:ndim]
    return [tuple(axis for axis in axis_names(x) if axis in sizes) for x in named]


def _shards(x: jax.Array, spec: jax.P, sizes: dict[str, int]) -> jax.Array:
    """With a leading axis for each mesh axis."""
    x = jnp.asarray(x)
    shape: list[int] = []
    labels: list[str | int] = []
    for dimension, axes in enumerate(_splitting(spec, x.ndim, sizes)):
        shape += [*(sizes[axis] for axis in axes), x.shape[dimension] // math.prod(sizes[axis] for axis in axes)]
        labels += [*axes, dimension]
    order = [*sizes, *range(x.ndim)]
    present = [label for label in order if label in labels]
    arranged = x.reshape(shape).transpose([labels.index(label) for label in present])
    whole = (*sizes.values(), *arranged.shape[arranged.ndim - x.ndim :])
    return lax.broadcast_in_dim(arranged, whole, [order.index(label) for label in present])


def _whole(shards: jax.Array, spec: jax.P, sizes: dict[str, int]) -> jax.Array:
    """The inverse of `_shards`. Of copies it takes the first."""
    local = shards.shape[len(sizes) :]
    splitting = _splitting(spec, len(local), sizes)
    used = [axis for axis in sizes if any(axis in axes for axes in splitting)]
    kept = shards[tuple(slice(None) if axis in used else 0 for axis in sizes)]
    labels = [*used, *range(len(local))]
    order = [labels.index(label) for dimension, axes in enumerate(splitting) for label in (*axes, dimension)]
    shape = [size * math.prod(sizes[axis] for axis in axes) for size, axes in zip(local, splitting, strict=True)]
    return kept.transpose(order).reshape(shape)
