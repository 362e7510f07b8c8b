"""Lowers one kernel by itself, and prints it in the format that jaxlib 0.8.1 reads."""

import base64
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.mosaic.dialects import tpu
from jax.extend import source_info_util
from jax.extend.mlir import ir, passmanager
from jax.interpreters import mlir
from jax.sharding import AbstractMesh
from jaxtyping import PyTree

from pallas_kernels.analysis import disguise, walker
from pallas_kernels.analysis.walker import Eqn, EqnPath
from pallas_kernels.core import chips

_FORMAT_VERSION = 9  # Of Mosaic's serialised form: the newest that jaxlib 0.8.1 knows.
_DOWNGRADE = f"mosaic-serde{{serialize=false}}, mosaic-serde{{serialize=true target-version={_FORMAT_VERSION}}}"


class Module(NamedTuple):
    """A kernel in Mosaic's own language.

    Attributes:
      text: the MLIR, in which each equation's operations stand in a scope that is named by its number.
      equations: the kernel's equations, by those numbers.
    """

    text: str
    equations: Sequence[Eqn]

    def path(self, origin: str) -> EqnPath:
        """The equations that an origin such as "3/17" numbers."""
        return tuple(self.equations[int(number)] for number in origin.split("/") if number)


def module(kernel: EqnPath, on: str) -> Module:
    """The kernel that ends this path. Raises if it does not lower, or cannot be said in the old format."""
    *enclosing, call = kernel
    equations: list[Eqn] = []

    def numbered(eqn: Eqn) -> Eqn:
        """MLIR's own locations will not do: Pallas lowers equal equations once, and gives all the first one's line."""
        scope = source_info_util.new_name_stack(str(len(equations)))
        equations.append(eqn)
        return eqn.replace(source_info=eqn.source_info.replace(name_stack=scope))

    mesh = next((eqn.params["mesh"] for eqn in enclosing if eqn.primitive.name == "shard_map"), None)
    exported = _export(_rewritten(call, numbered), mesh.abstract_mesh if mesh else None, on)
    return Module(_in_the_old_format(exported), equations)


def _rewritten(call: Eqn, change: Callable[[Eqn], Eqn]) -> Eqn:
    """The kernel with every equation of its body changed. `pl.kernel` has a body for each kind of core."""
    bodies = {name: call.params[name] for name in ("jaxpr", "jaxprs") if name in call.params}
    return call.replace(params=call.params | jax.tree.map(lambda body: walker.rewrite(body, change), bodies))


def _export(call: Eqn, mesh: AbstractMesh | None, on: str) -> jax.export.Exported:
    """Unlike ordinary lowering, exporting keeps to the operations that older compilers know."""
    avals = [x.aval for x in call.invars]
    are_refs = [isinstance(aval, jax.ref.AbstractRef) for aval in avals]

    def alone(*arrays: jax.Array) -> PyTree:
        operands: list[Any] = [jax.new_ref(x) if is_ref else x for x, is_ref in zip(arrays, are_refs, strict=True)]
        outputs = walker.bind(call, operands, interpret=False)
        return outputs, [x[...] for x, is_ref in zip(operands, are_refs, strict=True) if is_ref]

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    # The kernel's types remember the mesh that it was traced under. That may be of CPUs, which then need the disguise.
    with jax.set_mesh(None), chips.targeting(on), disguise.as_chip(on):
        if mesh is None:
            return jax.export.export(jax.jit(alone), platforms=["tpu"])(*shapes)
        with jax.sharding.use_abstract_mesh(mesh):
            on_each_device = jax.shard_map(alone, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
            return jax.export.export(jax.jit(on_each_device), platforms=["tpu"])(*shapes)


def _in_the_old_format(exported: jax.export.Exported) -> str:
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # Serialised operations have a prefix that no dialect owns.
        kernel = ir.Module.parse(_serialised_kernel(exported.mlir_module(serialized=False)))
        passmanager.PassManager.parse(f"builtin.module({_DOWNGRADE})").run(kernel.operation)
        return str(kernel.operation.get_asm(print_generic_op_form=True))


def _serialised_kernel(program: ir.Module) -> bytes:
    configs = []

    def visit(op: Any) -> ir.WalkResult:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == "tpu_custom_call":
            configs.append(json.loads(op.attributes["backend_config"].value))
        return ir.WalkResult.ADVANCE

    program.operation.walk(visit)
    (config,) = configs
    if "SPARSECORE" in config.get("device_type", ""):
        raise NotImplementedError("a SparseCore has other passes")
    return base64.b64decode(config["custom_call_config"]["body"])
