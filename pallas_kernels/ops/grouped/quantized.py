"""The 8-bit formats: int8 and e4m3 with a scale per channel, and MXFP8 with a scale per block."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.core import arguments
from pallas_kernels.core.op import standard_promotion
from pallas_kernels.core.precision import FP8, INT8, SCALE_BLOCK, PrecisionPolicy
from pallas_kernels.core.types import MeshAxis, Shape, ShapeAndDtype
from pallas_kernels.numerics import elementary
from pallas_kernels.pallas import tiling

MX_BLOCK = 32  # The elements that share a scale, in the OCP's MX specification.

_F32_MANTISSA_BITS = 23
_F32_EXPONENT_BIAS = 127
_F32_EXPONENT_MASK = 0x7F800000

_INT8_MAX = 127.0
_E4M3_MAX = 448.0
_E4M3_MANTISSA_BITS = 3
_E4M3_MAX_EXPONENT = 8
_E4M3_MIN_EXPONENT = -6  # Below 2^-6 its values are subnormal, and evenly spaced.

_MIN_ABSMAX = 1e-30  # Keeps the scale of a row of zeros, and its reciprocal, finite.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """8-bit weights that stand for `values * scales`, as `pk.quantize` makes them. A pytree, which has no gradient.

    Attributes:
      values: `[..., K, N]`, in int8 or float8_e4m3fn.
      scales: float32. Either `[..., 1, N]`, one for each output channel; or `[..., ⌈K/128⌉, ⌈N/128⌉]`, one for each
        block of 128 × 128, as FP8 checkpoints are published.
    """

    values: jax.Array
    scales: jax.Array

    @property
    def policy(self) -> PrecisionPolicy:
        """The policy that made these weights: `pk.INT8` or `pk.FP8`."""
        return INT8 if self.values.dtype == jnp.int8 else FP8

    @standard_promotion
    def dequantize(self) -> jax.Array:
        """Undoes the scaling.

        Returns:
          `values * scales`, as float32 `[..., K, N]`.
        """
        return dequantized(self.values, self.scales)

    @property
    def has_block_scales(self) -> bool:
        """False if each output channel has a scale."""
        return is_by_block(self.values, self.scales)


def is_by_block(values: ShapeAndDtype, scales: ShapeAndDtype) -> bool:
    return scales.shape[-2:] != (1, values.shape[-1])


def dequantized(values: jax.Array, scales: jax.Array) -> jax.Array:
    """In float32, from either kind of scales."""
    if is_by_block(values, scales):
        scales = _for_each_weight(scales, values.shape)
    return values.astype(jnp.float32) * scales


def _for_each_weight(block_scales: jax.Array, shape: Shape) -> jax.Array:
    return block_scales.repeat(SCALE_BLOCK, -2).repeat(SCALE_BLOCK, -1)[..., : shape[-2], : shape[-1]]


@standard_promotion
def quantize(kernel: ArrayLike, policy: PrecisionPolicy, *, by_block: bool = False) -> QuantizedWeights:
    """Quantises weights once, for inference with `grouped_dense`, `matmul` or `moe`.

    Args:
      kernel: float weights, `[..., K, N]`.
      policy: `pk.INT8` or `pk.FP8`.
      by_block: whether each block of 128 × 128 has a scale, instead of each output channel.

    Returns:
      The weights in 8 bits. Each scale maps the largest magnitude among its weights to the format's.
    """
    kernel = arguments.floats("kernel", kernel)
    if getattr(policy, "scaling", None) != "channel":
        raise ValueError(f"policy: expected pk.INT8 or pk.FP8, got {policy!r}")
    if kernel.ndim < 2 or not kernel.shape[-2]:
        raise ValueError(f"kernel: expected shape [..., K, N] with K at least 1, got {kernel.shape}")
    if arguments.flag("by_block", by_block):
        return _quantize_blocks(kernel, policy.operand_dtype)
    values, scales = _jitted_quantize_along(kernel, -2, policy.operand_dtype)
    return QuantizedWeights(values, scales)


@functools.partial(jax.jit, static_argnums=1)
def _quantize_blocks(kernel: jax.Array, dtype: DTypeLike) -> QuantizedWeights:
    *leading, k, n = kernel.shape
    whole_blocks = tiling.padded(kernel, tiling.round_up(k, SCALE_BLOCK), tiling.round_up(n, SCALE_BLOCK))
    blocks = whole_blocks.reshape(*leading, pl.cdiv(k, SCALE_BLOCK), SCALE_BLOCK, pl.cdiv(n, SCALE_BLOCK), SCALE_BLOCK)
    values, scales = quantize_along(blocks, -1, dtype, absmax(absmax(blocks, -1), -3))
    return QuantizedWeights(values.reshape(whole_blocks.shape)[..., :k, :n], scales[..., 0, :, 0])


def absmax(x: jax.Array, axis: int) -> jax.Array:
    """The largest magnitude along `axis`, in float32. The axis is kept."""
    return jnp.max(jnp.abs(x.astype(jnp.float32)), axis, keepdims=True)


def quantize_along(
    x: jax.Array, axis: int, dtype: DTypeLike, x_absmax: jax.Array | None = None, keeps_casts: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Quantises x so that the largest magnitude along `axis` becomes the format's largest.

    Args:
      x: a float array.
      axis: the axis whose elements share a scale.
      dtype: int8 or float8_e4m3fn.
      x_absmax: the largest magnitudes, if x holds only a part of the axis.
      keeps_casts: whether the compiler keeps every cast, as Mosaic does. Then the cast to e4m3 alone rounds.

    Returns:
      The 8-bit values, and the float32 scales that they are to be multiplied by.
    """
    if x_absmax is None:
        x_absmax = absmax(x, axis)
    format_max = _INT8_MAX if dtype == jnp.int8 else _E4M3_MAX
    scales = jnp.maximum(x_absmax, _MIN_ABSMAX) * (1 / format_max)
    scaled = x.astype(jnp.float32) * elementary.reciprocal(scales)
    if dtype == jnp.int8:
        scaled = jnp.round(scaled)
    elif not keeps_casts:
        scaled = _round_to_e4m3(scaled)
    return scaled.astype(dtype), scales


