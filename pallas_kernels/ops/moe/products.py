"""The experts as three grouped products, with XLA between them. This serves any implementation, size and activation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.ops.grouped import api as grouped
from pallas_kernels.ops.moe.plan import Matrices, Plan


def experts(plan: Plan, rows: Float[Array, "M D"], matrices: Matrices, sizes: Int[Array, " E"]) -> Float[Array, "M D"]:
    """Each row's output from its expert."""
    gate = grouped.apply(plan.products.gate, matrices.gate._replace(x=rows), sizes, 0)
    up = grouped.apply(plan.products.up, matrices.up._replace(x=rows), sizes, 0)
    return grouped.apply(plan.products.down, matrices.down._replace(x=hidden(plan, gate, up)), sizes, 0)


def hidden(plan: Plan, gate: jax.Array, up: jax.Array) -> jax.Array:
    """The activation, in float32, of the outputs of gate and up."""
    return plan.activation(gate.astype(jnp.float32), up.astype(jnp.float32)).astype(plan.inner_dtype)


def hidden_gradients(plan: Plan, gate: jax.Array, up: jax.Array, d_hidden: jax.Array) -> dict[str, jax.Array]:
    """What the gradients of the three matrices and of the rows are products of, in float32."""
    value, pull_back = jax.vjp(plan.activation, gate.astype(jnp.float32), up.astype(jnp.float32))
    d_gate, d_up = pull_back(d_hidden.astype(value.dtype))
    return {"hidden": value, "d_gate": d_gate, "d_up": d_up}
