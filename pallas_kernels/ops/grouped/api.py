"""The public grouped and plain matrix products. `matmul` is a grouped product whose groups are all the same size."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from pallas_kernels.core import arguments
from pallas_kernels.core import backend as backends
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.op import AnyOp, declares, resolve_policy
from pallas_kernels.core.precision import BF16, PRESETS, SCALE_BLOCK, PrecisionPolicy
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.ops.grouped import groups, quantized, vjp
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.implementations import default_config, kernels_for
from pallas_kernels.ops.grouped.plan import Operands, Plan, Split
from pallas_kernels.ops.grouped.quantized import QuantizedWeights


@declares(BF16, PRESETS.values())
def grouped_dense(
    x: ArrayLike,
    kernel: ArrayLike | QuantizedWeights,
    group_sizes: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    group_offset: ArrayLike | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: GroupedConfig | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own weights. A row's bits never depend on the other rows.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`, which trains float32 weights at bfloat16 speed.

    Args:
      x: `[M, K]`, sorted by group.
      kernel: `[G, K, N]`, or the result of `pk.quantize`.
      group_sizes: `[G]` integers, which may be traced. Rows beyond their sum give 0. A negative size or a sum above M
        raises, or makes the whole output NaN if traced.
      bias: `[G, N]`, added in float32.
      group_offset: if given, `group_sizes` lists every expert, while `kernel` and `bias` hold only the G that start at
        this one. Other experts' rows give 0. It may be traced.
      policy: None narrows nothing. Otherwise any preset, the quantised ones included. With quantised weights,
        `pk.BF16` leaves the activations in bfloat16.
      implementation: "auto", "tpu", "gpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      `[M, N]`, in the policy's output dtype. With no policy, that is the common dtype of `x` and `kernel`, or `x`'s if
      the kernel is quantised.
    """
    return grouped_dense_shard(x, kernel, group_sizes, bias, group_offset, policy, implementation, config, Split())


def grouped_dense_shard(
    x: ArrayLike,
    kernel: ArrayLike | QuantizedWeights,
    group_sizes: ArrayLike,
    bias: ArrayLike | None,
    group_offset: ArrayLike | None,
    policy: PrecisionPolicy | None,
    implementation: Implementation | None,
    config: GroupedConfig | None,
    split: Split,
) -> jax.Array:
    """`grouped_dense` on one device's part of a product that is `split`. The caller sums over devices."""
    x = arguments.floats("x", x)
    weights, scales = checked_weights("kernel", kernel)
    if x.ndim != 2:
        raise ValueError(f"x: expected shape [M, K], got {x.shape}")
    m, k = x.shape
    if weights.ndim != 3 or weights.shape[1] != k or not len(weights):
        raise ValueError(f"kernel: expected shape [G, {k}, N] with G at least 1, got {weights.shape}")
    num_groups, _, n = weights.shape
    if bias is not None:
        bias = arguments.shaped("bias", arguments.floats("bias", bias), (num_groups, n))
    sizes, offset = groups.checked_sizes_and_offset(group_sizes, group_offset, m, num_groups)

    operands = operands_of(x, weights, bias, scales)
    plan = plan_for(grouped_dense, operands, policy, implementation, config, split)
    return apply(plan, operands, sizes, offset)


@declares(BF16, PRESETS.values())
def matmul(
    a: ArrayLike,
    b: ArrayLike | QuantizedWeights,
    *,
    bias: ArrayLike | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: GroupedConfig | None = None,
) -> jax.Array:
    """`a @ b + bias`, where a row has the same bits alone, in any batch and in any position.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`.

    Args:
      a: `[..., M, K]`.
      b: `[K, N]`, or `[..., K, N]` with the leading axes of `a`; or the result of `pk.quantize`.
      bias: `[N]`, or `[..., N]` with the leading axes of `b`. It is added in float32.
      policy: None narrows nothing. Otherwise any preset, the quantised ones included. With quantised weights,
        `pk.BF16` leaves the activations in bfloat16.
      implementation: "auto", "tpu", "gpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      `[..., M, N]`, in the policy's output dtype. With no policy, that is the common dtype of `a` and `b`, or `a`'s if
      `b` is quantised.
    """
    return matmul_shard(a, b, bias, policy, implementation, config, Split())


