"""The products of one tile, which every implementation shares."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.numerics import elementary, mxu
from pallas_kernels.ops.fused_loss.plan import HeadOptions, Plan

Logits = Float[Array, "tokens width"]
Hidden = Float[Array, "tokens size"]


def product(plan: Plan, options: HeadOptions, hidden: Hidden, weights: jax.Array) -> Logits:
    return mxu.dot(hidden, weights, plan.policy, options.dot_dimensions)


def logits(
    plan: Plan, options: HeadOptions, product: Logits, bias: jax.Array | None, is_real: Bool[Array, "_ width"] | None
) -> Logits:
    """Adds the bias, masks, and caps."""
    z = product if bias is None else product + bias
    if options.soft_cap is not None:
        capped, _ = elementary.soft_cap(z, options.soft_cap, plan.backend.ulps)
        z = capped if bias is None else jnp.where(z == -jnp.inf, z, capped)
    return masked(z, is_real)


def masked(z: Logits, is_real: Bool[Array, "_ width"] | None) -> Logits:
    return z if is_real is None else jnp.where(is_real, z, -jnp.inf)


def through_cap(options: HeadOptions, z: jax.Array, x: jax.Array) -> jax.Array:
    """x times the soft cap's slope, 1 − tanh², at the capped logits z. That is 0 for a masked class."""
    if options.soft_cap is None:
        return x
    tanh = z * (1 / options.soft_cap)
    return x * jnp.maximum(1 - tanh * tanh, 0)


def operand_dtype(plan: Plan) -> jnp.dtype:
    """What the logits' gradient is kept in, between its making and its products."""
    return jnp.dtype(jnp.bfloat16 if plan.policy.dot == "bf16" else jnp.float32)


def hidden_gradient(plan: Plan, options: HeadOptions, dz: Logits, weights: jax.Array) -> Hidden:
    return mxu.dot(dz, weights, plan.policy, mxu.NN if options.tied else mxu.NT)


def kernel_gradient(plan: Plan, options: HeadOptions, hidden: Hidden, dz: Logits) -> jax.Array:
    return mxu.dot(*options.kernel_order(dz, hidden), plan.policy, mxu.TN)
