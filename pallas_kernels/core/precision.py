"""Precision policies: what an op may round, and to what."""

import dataclasses
import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
SCALE_BLOCK = 128  # The side of the square of 8-bit weights that share a scale, if each channel has none.

# Significant bits that each way of multiplying keeps of an operand.
_DOT_BITS = {"fp32": 24, "bf16x3": 16, "fp16": 11, "bf16": 8}


@dataclasses.dataclass(frozen=True, repr=False)
class PrecisionPolicy:
    """How an op rounds. `pallas_kernels.testing` derives its tolerance from these fields.

    Attributes:
      name: what reports call it.
      operand_dtype: operands are rounded to this before any arithmetic.
      accumulation_dtype: every sum runs in this.
      output_dtype: the dtype of results. Losses are always float32.
      dot: how matrices are multiplied: with all 24 bits, as three bf16 products, or as one in 16 bits.
      scaling: for 8-bit operands, what shares a scale: a row or output channel, or a block of 32 along the
        contraction. Their backward pass multiplies as `dot` says.
    """

    name: str
    operand_dtype: DTypeLike
    accumulation_dtype: DTypeLike
    output_dtype: DTypeLike
    dot: Literal["fp32", "bf16x3", "fp16", "bf16"]
    scaling: Literal["channel", "block"] | None = None

    def __post_init__(self) -> None:
        if self.dot not in _DOT_BITS:
            raise ValueError(f"dot: expected one of {list(_DOT_BITS)}, got {self.dot!r}")
        for field in ("operand_dtype", "accumulation_dtype", "output_dtype"):
            object.__setattr__(self, field, np.dtype(getattr(self, field)))

    def __repr__(self) -> str:
        return self.name

    @property
    def dot_roundoff(self) -> float:
        """The largest relative error in an operand of a dot."""
        return 2.0 ** -_DOT_BITS[self.dot]

    @property
    def terms(self) -> int:
        """How many bfloat16 numbers it takes to hold what a dot keeps of an operand."""
        return math.ceil(_DOT_BITS[self.dot] / 8)

    def with_output(self, dtype: DTypeLike) -> "PrecisionPolicy":
        """The same policy with another output dtype."""
        return dataclasses.replace(self, output_dtype=dtype)


FP32 = PrecisionPolicy("FP32", jnp.float32, jnp.float32, jnp.float32, "fp32")
BF16X3 = PrecisionPolicy("BF16X3", jnp.float32, jnp.float32, jnp.float32, "bf16x3")
BF16 = PrecisionPolicy("BF16", jnp.bfloat16, jnp.float32, jnp.bfloat16, "bf16")
INT8 = PrecisionPolicy("INT8", jnp.int8, jnp.float32, jnp.bfloat16, "bf16", "channel")
FP8 = PrecisionPolicy("FP8", jnp.float8_e4m3fn, jnp.float32, jnp.bfloat16, "bf16", "channel")
MXFP8 = PrecisionPolicy("MXFP8", jnp.float8_e4m3fn, jnp.float32, jnp.bfloat16, "bf16", "block")
FP16 = PrecisionPolicy("FP16", jnp.float16, jnp.float32, jnp.float16, "fp16")  # What cuDNN keeps. No op takes it.
UNQUANTIZED = (FP32, BF16X3, BF16)
PRESETS = {policy.name: policy for policy in (*UNQUANTIZED, INT8, FP8, MXFP8)}


def roundoff(dtype: DTypeLike) -> float:
    """The largest relative error of rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 `x` to the values of `dtype`. The result stays float32 and gradients pass unrounded.

    XLA may delete a cast there and back; it never deletes this.
    """
    info = jnp.finfo(dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


round_to.defjvp(lambda dtype, primals, tangents: (round_to(primals[0], dtype), tangents[0]))
