"""The 8-bit formats."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import arguments, elementary
from pallas_kernels.precision import FP8, INT8, PrecisionPolicy

MX_BLOCK = 32
_E4M3_MAX = 448.0
_SMALLEST_RANGE = 1e-30  # Keeps the scale of a row of zeros, and its reciprocal, finite.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """8-bit `values` [..., K, N] that stand for `values * scales`, with float32 `scales` [..., 1, N]."""

    values: jax.Array
    scales: jax.Array

    @property
    def policy(self) -> PrecisionPolicy:
        return INT8 if self.values.dtype == jnp.int8 else FP8

    def dequantize(self) -> jax.Array:
        return self.values.astype(jnp.float32) * self.scales


def quantize(kernel: ArrayLike, policy: PrecisionPolicy) -> QuantizedWeights:
    """Quantises weights [..., K, N] once, for inference with `grouped_dense` or `matmul`. `policy` is INT8 or FP8."""
    kernel = arguments.floats("kernel", kernel)
    if getattr(policy, "scaling", None) != "channel":
        raise ValueError(f"policy: expected pk.INT8 or pk.FP8, got {policy!r}")
    if kernel.ndim < 2 or not kernel.shape[-2]:
        raise ValueError(f"kernel: expected shape [..., K, N] with K at least 1, got {kernel.shape}")
    return QuantizedWeights(*_along(kernel, -2, policy.operand_dtype))


def largest(x: jax.Array, axis: int) -> jax.Array:
    return jnp.max(jnp.abs(x.astype(jnp.float32)), axis, keepdims=True)


def along(x: jax.Array, axis: int, dtype: Any, top: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Values and scales, such that the largest magnitude along `axis` becomes the format's largest."""
    limit = 127.0 if dtype == jnp.int8 else _E4M3_MAX
    scale = jnp.maximum(largest(x, axis) if top is None else top, _SMALLEST_RANGE) * (1 / limit)
    scaled = x.astype(jnp.float32) * elementary.reciprocal(scale)
    return (jnp.round(scaled) if dtype == jnp.int8 else scaled).astype(dtype), scale


_along = jax.jit(along, static_argnums=(1, 2))


def _mx(x: jax.Array, top: jax.Array) -> jax.Array:
    """Rounds to e4m3 under the scale 2^(⌊log₂ top⌋ − 8), saturating, and scales back. The result fits bfloat16."""
    exponent = jnp.maximum((lax.bitcast_convert_type(top, jnp.int32) >> 23) - 8, 1)
    scale, inverse = (lax.bitcast_convert_type(e << 23, jnp.float32) for e in (exponent, 254 - exponent))
    values = jnp.clip(x.astype(jnp.float32) * inverse, -_E4M3_MAX, _E4M3_MAX).astype(jnp.float8_e4m3fn)
    restored = lax.optimization_barrier(values).astype(jnp.float32) * scale  # XLA may skip a cast there and back.
    return jnp.where(jnp.isfinite(top), restored, jnp.nan).astype(jnp.bfloat16)


def mx_along(x: jax.Array, axis: int) -> jax.Array:
    """MXFP8 with blocks along `axis`. The last block may be short."""
    size = x.shape[axis]
    padded = jnp.pad(jnp.abs(x), [(0, -size % MX_BLOCK * (i == axis)) for i in range(x.ndim)])
    top = largest(padded.reshape(*x.shape[:axis], -1, MX_BLOCK, *x.shape[axis + 1 :]), axis + 1).squeeze(axis + 1)
    return _mx(x, lax.slice_in_dim(jnp.repeat(top, MX_BLOCK, axis), 0, size, axis=axis))


def mx_by_group(x: jax.Array, offsets: jax.Array) -> jax.Array:
    """MXFP8 with blocks along the rows that begin afresh with each group. Rows of no group are in no block."""
    row, count = jnp.arange(len(x), dtype=jnp.int32), len(offsets) - 1
    group = jnp.clip(jnp.searchsorted(offsets, row, side="right") - 1, 0, count - 1)
    # A group's number is added to keep its first block apart from its neighbour's last.
    block = offsets[group] // MX_BLOCK + group + (row - offsets[group]) // MX_BLOCK
    blocks = len(x) // MX_BLOCK + count + 1
    block = jnp.where((row >= offsets[0]) & (row < offsets[-1]), block, blocks - 1)
    return _mx(x, jax.ops.segment_max(jnp.abs(x.astype(jnp.float32)), block, blocks)[block])
