"""One device's part of a checked call, from its tokens to their outputs."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.core import arguments, vma
from pallas_kernels.ops.moe import dispatch, exchange, products, vjp
from pallas_kernels.ops.moe.plan import Matrices, Plan, Split, row_dtype


def buffer_rows(choices: int, own_experts: int, split: Split) -> tuple[int, int]:
    """The rows of a device's sorted tokens, and of what its experts may get: all those of all the senders."""
    devices = lax.axis_size(split.exchanged)
    rows = dispatch.most_rows(choices, devices * own_experts)
    return rows, devices * rows


@functools.partial(jax.jit, static_argnums=0)
def apply(
    plan: Plan,
    x: Float[Array, "... D"],
    choices: Int[Array, "... k"],
    weights: Float[Array, "... k"],
    where: Bool[Array, "..."] | None,
    matrices: Matrices,
) -> Float[Array, "... D"]:
    """The output, in the policy's dtype."""
    if not choices.size:
        return jnp.zeros_like(x, plan.policy.output_dtype)
    k, own_experts = choices.shape[-1], len(matrices.gate.weights)
    choices, weights = choices.reshape(-1, k), weights.reshape(-1, k).astype(jnp.float32)
    is_kept = jnp.ones((len(choices), 1), bool) if where is None else where.reshape(-1, 1)

    all_experts = own_experts * lax.axis_size(plan.split.experts)
    choices = arguments.at_least_32_bits(choices)
    is_valid = (choices >= 0) & (choices < all_experts)
    # A traced mistake cannot raise. As a factor, the NaN reaches the token's gradients too.
    spoiler = jnp.where(is_kept & ~is_valid.all(axis=1, keepdims=True), jnp.float32(jnp.nan), jnp.float32(1))
    choices, experts = _within_reach(choices.astype(jnp.int32), is_kept & is_valid, own_experts, plan.split)
    weights = jnp.where(choices < experts, weights * spoiler, 0)

    # The copies that devices make are float32 here, so their gradients are summed in that.
    tokens = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    tokens, weights, order = vma.vary_over(
        (tokens, weights, dispatch.order_of(choices, experts)), vma.varying_axes((x, choices, weights, matrices))
    )
    run = functools.partial(_through_the_experts, plan, x.dtype)
    out = (run if plan.saves_activations else jax.checkpoint(run))(tokens, weights, order, matrices)
    out = lax.psum(out, plan.split.summed)
    out = jnp.where(is_kept, out * spoiler, 0)
    return out.astype(plan.policy.output_dtype).reshape(x.shape)


def _within_reach(
    choices: Int[Array, "T k"], is_used: Bool[Array, "T k"], own_experts: int, split: Split
) -> tuple[Int[Array, "T k"], int]:
    """Numbers the experts that this device has or can send to, and counts them. Any other choice becomes that count.

    Along an axis that does not split the tokens, the other devices serve their own experts.
    """
    device, numbered = jnp.divmod(choices, own_experts)
    experts = own_experts
    for axis in reversed(split.experts):
        device, place = jnp.divmod(device, lax.axis_size(axis))
        if axis in split.exchanged:
            numbered += place * experts
            experts *= lax.axis_size(axis)
        else:
            is_used &= place == lax.axis_index(axis)
    return jnp.where(is_used, numbered, experts), experts


def _through_the_experts(
    plan: Plan,
    x_dtype: jnp.dtype,
    tokens: Float[Array, "T D"],
    weights: Float[Array, "T k"],
    order: dispatch.Order,
    matrices: Matrices,
) -> Float[Array, "T D"]:
    def experts(inputs: vjp.Inputs) -> jax.Array:
        if plan.is_fused:
            return vjp.experts(plan, inputs)
        return products.experts(plan, inputs.rows, inputs.matrices, inputs.sizes)

    dtype = row_dtype(plan.policy, x_dtype)
    rows = dispatch.dispatch(dtype, tokens, order)
    if not plan.split.exchanged:
        source = tokens.astype(dtype), dispatch.token_of_row(order)
        return dispatch.combine(experts(vjp.Inputs(rows, matrices, order.sizes, source)), weights, order)

    link = exchange.Link(plan.split.exchanged, plan.has_ragged_exchange)
    sent, received = buffer_rows(weights.size, len(matrices.gate.weights), plan.split)
    there, back, own_sizes = exchange.routes(order.sizes, link.axes)
    rows = exchange.exchange(link, (sent, received), rows, there, back)
    rows = experts(vjp.Inputs(rows, matrices, own_sizes))
    return dispatch.combine(exchange.exchange(link, (received, sent), rows, back, there), weights, order)
