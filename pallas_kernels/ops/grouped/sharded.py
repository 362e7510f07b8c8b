"""Data-, expert- and tensor-parallel matrix products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import Keywords
from pallas_kernels.ops.grouped import api, groups
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.plan import Split
from pallas_kernels.ops.grouped.quantized import QuantizedWeights

Weights = jax.Array | QuantizedWeights


def _values(weights: Weights) -> jax.Array:
    return weights.values if isinstance(weights, QuantizedWeights) else weights


def _summed(
    product: Callable[[jax.Array | None, PrecisionPolicy], jax.Array],
    policy: PrecisionPolicy,
    bias: jax.Array | None,
    contraction_axis: AxisNames,
    expert_axis: AxisNames = (),
) -> jax.Array:
    """`product(bias, policy)` on one device's shards, summed in float32 over the contraction and the experts."""
    summed_axes = contraction_axis + expert_axis
    if not summed_axes:
        return product(bias, policy)
    if bias is not None and contraction_axis:  # Only one of the partial sums gets it.
        bias = jnp.where(lax.axis_index(contraction_axis) == 0, bias.astype(jnp.float32), 0)
    partial_sum = product(bias, policy.with_output(jnp.float32))
    return lax.psum(partial_sum, summed_axes).astype(policy.output_dtype)


def _local_grouped_dense(
    x: jax.Array,
    kernel: Weights,
    group_sizes: jax.Array,
    row_axis: AxisNames,
    expert_axis: AxisNames,
    contraction_axis: AxisNames,
    column_axis: AxisNames,
    bias: jax.Array | None = None,
    group_offset: jax.Array | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: GroupedConfig | None = None,
) -> jax.Array:
    sizes = group_sizes.ravel()
    if row_axis and group_sizes.ndim == 1:  # The rows are sorted over all devices.
        sizes = groups.sizes_in_shard(sizes, lax.axis_index(row_axis), lax.axis_size(row_axis), len(x))
    offset = group_offset
    if expert_axis:
        own_experts = len(_values(kernel))
        offset = lax.axis_index(expert_axis) * own_experts
        if group_offset is not None:  # One that is out of range must be so on every device.
            is_valid = (group_offset >= 0) & (group_offset <= len(sizes) - lax.axis_size(expert_axis) * own_experts)
            offset = jnp.where(is_valid, offset + group_offset.astype(jnp.int32), -1)
    # Each device's rows form groups of their own, so no block of rows reaches across devices.
    split = Split(None, contraction_axis, column_axis)

    def product(bias: jax.Array | None, policy: PrecisionPolicy) -> jax.Array:
        return api.grouped_dense_shard(x, kernel, sizes, bias, offset, policy, implementation, config, split)

    policy = api.resolved_policy(api.grouped_dense, policy, x, kernel)
    return _summed(product, policy, bias, contraction_axis, expert_axis)


def _local_matmul(
    a: jax.Array,
    b: Weights,
    row_axis: AxisNames,
    contraction_axis: AxisNames,
    column_axis: AxisNames,
    bias: jax.Array | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: GroupedConfig | None = None,
) -> jax.Array:
    is_one_group = _values(b).ndim == 2
    split = Split(row_axis if is_one_group else None, contraction_axis, column_axis)

    def product(bias: jax.Array | None, policy: PrecisionPolicy) -> jax.Array:
        return api.matmul_shard(a, b, bias, policy, implementation, config, split)

    return _summed(product, api.resolved_policy(api.matmul, policy, a, b), bias, contraction_axis)


def _axes(partition: Partition) -> Keywords:
    return {
        "row_axis": partition.batch_axes(),
        "contraction_axis": partition.axes("K"),
        "column_axis": partition.axes("N"),
    }


def grouped_dense(partition: Partition, given: Keywords) -> jax.Array:
    shape = np.shape(given["group_sizes"])
    if len(shape) != 1 and shape[:1] != (shards := partition.devices("M"),):
        raise ValueError(f"group_sizes: expected shape [G], or [{shards}, G] for each shard of the rows, got {shape}")
    experts = np.shape(_values(given["kernel"]))[:1]
    if given.get("group_offset") is None and shape[-1:] != experts:
        raise ValueError(f"group_sizes: expected a size for each of the kernel's {experts} groups, got shape {shape}")
    return partition.map(_local_grouped_dense, given | _axes(partition) | {"expert_axis": partition.axes("groups")})


def matmul(partition: Partition, given: Keywords) -> jax.Array:
    return partition.map(_local_matmul, given | _axes(partition))
