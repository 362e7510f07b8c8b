"""KL from log-probabilities and targets, as PyTorch defines it: Σ p·(log p − log q), normalising nothing."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.core.chips import Ulps
from pallas_kernels.numerics import elementary
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.ops.divergence.sweep import Out, Program, one_pass

_COST = (12, 1)


def forward(log_target: bool, ulps: Ulps, per_class: bool) -> Program:
    """Takes (log q, targets). Returns the terms if `per_class`, else their sum."""

    def terms(_: None, log_q: jax.Array, target: jax.Array) -> Out:
        p, log_p = (jnp.exp(target), target) if log_target else (target, elementary.log(target, ulps))
        term = masked_product(p, log_p - log_q)
        return Out(arrays=(term,)) if per_class else Out(term)

    return one_pass("kl_div_forward", terms, (jnp.float32,) if per_class else (), _COST)


def backward(log_target: bool, ulps: Ulps, log_q_dtype: DTypeLike | None, target_dtype: DTypeLike | None) -> Program:
    """Stores the gradient of each argument that is given a dtype.

    It takes the targets, then log q if the targets' gradient is wanted, then the cotangent unless that is the row.
    """

    def gradients(row: jax.Array | None, target: jax.Array, *rest: jax.Array) -> Out:
        cotangent = rest[-1] if row is None else row
        p = jnp.exp(target) if log_target else target
        slopes = [] if log_q_dtype is None else [-p]
        if target_dtype is not None:
            ratio = (target if log_target else elementary.log(target, ulps)) - rest[0] + 1
            slopes.append(jnp.where(p == 0, 0, p * ratio if log_target else ratio))
        return Out(arrays=tuple(masked_product(cotangent, slope) for slope in slopes))

    dtypes = tuple(dtype for dtype in (log_q_dtype, target_dtype) if dtype is not None)
    return one_pass("kl_div_backward", gradients, dtypes, _COST)
