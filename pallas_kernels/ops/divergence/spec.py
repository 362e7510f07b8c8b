"""The divergences' entries in the registry."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.core import backend
from pallas_kernels.core.op import AnyOp
from pallas_kernels.core.precision import BF16
from pallas_kernels.core.signature import FLAG, SCALAR, STATIC, Argument, Kind, Signature
from pallas_kernels.core.spec import Control, Draw, KernelSpec, Work, gain_control
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.common import sharded_loss
from pallas_kernels.ops.common.reductions import REDUCTIONS, TORCH_REDUCTIONS
from pallas_kernels.ops.divergence import api, data, oracle, reference
from pallas_kernels.ops.divergence.config import DivergenceConfig
from pallas_kernels.ops.divergence.implementations import IMPLEMENTATIONS
from pallas_kernels.pallas.tiling import nbytes


def _logits(draw: Draw, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """The first rows have nearly converged and the last are far apart, so both forms of each term are used."""
    student = 2 * draw(shape)
    distance = np.geomspace(0.01, 4, shape[0], dtype=np.float32)[:, None]
    return student, student + distance * draw(shape)


def _make_probabilities(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    student, teacher = _logits(draw, shape)
    return {
        "log_predictions": jax.nn.log_softmax(student).astype(dtype),
        "targets": jax.nn.softmax(teacher).astype(dtype),
    }


def _make_logits(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    student, teacher = _logits(draw, shape)
    return {
        "student_logits": student.astype(dtype),
        "teacher_logits": teacher.astype(dtype),
        "temperature": np.float32(2),
    }


def _unpinned_reference(log_predictions: jax.Array, targets: jax.Array, **_: object) -> jax.Array:
    """Exact on a CPU. An accelerator rounds the operands of its dot."""
    with jax.default_matmul_precision(None):
        return jnp.einsum("rc,rc->r", targets, jnp.log(targets) - log_predictions)


def _controls(op: AnyOp, teacher: str) -> tuple[Control, ...]:
    def forced_to_bf16(**inputs: object) -> jax.Array:
        return op(**inputs | {"policy": BF16})

    def bf16_output(**inputs: object) -> jax.Array:
        return op(**inputs).astype(jnp.bfloat16)

    def frozen_teacher(**inputs: object) -> jax.Array:
        return op(**inputs | {teacher: lax.stop_gradient(inputs[teacher])})

    return (
        Control("forced to bf16", forced_to_bf16),
        Control("wrong output dtype", bf16_output, fails="dtype"),
        Control("no target gradient", frozen_teacher),
        gain_control(op),
    )


def _spec(
    op: AnyOp, student: str, teacher: str, options: Mapping[str, Argument], controls: tuple[Control, ...], **fields: Any
) -> KernelSpec:
    of_logits = op is not api.kl_div

    def minimum(inputs: Keywords, backward: bool) -> Work:
        """Read both. For the gradient, write it and read again what it depends on: kl_div's is just −targets."""
        both = nbytes(inputs[student], inputs[teacher])
        read_again = both if of_logits else nbytes(inputs[teacher])
        return Work(both + read_again + nbytes(inputs[student]) if backward else both)

    def config(inputs: Keywords) -> DivergenceConfig:
        chosen = backend.resolve("auto")
        default_config = IMPLEMENTATIONS[chosen.implementation].default_config
        return default_config((inputs[student], inputs[teacher]), chosen.chip, op is api.jsd)

    arguments = {
        student: Argument(Kind.OPERAND, "*rows classes", trained=True),
        teacher: Argument(Kind.OPERAND, "*rows classes"),
        **options,
        "where": Argument(Kind.MASK, "*rows"),
        "reduction": STATIC,
    }
    reductions = REDUCTIONS if of_logits else (*REDUCTIONS, *TORCH_REDUCTIONS)
    return KernelSpec(
        function=op,
        signature=Signature(arguments, "*rows", sharded_loss.mesh_keywords("rows")),
        implementations=IMPLEMENTATIONS.keys(),
        gpu_library="Mosaic GPU",
        axes=("rows", "classes"),
        small_shape=(20, 2500),
        small_config=DivergenceConfig(rows=8, classes=2560, backward_rows=8, backward_classes=1024),
        real_shapes=((1024, 4096), (2048, 32000), (4096, 50257), (1024, 262144)),
        config=config,
        minimum=minimum,
        controls=(*controls, *_controls(op, teacher)),
        on_mesh=functools.partial(sharded_loss.on_mesh, op, choices=reductions),
        is_loss=True,
        **fields,
    )


def _logits_spec(
    op: AnyOp, options: Mapping[str, Argument], plain: Callable[..., jax.Array], exact: Callable[..., np.ndarray]
) -> KernelSpec:
    return _spec(
        op,
        "student_logits",
        "teacher_logits",
        options,
        controls=(),
        reference=plain,
        oracle=exact,
        make=_make_logits,
        check_data=data.check_logits,
    )


SPECS = (
    _spec(
        api.kl_div,
        "log_predictions",
        "targets",
        {"log_target": FLAG},
        controls=(Control("unpinned f32 reference", _unpinned_reference, emulate="h100"),),
        reference=reference.kl_div,
        oracle=oracle.kl_div,
        make=_make_probabilities,
        check_data=data.check_probabilities,
    ),
    _logits_spec(
        api.kl_div_with_logits,
        {"temperature": SCALAR, "reverse": FLAG},
        reference.kl_div_with_logits,
        oracle.kl_div_with_logits,
    ),
    _logits_spec(api.jsd, {"beta": STATIC, "temperature": SCALAR}, reference.jsd, oracle.jsd),
)
