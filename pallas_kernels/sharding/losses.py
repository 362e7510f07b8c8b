"""The losses, split by rows, by classes, or both."""

import jax
from jax.typing import ArrayLike

from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import AnyMesh, Axis
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.common.reductions import Reduction, TorchReduction
from pallas_kernels.ops.divergence.config import DivergenceConfig
from pallas_kernels.ops.fused_loss.api import LogProbsAndEntropy, LossAndParts
from pallas_kernels.ops.fused_loss.config import FusedLossConfig
from pallas_kernels.ops.fused_loss.top_k import Tail
from pallas_kernels.ops.registry import KERNELS


def kl_div(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    log_target: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction | TorchReduction = "rows",
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: DivergenceConfig | None = None,
) -> jax.Array:
    """`pk.kl_div` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of a few numbers per row.
    """
    return KERNELS["kl_div"].sharded(**locals())


def kl_div_with_logits(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    temperature: ArrayLike = 1.0,
    reverse: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: DivergenceConfig | None = None,
) -> jax.Array:
    """`pk.kl_div_with_logits` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of a few numbers per row.
    """
    return KERNELS["kl_div_with_logits"].sharded(**locals())


def jsd(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    beta: float = 0.5,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: DivergenceConfig | None = None,
) -> jax.Array:
    """`pk.jsd` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of a few numbers per row.
    """
    return KERNELS["jsd"].sharded(**locals())


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    z_loss: ArrayLike = 0.0,
    label_smoothing: ArrayLike = 0.0,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    scratch_bytes: int | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> jax.Array:
    """`pk.linear_cross_entropy` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of a few numbers per row.
    """
    return KERNELS["linear_cross_entropy"].sharded(**locals())


def distillation_loss(
    student_hidden: ArrayLike,
    student_kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    beta: float = 0.0,
    temperature: ArrayLike = 1.0,
    scale_by_temperature_squared: bool = False,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    student_bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    student_tied: bool = False,
    teacher_tied: bool = False,
    student_soft_cap: float | None = None,
    teacher_soft_cap: float | None = None,
    num_classes: int | None = None,
    return_parts: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    scratch_bytes: int | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> LossAndParts:
    """`pk.distillation_loss` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of a few numbers per row.
    """
    return KERNELS["distillation_loss"].sharded(**locals())


def topk_distillation_loss(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_indices: ArrayLike,
    teacher_log_probs: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    tail: Tail = "ignore",
    beta: float = 0.0,
    temperature: ArrayLike = 1.0,
    scale_by_temperature_squared: bool = False,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    return_parts: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    scratch_bytes: int | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> LossAndParts:
    """`pk.topk_distillation_loss` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of a few numbers per row.
    """
    return KERNELS["topk_distillation_loss"].sharded(**locals())


def token_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    tokens: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    temperature: ArrayLike = 1.0,
    return_entropy: bool = False,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    where: ArrayLike | None = None,
    scratch_bytes: int | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> LogProbsAndEntropy:
    """`pk.token_log_probs` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of a few numbers per row.
    """
    return KERNELS["token_log_probs"].sharded(**locals())


def linear_top_k(
    hidden: ArrayLike,
    kernel: ArrayLike,
    k: int,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    class_axis: Axis = None,
    temperature: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    where: ArrayLike | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`pk.linear_top_k` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the rows.
      sequence_axis: splits their second axis.
      class_axis: splits the classes, which costs an exchange of about k numbers per row from each device.
    """
    return KERNELS["linear_top_k"].sharded(**locals())