def matmul_shard(
    a: ArrayLike,
    b: ArrayLike | QuantizedWeights,
    bias: ArrayLike | None,
    policy: PrecisionPolicy | None,
    implementation: Implementation | None,
    config: GroupedConfig | None,
    split: Split,
) -> jax.Array:
    """`matmul` on one device's part of a product that is `split`. The caller sums over devices."""
    a = arguments.floats("a", a)
    weights, scales = checked_weights("b", b)
    if not a.ndim:
        raise ValueError("a: expected shape [..., M, K], got a scalar")
    a_batch = a.shape[:-2]
    k = a.shape[-1]
    if weights.ndim < 2 or weights.shape[:-1] not in ((k,), (*a_batch, k)):
        raise ValueError(f"b: expected shape [{k}, N], or that after a's leading {a_batch}, got {weights.shape}")
    *b_batch, _, n = weights.shape
    if bias is not None:
        bias = arguments.shaped("bias", arguments.floats("bias", bias), (n,), (*b_batch, n))

    operands = operands_of(a, weights, bias, scales)
    plan = plan_for(matmul, operands, policy, implementation, config, split)
    flat = _flat_sizes(operands)
    equal_sizes = np.full(flat.num_groups, flat.m // max(flat.num_groups, 1), np.int32)
    return apply(plan, operands, equal_sizes, 0)


def resolved_policy(
    op: AnyOp, policy: PrecisionPolicy | None, x: ShapeAndDtype, weights: ShapeAndDtype | QuantizedWeights
) -> PrecisionPolicy:
    """The policy of a call to `op`. Weights that are already quantised bring their own, unless they are so by block.

    Under a policy that is not 8-bit, x is not quantised.
    """
    if not isinstance(weights, QuantizedWeights):
        return resolve_policy(op, policy, x.dtype, weights.dtype)
    if policy is None and weights.has_block_scales:
        return resolve_policy(op, None, x.dtype)
    if policy is None:
        policy = weights.policy.with_output(x.dtype)
    policy = resolve_policy(op, policy)
    is_own = policy.scaling == "channel" and policy.operand_dtype == weights.values.dtype
    if policy.scaling and (weights.has_block_scales or not is_own):
        own = "" if weights.has_block_scales else f", or the one that made these {weights.values.dtype} weights"
        raise ValueError(f"policy: expected None, one that is not 8-bit such as pk.BF16{own}; got {policy}")
    return policy


def operands_of(
    x: jax.Array, weights: jax.Array, bias: jax.Array | None, scales: jax.Array | None
) -> Operands[jax.Array]:
    if scales is not None and quantized.is_by_block(weights, scales):
        return Operands(x, weights, bias, block_scales=scales)
    return Operands(x, weights, bias, scales)


def checked_weights(name: str, weights: ArrayLike | QuantizedWeights) -> tuple[jax.Array, jax.Array | None]:
    """The weights' values, and their scales if they are quantised."""
    if not isinstance(weights, QuantizedWeights):
        return arguments.floats(name, weights), None
    values = arguments.as_jax_array(name, weights.values)
    scales = arguments.floats(f"{name}.scales", weights.scales)
    if values.dtype not in (jnp.int8, jnp.float8_e4m3fn):
        raise TypeError(f"{name}.values: expected int8 or float8_e4m3fn, got {values.dtype}")
    one_per_channel = (*values.shape[:-2], 1, *values.shape[-1:])
    one_per_block = (*values.shape[:-2], *(pl.cdiv(size, SCALE_BLOCK) for size in values.shape[-2:]))
    return values, arguments.shaped(f"{name}.scales", scales, one_per_channel, one_per_block)


class _FlatSizes(NamedTuple):
    """A call's sizes once the leading axes of x are flattened into rows, and those of the weights into groups."""

    m: int
    k: int
    n: int
    num_groups: int


def _flat_sizes(operands: Operands[jax.Array]) -> _FlatSizes:
    *group_axes, k, n = operands.weights.shape
    return _FlatSizes(m=math.prod(operands.x.shape[:-1]), k=k, n=n, num_groups=math.prod(group_axes))


def plan_for(
    op: AnyOp,
    operands: Operands[jax.Array],
    policy: PrecisionPolicy | None,
    implementation: Implementation | None,
    config: GroupedConfig | None,
    split: Split,
) -> Plan:
    """Resolves the user's policy, implementation and config."""
    m, k, n, num_groups = _flat_sizes(operands)
    scales = operands.weight_scales
    weights = operands.weights if scales is None else QuantizedWeights(operands.weights, scales)
    policy = resolved_policy(op, policy, operands.x, weights)
    has_8bit_weights = policy.scaling == "channel"

    gpu_obstacle = f"has no kernel for {policy}" if has_8bit_weights else None
    if scales is not None and not has_8bit_weights:
        gpu_obstacle = "has no kernel for QuantizedWeights"
    backend = backends.resolve(implementation, backends.mosaic_offer(op.__name__, gpu_obstacle))
    kernels = kernels_for(backend)
    if kernels.max_groups is not None and num_groups > kernels.max_groups:
        raise ValueError(f"The TPU kernels expect at most {kernels.max_groups} weight matrices, got {num_groups}")

    config = arguments.config(config, GroupedConfig)
    if config is None:
        flat_weights = jax.ShapeDtypeStruct((num_groups, k, n), operands.weights.dtype)
        config = default_config(m, operands.x, flat_weights, policy, backend)

    native_8bit_dots = (
        has_8bit_weights
        and kernels.uses_8bit_dots
        and backend.chip.info.is_matmul_supported(policy.operand_dtype, policy.operand_dtype)
    )
    return Plan(policy, backend, config, split, native_8bit_dots, kernels.keeps_casts)


@functools.partial(jax.jit, static_argnums=0)
def apply(plan: Plan, operands: Operands[jax.Array], group_sizes: jax.Array, group_offset: ArrayLike) -> jax.Array:
    """Runs the product on the user's operands, whatever their leading axes."""
    m, _, n, num_groups = _flat_sizes(operands)
    out_shape = (*operands.x.shape[:-1], n)
    if m == 0 or n == 0:
        return jnp.zeros_like(operands.x, plan.policy.output_dtype, out_shape)
    flat_operands = _flattened(plan, operands)
    row_groups = groups.locate(group_sizes, jnp.asarray(group_offset), m, num_groups)
    out = vjp.grouped(plan, flat_operands, row_groups)
    return out.astype(plan.policy.output_dtype).reshape(out_shape)


def _flattened(plan: Plan, operands: Operands[jax.Array]) -> Operands[jax.Array]:
    """The user's operands in the shapes that `Operands` describes, and in dtypes that the implementation can read."""
    m, k, _, _ = _flat_sizes(operands)
    flat = with_flat_weights(plan, operands)._replace(x=kernels_for(plan.backend).loadable(operands.x.reshape(m, k)))
    if k == 0:  # An empty sum becomes a sum of one zero, to which the bias is still added.
        return flat._replace(
            x=jnp.pad(flat.x, ((0, 0), (0, 1))), weights=jnp.pad(flat.weights, ((0, 0), (0, 1), (0, 0)))
        )
    return flat


def with_flat_weights(plan: Plan, operands: Operands[jax.Array]) -> Operands[jax.Array]:
    """The same for all but x."""
    *group_axes, k, n = operands.weights.shape
    num_groups = math.prod(group_axes)

    def one_row_per_group(channels: jax.Array) -> jax.Array:
        return jnp.broadcast_to(channels.astype(jnp.float32).reshape(-1, 1, n), (num_groups, 1, n))

    def blocks_per_group(scales: jax.Array) -> jax.Array:
        return scales.astype(jnp.float32).reshape(num_groups, *scales.shape[-2:])

    return operands._replace(
        weights=kernels_for(plan.backend).loadable(operands.weights.reshape(num_groups, k, n)),
        bias=jax.tree.map(one_row_per_group, operands.bias),
        scales=jax.tree.map(one_row_per_group, operands.scales),
        block_scales=jax.tree.map(blocks_per_group, operands.block_scales),
    )
