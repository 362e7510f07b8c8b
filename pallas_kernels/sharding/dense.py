"""Data-, expert- and tensor-parallel matrix products."""

import jax
from jax.typing import ArrayLike

from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import AnyMesh, Axis
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.quantized import QuantizedWeights
from pallas_kernels.ops.registry import KERNELS


def grouped_dense(
    x: ArrayLike,
    kernel: ArrayLike | QuantizedWeights,
    group_sizes: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    expert_axis: Axis = None,
    contraction_axis: Axis = None,
    column_axis: Axis = None,
    bias: ArrayLike | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: GroupedConfig | None = None,
) -> jax.Array:
    """`pk.grouped_dense` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits M. If each device's rows are sorted by themselves, `group_sizes` is `[row shards, G]`.
      expert_axis: splits G. The output is summed over it.
      contraction_axis: splits K. The output is summed over it.
      column_axis: splits N.
    """
    return KERNELS["grouped_dense"].sharded(**locals())


def matmul(
    a: ArrayLike,
    b: ArrayLike | QuantizedWeights,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    contraction_axis: Axis = None,
    column_axis: Axis = None,
    bias: ArrayLike | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: GroupedConfig | None = None,
) -> jax.Array:
    """`pk.matmul` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of `a`.
      sequence_axis: splits the second, if that is not K.
      contraction_axis: splits K. The output is summed over it.
      column_axis: splits N.
    """
    return KERNELS["matmul"].sharded(**locals())
