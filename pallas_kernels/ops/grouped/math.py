"""The arithmetic of one tile, which the TPU kernels and the XLA loops share."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Num

from pallas_kernels.core.types import Index, Shape
from pallas_kernels.numerics import mxu
from pallas_kernels.ops.grouped import quantized
from pallas_kernels.ops.grouped.plan import Operands, Plan


def tile_product(
    plan: Plan,
    x: Float[Array, "m k"],
    weights: Num[Array, "k n"] | Num[Array, "n k"],
    x_absmax: Float[Array, "m 1"] | None,
    transposed: bool,
) -> Float[Array, "m n"]:
    """x · weights in float32, or x · weightsᵀ if `transposed`. The scales of 8-bit weights are left to `epilogue`."""
    is_8bit = weights.dtype.itemsize == 1
    if is_8bit and plan.policy.scaling:  # Never transposed: dx multiplies float weights.
        return _quantized_product(plan, x, weights, x_absmax)
    if is_8bit:  # bfloat16 holds every 8-bit value.
        weights = weights.astype(jnp.float32).astype(jnp.bfloat16)
    return mxu.dot(x, weights, plan.policy, mxu.NT if transposed else mxu.NN)


def _quantized_product(
    plan: Plan, x: Float[Array, "m k"], weights: Num[Array, "k n"], x_absmax: Float[Array, "m 1"] | None
) -> Float[Array, "m n"]:
    """Quantises each row of x to the weights' dtype, multiplies, and undoes the rows' scales."""
    x_values, x_scales = quantized.quantize_along(x, 1, weights.dtype, x_absmax, keeps_casts=plan.keeps_casts)
    if plan.native_8bit_dots:
        accumulator_dtype = jnp.int32 if weights.dtype == jnp.int8 else jnp.float32
        product = lax.dot_general(x_values, weights, mxu.NN, lax.Precision.DEFAULT, accumulator_dtype)
    else:  # The same product, since bfloat16 holds every 8-bit value.
        product = mxu.dot(x_values.astype(jnp.float32), weights.astype(jnp.float32), plan.policy)
    return product.astype(jnp.float32) * x_scales


def epilogue(
    total: Float[Array, "m n"], scales: Float[Array, "1 n"] | None, bias: Float[Array, "1 n"] | None
) -> Float[Array, "m n"]:
    """What follows the whole sum over k: the weights' scales, and then the bias."""
    if scales is not None:
        total = total * scales
    if bias is not None:
        total = total + bias.astype(jnp.float32)
    return total


def row_mask(shape: Shape, first_row: Index, row_start: Index, row_end: Index) -> Bool[Array, "m n"]:
    """For a slice whose rows are numbered from `first_row`, which elements are in the rows [row_start, row_end)."""
    row = lax.broadcasted_iota(jnp.int32, shape, 0)
    return (row >= row_start - first_row) & (row < row_end - first_row)


def float_weights(plan: Plan, operands: Operands[jax.Array]) -> Float[Array, "G K N"]:
    """The weights, dequantised if they came quantised."""
    if operands.weight_scales is None:
        return operands.weights
    weights = quantized.dequantized(operands.weights, operands.weight_scales)
    return weights.astype(jnp.bfloat16) if plan.policy.dot == "bf16" else weights
