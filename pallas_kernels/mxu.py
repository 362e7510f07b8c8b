"""Matrix products that keep a policy, inside a kernel or outside one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.precision import PrecisionPolicy

# Dimension numbers of a·b, a·bᵀ and aᵀ·b.
NN: Any = (((1,), (0,)), ((), ()))
NT: Any = (((1,), (1,)), ((), ()))
TN: Any = (((0,), (0,)), ((), ()))


def _split(x: jax.Array) -> list[jax.Array]:
    """x as one or two bfloat16 terms. The first is rounded in integers, which no compiler can skip."""
    if x.dtype == jnp.bfloat16:
        return [x]
    x = x.astype(jnp.float32)
    high = lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.int32) + 0x8000) & -0x10000, jnp.float32)
    return [high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)]


def dot(a: jax.Array, b: jax.Array, policy: PrecisionPolicy, dimensions: Any = NN) -> jax.Array:
    """The float32 product. Operands are cast and the precision is stated, so no ambient setting reaches it."""

    def product(a: jax.Array, b: jax.Array, precision: lax.Precision = lax.Precision.DEFAULT) -> jax.Array:
        return lax.dot_general(a, b, dimensions, precision, jnp.float32)

    if policy.dot == "bf16" or a.dtype == b.dtype == jnp.bfloat16:
        return product(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
    if policy.dot == "fp32":
        return product(a.astype(jnp.float32), b.astype(jnp.float32), lax.Precision.HIGHEST)
    (a_high, *a_low), (b_high, *b_low) = _split(a), _split(b)
    first, *rest = [*(product(x, b_high) for x in a_low), *(product(a_high, x) for x in b_low), product(a_high, b_high)]
    return sum(rest, first)
