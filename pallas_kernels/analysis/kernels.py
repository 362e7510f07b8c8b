"""One form for the ways of starting a TPU kernel, and for the operands of its copies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Eqn = Any  # As in `walker`, which imports this file.


def is_tensor_core_map(eqn: Eqn) -> bool:
    """Whether it is a `pl.kernel` or a `pl.core_map` that runs on a TPU's TensorCores, and nowhere else."""
    if eqn.primitive.name not in ("core_map", "mpmd_map"):
        return False
    meshes = eqn.params.get("meshes") or [eqn.params["mesh"]]
    return [type(mesh).__name__ for mesh in meshes] == ["TensorCoreMesh"]


def is_ref(aval: object) -> bool:
    """Whether it is a ref's type, and not a value's."""
    return hasattr(aval, "inner_aval")


def in_one_form(eqn: Eqn) -> Eqn:
    """The equation as the tools read it, whichever API and version of JAX made it."""
    if eqn.primitive.name == "run_scoped":
        return eqn.replace(params=eqn.params | {"jaxpr": _taking_constants(eqn.params["jaxpr"])})
    return _as_pallas_call(eqn) if is_tensor_core_map(eqn) else eqn


def _taking_constants(body: Any) -> Any:
    """A body that closes over its equation's operands, as one that takes them first."""
    return body.replace(constvars=[], invars=[*body.constvars, *body.invars]) if body.constvars else body


def _as_pallas_call(eqn: Eqn) -> Eqn:
    """The `pallas_call` that does the same: it has one grid step for each core, and leaves its operands where they are.

    It can run only if no operand is a ref, and the body takes no scalar as a value.
    """
    (mesh,) = eqn.params.get("meshes") or [eqn.params["mesh"]]
    (body,) = map(_taking_constants, eqn.params.get("jaxprs") or [eqn.params["jaxpr"]])

    outputs_start = len(eqn.invars)
    scratch_start = outputs_start + len(eqn.outvars)
    avals = [var.aval for var in body.invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals[:scratch_start]]
    specs = [pl.BlockSpec(memory_space=_space_of_operand(aval)) for aval in avals[:scratch_start]]
    compiler_params = eqn.params["compiler_params"] or pltpu.CompilerParams()
    call = pl.pallas_call(
        lambda *refs: None,
        shapes[outputs_start:],
        grid=tuple(mesh.shape.items()),  # type: ignore[arg-type]
        in_specs=specs[:outputs_start],
        out_specs=specs[outputs_start:],
        scratch_shapes=[pl.MemoryRef(aval.inner_aval, aval.memory_space) for aval in avals[scratch_start:]],
        compiler_params=compiler_params.replace(dimension_semantics=("parallel",)),
        name=eqn.params["name"] or body.debug_info.func_name,
    )
    empty = jax.make_jaxpr(call)(*shapes[:outputs_start]).eqns[-1]
    return eqn.replace(primitive=empty.primitive, params=empty.params | {"jaxpr": body})


def _space_of_operand(aval: Any) -> object:
    if not is_ref(aval):
        return pltpu.SMEM
    return aval.memory_space if isinstance(aval.memory_space, pltpu.MemorySpace) else pl.ANY


class Transformed(NamedTuple):
    """A ref, and the indexers, reshapes and bitcasts through which it is seen."""

    ref: Any
    transforms: tuple[Any, ...]


class Copy(NamedTuple):
    """The operands of a `dma_start` or a `dma_wait`. A wait is for `semaphore`, and for the bytes of `target`."""

    source: Transformed
    target: Transformed
    semaphore: Transformed
    source_semaphore: Transformed
    is_remote: bool


def copy_of(eqn: Eqn, args: Sequence[object]) -> Copy:
    """Sorts `args`, which stand for the equation's operands and must not be pytrees."""
    *refs, device_id = jax.tree.unflatten(eqn.params["tree"], args)
    source, target, semaphore, source_semaphore = map(_transformed, refs)
    return Copy(source, target, semaphore, source_semaphore, is_remote=device_id is not None)


def _transformed(ref: Any) -> Any:
    """None for a semaphore that the copy lacks."""
    if not hasattr(ref, "transforms"):
        return None if ref is None else Transformed(ref, ())
    inner = _transformed(ref.ref[0] if isinstance(ref.ref, tuple) else ref.ref)  # Of a choice of refs, the first.
    transforms = () if isinstance(ref.ref, tuple) else ref.transforms
    return Transformed(inner.ref, (*inner.transforms, *transforms))
