"""`pk.moe` as a plain float32 formula."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.common import references
from pallas_kernels.ops.grouped.reference import grouped_dense


def moe(
    x: Float[Array, "... D"],
    choices: Int[Array, "... k"],
    weights: Float[Array, "... k"],
    gate: Float[Array, "E D F"],
    up: Float[Array, "E D F"],
    down: Float[Array, "E F D"],
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    gated_activation: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    gate_bias: Float[Array, "E F"] | None = None,
    up_bias: Float[Array, "E F"] | None = None,
    down_bias: Float[Array, "E D"] | None = None,
    where: Bool[Array, "..."] | None = None,
    save_activations: bool = True,
    policy: PrecisionPolicy | None = None,
) -> Float[Array, "... D"]:
    """A copy of each token for each choice, sorted by expert, goes through three grouped products."""
    x, weights = references.wide(x), references.wide(weights)
    choices = jnp.asarray(choices, jnp.int32)
    if where is not None:
        is_kept = jnp.asarray(where)[..., None]
        x, weights, choices = (
            jnp.where(is_kept, x, 0),
            jnp.where(is_kept, weights, 0),
            jnp.where(is_kept, choices, len(gate)),
        )
    by_expert = jnp.argsort(choices.ravel())
    sizes = jnp.sum(choices.ravel()[:, None] == jnp.arange(len(gate)), axis=0)
    rows = x.reshape(-1, x.shape[-1])[by_expert // choices.shape[-1]]

    gate_out = grouped_dense(rows, gate, sizes, bias=gate_bias, policy=policy)
    up_out = grouped_dense(rows, up, sizes, bias=up_bias, policy=policy)
    hidden = gated_activation(gate_out, up_out) if gated_activation else activation(gate_out) * up_out
    outputs = grouped_dense(hidden, down, sizes, bias=down_bias, policy=policy)

    of_each_choice = outputs[jnp.argsort(by_expert)].reshape(*choices.shape, x.shape[-1])
    return (weights[..., None] * of_each_choice).sum(-2)
