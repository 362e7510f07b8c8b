"""From a loss per row to what the caller asked for."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp

Reduction = Literal["rows", "sum", "row_mean"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)


def reduce_rows(losses: jax.Array, where: jax.Array | None, reduction: Reduction) -> jax.Array:
    """Masks and reduces. A masked row's cotangent is exactly 0, which backward kernels take as "skip it"."""
    if where is not None:
        losses = jnp.where(where, losses, 0)
    if reduction == "rows":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = losses.size if where is None else where.sum(dtype=jnp.int32)
    return losses.sum() / jnp.maximum(count, 1).astype(jnp.float32)
