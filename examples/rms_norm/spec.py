"""RMS norm's entry in the registry."""

import math

from jax.typing import DTypeLike

from examples.rms_norm import api, oracle, reference, vjp
from examples.rms_norm.plan import RmsNormConfig, default_config
from pallas_kernels.core.signature import Argument, Kind, MeshKeyword, Signature
from pallas_kernels.core.spec import Draw, KernelSpec, Work, gain_control
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.pallas.tiling import nbytes


def _make(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    return {"x": draw(shape).astype(dtype), "scale": (1 + 0.1 * draw(shape[-1:])).astype(dtype)}


def _config(inputs: Keywords) -> RmsNormConfig:
    *leading, width = inputs["x"].shape
    return default_config(math.prod(leading), width)


def _minimum(inputs: Keywords, backward: bool) -> Work:
    x, scale = nbytes(inputs["x"]), nbytes(inputs["scale"])
    return Work(5 * x + 3 * scale if backward else 2 * x + scale)


SPECS = (
    KernelSpec(
        function=api.rms_norm,
        signature=Signature(
            arguments={
                "x": Argument(Kind.OPERAND, "*rows D", trained=True),
                "scale": Argument(Kind.OPERAND, "D", trained=True),
            },
            output_axes="*rows D",
            mesh_keywords={"row_axis": MeshKeyword(("rows",), "batch_axis", usual="data")},
        ),
        implementations=vjp.IMPLEMENTATIONS.keys(),
        reference=reference.rms_norm,
        oracle=oracle.rms_norm,
        axes=("rows", "D"),
        make=_make,
        small_shape=(37, 200),
        small_config=RmsNormConfig(rows=16),
        real_shapes=((8192, 4096), (32768, 1024)),
        config=_config,
        minimum=_minimum,
        controls=(gain_control(api.rms_norm),),
    ),
)