_jitted_quantize_along = jax.jit(quantize_along, static_argnums=(1, 2))


def _round_to_e4m3(x: jax.Array) -> jax.Array:
    """The nearest e4m3 value, as float32. XLA may skip a cast there and back, but not this.

    Adding 1.5 · 2^20 times x's power of two pushes all but three bits of x's mantissa out of the sum.
    """
    exponent_bits = lax.bitcast_convert_type(x, jnp.int32) & _F32_EXPONENT_MASK
    min_exponent_bits = (_F32_EXPONENT_BIAS + _E4M3_MIN_EXPONENT) << _F32_MANTISSA_BITS
    power_of_two = lax.bitcast_convert_type(jnp.maximum(exponent_bits, min_exponent_bits), jnp.float32)
    # With 1.5 and not 1, the sum has the same exponent whatever the sign of x.
    addend = power_of_two * (1.5 * 2 ** (_F32_MANTISSA_BITS - _E4M3_MANTISSA_BITS))
    return (x + addend) - addend


def mx_along(x: jax.Array, axis: int, mesh_axis: MeshAxis = None) -> jax.Array:
    """x rounded to MXFP8, in bfloat16. Blocks run along `axis`, which `mesh_axis` may split. The last may be short."""
    blocks_span_devices = mesh_axis and x.shape[axis] % MX_BLOCK != 0
    if blocks_span_devices:
        return _round_to_mx(x, _block_absmax_across_devices(x, axis, mesh_axis))
    return _round_to_mx(x, _block_absmax(x, axis))


def _block_absmax(x: jax.Array, axis: int) -> jax.Array:
    """For each element, the largest magnitude in its block."""
    size = x.shape[axis]
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, tiling.round_up(size, MX_BLOCK) - size)
    blocks = jnp.pad(jnp.abs(x), padding).reshape(*x.shape[:axis], -1, MX_BLOCK, *x.shape[axis + 1 :])
    per_block = absmax(blocks, axis + 1).squeeze(axis + 1)
    return lax.slice_in_dim(jnp.repeat(per_block, MX_BLOCK, axis), 0, size, axis=axis)


def _block_absmax_across_devices(x: jax.Array, axis: int, mesh_axis: MeshAxis) -> jax.Array:
    """The same, where some blocks begin on one device and end on another."""
    size = x.shape[axis]
    global_position = lax.axis_index(mesh_axis) * size + jnp.arange(size, dtype=jnp.int32)
    block = global_position // MX_BLOCK
    num_blocks = pl.cdiv(lax.axis_size(mesh_axis) * size, MX_BLOCK)
    magnitudes = jnp.moveaxis(jnp.abs(x.astype(jnp.float32)), axis, 0)
    per_block = lax.pmax(jax.ops.segment_max(magnitudes, block, num_blocks), mesh_axis)
    return jnp.moveaxis(per_block[block], 0, axis)


def mx_by_group(x: Float[Array, "m n"], offsets: Int[Array, " G+1"]) -> Float[Array, "m n"]:
    """x rounded to MXFP8, in bfloat16. Blocks run down the rows, and begin afresh with each group."""
    num_groups = len(offsets) - 1
    row = jnp.arange(len(x), dtype=jnp.int32)
    group = jnp.clip(jnp.searchsorted(offsets, row, side="right") - 1, 0, num_groups - 1)
    group_start = offsets[group]

    # Adding the group's number keeps its first block apart from its neighbour's last.
    first_block = group_start // MX_BLOCK + group
    block = first_block + (row - group_start) // MX_BLOCK
    # Rows of no group may hold anything, so they get a block that no group uses.
    spare_block = len(x) // MX_BLOCK + num_groups
    has_group = (row >= offsets[0]) & (row < offsets[-1])
    block = jnp.where(has_group, block, spare_block)

    per_block = jax.ops.segment_max(jnp.abs(x.astype(jnp.float32)), block, num_segments=spare_block + 1)
    return _round_to_mx(x, per_block[block])


def _round_to_mx(x: jax.Array, block_absmax: jax.Array) -> jax.Array:
    """Rounds to e4m3 under the scale 2^(⌊log₂ block_absmax⌋ − 8), saturating, and scales back. That fits bfloat16."""

    def power_of_two(biased_exponent: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(biased_exponent << _F32_MANTISSA_BITS, jnp.float32)

    absmax_exponent = lax.bitcast_convert_type(block_absmax, jnp.int32) >> _F32_MANTISSA_BITS
    scale_exponent = jnp.maximum(absmax_exponent - _E4M3_MAX_EXPONENT, 1)  # Biased, so 1 is the smallest normal's.
    scale = power_of_two(scale_exponent)
    inverse_scale = power_of_two(2 * _F32_EXPONENT_BIAS - scale_exponent)

    scaled = jnp.clip(x.astype(jnp.float32) * inverse_scale, -_E4M3_MAX, _E4M3_MAX)
    rounded = _round_to_e4m3(scaled) * scale
    return jnp.where(jnp.isfinite(block_absmax), rounded, jnp.nan).astype(jnp.bfloat16)
