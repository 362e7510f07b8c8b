"""The public divergences: checks, defaults and reductions around the kernels."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.core import arguments, backend, precision
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.op import AnyOp, declares, resolve_policy
from pallas_kernels.core.precision import FP32, PrecisionPolicy
from pallas_kernels.core.types import MeshAxis, Shape
from pallas_kernels.ops.common import scalars
from pallas_kernels.ops.common.reductions import (
    REDUCTIONS,
    TORCH_REDUCTIONS,
    Reduction,
    TorchReduction,
    reduce_rows,
    reduce_terms,
)
from pallas_kernels.ops.divergence import vjp
from pallas_kernels.ops.divergence.config import DivergenceConfig
from pallas_kernels.ops.divergence.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.divergence.plan import Plan
from pallas_kernels.pallas import tiling


@declares(FP32)
def kl_div(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    *,
    log_target: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction | TorchReduction = "rows",
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: DivergenceConfig | None = None,
) -> jax.Array:
    """KL(targets ‖ predictions) in float32. Nothing is normalised: for logits use `kl_div_with_logits`.

    Args:
      log_predictions: the student's log-probabilities, `[..., classes]`.
      targets: the teacher's probabilities, of the same shape. A target of 0 adds 0 and gives no gradient.
      log_target: whether `targets` holds log-probabilities.
      where: booleans of shape `[...]`. A False row gives 0 and no gradient, whatever it holds.
      reduction: "rows", "sum" or "row_mean" (over unmasked rows); or PyTorch's "none" (every term), "mean"
        (over all elements) or "batchmean" (the sum over the size of the first axis).
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None computes in fp32 and narrows nothing. `BF16` first rounds the inputs to bfloat16.
      implementation: "auto", "tpu", "gpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The float32 loss of each row, `[...]`, or their reduction.
    """
    inputs = _checked_pair(kl_div, policy, log_predictions=log_predictions, targets=targets)
    arguments.one_of("reduction", reduction, (*REDUCTIONS, *TORCH_REDUCTIONS))
    *rows, classes = inputs[0].shape
    where = None if where is None else arguments.mask("where", where, tuple(rows))
    plan = dataclasses.replace(
        _plan("kl_div", inputs, class_axis, implementation, config),
        log_target=arguments.flag("log_target", log_target),
        per_class=reduction == "none",
    )
    losses = _apply(vjp.from_probabilities, plan, inputs, ())
    all_classes = classes if class_axis is None else classes * jax.lax.axis_size(class_axis)
    return reduce_terms(losses, where, reduction, (*rows, all_classes))


@declares(FP32)
def kl_div_with_logits(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    reverse: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: DivergenceConfig | None = None,
) -> jax.Array:
    """KL(teacher ‖ student) between softmaxes, in float32. It is never negative, and not scaled by T².

    Args:
      student_logits: `[..., classes]`. A logit of −inf masks its class.
      teacher_logits: the same shape.
      temperature: a positive scalar that divides both. It may be traced and differentiated.
      reverse: whether to take KL(student ‖ teacher) instead.
      where: booleans of shape `[...]`. A False row gives 0 and no gradient, whatever it holds.
      reduction: "rows", "sum" or "row_mean" (over unmasked rows).
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None computes in fp32 and narrows nothing. `BF16` first rounds the logits to bfloat16.
      implementation: "auto", "tpu", "gpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The float32 loss of each row, `[...]`, or their reduction.
    """
    inputs = _checked_pair(kl_div_with_logits, policy, student_logits=student_logits, teacher_logits=teacher_logits)
    beta = float(arguments.flag("reverse", reverse))
    return _from_logits(inputs, beta, temperature, where, reduction, class_axis, implementation, config)


@declares(FP32)
def jsd(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    beta: float = 0.5,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: DivergenceConfig | None = None,
) -> jax.Array:
    """β·KL(teacher ‖ M) + (1−β)·KL(student ‖ M), where M = β·teacher + (1−β)·student, in float32.

    Args:
      student_logits: `[..., classes]`. A logit of −inf masks its class.
      teacher_logits: the same shape.
      beta: a static number from 0 to 1. By convention 0 means KL(teacher ‖ student) and 1 the reverse. Between them the
        loss scales as β(1−β), so it does not approach either KL.
      temperature: a positive scalar that divides both. It may be traced and differentiated.
      where: booleans of shape `[...]`. A False row gives 0 and no gradient, whatever it holds.
      reduction: "rows", "sum" or "row_mean" (over unmasked rows).
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None computes in fp32 and narrows nothing. `BF16` first rounds the logits to bfloat16.
      implementation: "auto", "tpu", "gpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The float32 loss of each row, `[...]`, or their reduction.
    """
    inputs = _checked_pair(jsd, policy, student_logits=student_logits, teacher_logits=teacher_logits)
    return _from_logits(inputs, scalars.beta(beta), temperature, where, reduction, class_axis, implementation, config)


def _checked_pair(op: AnyOp, policy: PrecisionPolicy | None, **named: ArrayLike) -> list[jax.Array]:
    """The student's and the teacher's arrays, rounded as the policy says."""
    student_name, teacher_name = named
    student, teacher = (arguments.floats(name, value) for name, value in named.items())
    if not student.ndim or not student.shape[-1]:
        raise ValueError(f"{student_name}: expected shape [..., classes] with at least one class, got {student.shape}")
    if teacher.shape != student.shape:
        raise ValueError(f"{teacher_name}: expected the shape of {student_name}, {student.shape}, got {teacher.shape}")
    operand_dtype = resolve_policy(op, policy, student.dtype, teacher.dtype).operand_dtype

    def rounded(x: jax.Array) -> jax.Array:
        is_narrowed = operand_dtype not in (x.dtype, jnp.float32)
        return precision.round_to(x.astype(jnp.float32), operand_dtype) if is_narrowed else x

    return [rounded(student), rounded(teacher)]


def _plan(
    name: str,
    inputs: list[jax.Array],
    class_axis: MeshAxis,
    implementation: Implementation | None,
    config: DivergenceConfig | None,
) -> Plan:
    chosen = backend.resolve(implementation, backend.mosaic_offer(name))
    kernels = IMPLEMENTATIONS[chosen.implementation]
    config = arguments.config(config, DivergenceConfig) or kernels.default_config(inputs, chosen.chip, name == "jsd")
    return Plan(chosen, kernels, config, class_axis, of_logits=name != "kl_div")


def _from_logits(
    inputs: list[jax.Array],
    beta: float,
    temperature: ArrayLike,
    where: ArrayLike | None,
    reduction: Reduction,
    class_axis: MeshAxis,
    implementation: Implementation | None,
    config: DivergenceConfig | None,
) -> jax.Array:
    arguments.one_of("reduction", reduction, REDUCTIONS)
    where = None if where is None else arguments.mask("where", where, inputs[0].shape[:-1])
    if beta > 0.5:  # The same divergence with the roles swapped, so kernels only see β ≤ 1/2.
        inputs = inputs[::-1]
        beta = 1 - beta
    scale = scalars.inverse_temperature(temperature)
    plan = _plan("jsd" if beta else "kl_div_with_logits", inputs, class_axis, implementation, config)
    losses = _apply(vjp.from_logits, dataclasses.replace(plan, beta=beta), inputs, (scale,))
    return reduce_rows(losses, where, reduction)


def _merging_rows_would_copy(shape: Shape) -> bool:
    """Merging [B, T] copies the array on a TPU unless T fills whole registers. Short rows are merged anyway."""
    return len(shape) > 2 and shape[-2] % (2 * tiling.SUBLANES) != 0 and shape[-2] > 8 * tiling.SUBLANES


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(
    loss: Callable[..., jax.Array], plan: Plan, inputs: list[jax.Array], extras: tuple[jax.Array | None, ...]
) -> jax.Array:
    """Calls `loss` on matrices, with each scalar of `extras` as a column."""
    shape = inputs[0].shape
    result_shape = shape if plan.per_class else shape[:-1]
    if not inputs[0].size:
        zeros = jnp.zeros_like(inputs[0], jnp.float32, result_shape)
        return zeros if plan.per_class or plan.class_axis is None else jax.lax.psum(zeros, plan.class_axis)

    def on_matrices(a: jax.Array, b: jax.Array) -> jax.Array:
        columns = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(a), 1)), extras)
        return loss(plan, a, b, *columns)

    if plan.kernels.has_tpu_layout:
        inputs = [tiling.loadable(x) for x in inputs]
        if _merging_rows_would_copy(shape):
            return jax.vmap(on_matrices)(*(x.reshape(-1, *shape[-2:]) for x in inputs)).reshape(result_shape)
    return on_matrices(*(x.reshape(-1, shape[-1]) for x in inputs)).reshape(result_shape)
