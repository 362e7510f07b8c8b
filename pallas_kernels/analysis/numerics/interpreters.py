"""Runs a TPU kernel in whichever of JAX's two interpreters can take it.

The fast one lacks cores, copies of varying size, and results that vary over a mesh. The faithful one lacks refs that
are reshaped or bitcast. A kernel that needs both is rewritten for the fast one.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core

from pallas_kernels.analysis import kernels, private, walker
from pallas_kernels.analysis.walker import Eqn


def interpreted(kernel: Eqn) -> Eqn:
    """The same `pallas_call` or `pl.kernel`, for this machine."""
    inside = list(walker.equations_inside(kernel))
    is_varying = any(x.aval.manual_axis_type.varying for x in kernel.outvars)
    if not (is_varying or kernels.is_tensor_core_map(kernel) or any(map(_is_copy_of_varying_size, inside))):
        return _changed(kernel, interpret=True)

    kernel = _as_pallas_call(kernel)
    if kernel.primitive.name == "pallas_call" and not is_varying and any(map(_views_a_ref, inside)):
        return for_the_fast_one(kernel)

    # The faithful one works by ordered callbacks, which the enclosing jaxprs must declare.
    callbacks = jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects
    return _changed(kernel, interpret=pltpu.InterpretParams()).replace(effects={*kernel.effects, *callbacks})


def for_the_fast_one(kernel: Eqn) -> Eqn:
    """A `pallas_call`, rewritten without what the fast interpreter lacks."""
    core_axes = kernel.params["grid_mapping"].grid_names or ()
    body = kernel.params["jaxpr"]
    if core_axes or any(map(_is_copy_of_varying_size, walker.equations(body))):
        body = walker.rewrite(body, functools.partial(_for_fast_interpreter, core_axes=core_axes))
    return _changed(kernel, interpret=True, jaxpr=body, mesh=None)


def unplaced(constraint: Eqn) -> Eqn:
    """What stands in for `with_memory_space_constraint`. The interpreters refuse an operand whose type says SMEM."""
    return constraint.replace(primitive=lax.copy_p, params={}, outvars=[core.Var(constraint.invars[0].aval)])


def _changed(eqn: Eqn, **params: object) -> Eqn:
    return eqn.replace(params=eqn.params | params)


def _as_pallas_call(kernel: Eqn) -> Eqn:
    """A `pl.kernel` of arrays as a `pallas_call`, whose blocks say where the `unplaced` operands are."""
    if kernel.primitive.name != "mpmd_map" or any(kernels.is_ref(var.aval) for var in kernel.invars):
        return kernel
    (mesh,) = kernel.params["meshes"]
    aliases = tuple(kernel.params["input_output_aliases"].items())
    return _changed(kernels.in_one_form(kernel), mesh=mesh, input_output_aliases=aliases)


def _transforms(eqn: Eqn) -> Sequence[Any]:
    """Those through which a load, a store or a copy sees its refs."""
    if eqn.primitive.name == "dma_start":
        copy = kernels.copy_of(eqn, eqn.invars)
        return copy.source.transforms + copy.target.transforms
    if eqn.primitive.name in ("get", "swap", "addupdate"):
        tree = eqn.params["tree"]
        return jax.tree.unflatten(tree, eqn.invars[len(eqn.invars) - tree.num_leaves :])
    return ()


def _views_a_ref(eqn: Eqn) -> bool:
    return any(not hasattr(transform, "indices") for transform in _transforms(eqn))


def _is_copy_of_varying_size(eqn: Eqn) -> bool:
    return any(map(_has_varying_slice, _transforms(eqn)))


def _has_varying_slice(transform: object) -> bool:
    return any(map(_varies, getattr(transform, "indices", ())))


def _varies(index: object) -> bool:
    return isinstance(index, pl.Slice) and index.is_dynamic_size


# The rewriting. Each copy is done as it starts, and the cores run one after the other.


def _for_fast_interpreter(eqn: Eqn, core_axes: Sequence[object]) -> Eqn:
    name = eqn.primitive.name
    if name == "axis_index" and eqn.params["axis_name"] in core_axes:
        axis = core_axes.index(eqn.params["axis_name"])
        return eqn.replace(primitive=private.program_id_primitive(), params={"axis": axis}, effects=set())
    if name not in ("dma_start", "dma_wait") or kernels.copy_of(eqn, eqn.invars).is_remote:
        return eqn

    if name == "dma_wait":
        return _calling(lambda: None, [], eqn)
    # A function takes each ref once, and this one needs no semaphore.
    variables = [var for var in eqn.invars if not isinstance(var, core.Literal)]
    operands = [var for var in dict.fromkeys(variables) if not _is_semaphore(var.aval)]

    def copy(*values: Any) -> None:
        known = dict(zip(operands, values, strict=True))
        args = [var.val if isinstance(var, core.Literal) else known.get(var, var) for var in eqn.invars]
        source, target, *_ = jax.tree.unflatten(eqn.params["tree"], args)
        _copy(source, target)

    return _calling(copy, operands, eqn)


def _is_semaphore(aval: walker.Aval) -> bool:
    return kernels.is_ref(aval) and aval.memory_space == pltpu.SEMAPHORE


def _calling(function: Callable[..., None], operands: list[walker.Var], eqn: Eqn) -> Eqn:
    """A call of `function` in the place of `eqn`. It is a `cond`, since a `jit` cannot take scoped refs with others."""
    branch = jax.make_jaxpr(function)(*(var.aval for var in operands))
    first = core.Literal(np.int32(0), jax.core.ShapedArray((), np.int32))
    return eqn.replace(primitive=lax.cond_p, params={"branches": (branch,)}, invars=[first, *operands])


def _copy(source: Any, target: Any) -> None:
    """An axis of varying size is copied one index at a time."""
    size = next((size for size in source.shape if not isinstance(size, int)), None)
    if size is None:
        target[...] = source[...]
    else:
        pl.loop(0, size)(lambda index: _copy(_narrowed(source, index), _narrowed(target, index)))


def _narrowed(ref: Any, index: jax.Array) -> Any:
    """The ref with its first slice of varying size cut down to one index."""
    *earlier, last = ref.transforms
    if any(map(_has_varying_slice, earlier)):
        raise ValueError("fn: expected no slice of a slice of varying size in a kernel that reshapes or bitcasts refs")
    indices = list(last.indices)
    axis = list(map(_varies, indices)).index(True)
    indices[axis] = pl.ds(indices[axis].start + index * indices[axis].stride, 1)
    return dataclasses.replace(ref, transforms=(*earlier, dataclasses.replace(last, indices=tuple(indices))))
