"""The divergences as their plain float32 formulas. Gradients come from autodiff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import xlogy

from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.common import references
from pallas_kernels.ops.common.reductions import reduce_rows


def _on_rows(
    formula: Callable[..., jax.Array], a: Any, b: Any, where: Any, policy: PrecisionPolicy | None
) -> jax.Array:
    """Applies `formula` to matrices. Masked rows are blanked first, so that what they hold reaches no gradient."""
    pair = [references.operand(x, policy) for x in (a, b)]
    pair = pair if where is None else [jnp.where(where[..., None], x, 0) for x in pair]
    out = references.by_rows(formula, tuple(x.reshape(-1, a.shape[-1]) for x in pair), a.shape[-1])
    return out.reshape(*a.shape[:-1], *out.shape[1:])


def _kl_terms(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    mass = jnp.exp(log_p) != 0
    log_p, log_q = jnp.where(mass, log_p, 0), jnp.where(mass, log_q, 0)
    return jnp.exp(log_p) * (log_p - log_q)


def kl_div(
    log_predictions: Any,
    targets: Any,
    *,
    log_target: bool = False,
    where: Any = None,
    reduction: Any = "rows",
    policy: PrecisionPolicy | None = None,
) -> jax.Array:
    def formula(log_q: jax.Array, p: jax.Array) -> jax.Array:
        if log_target:
            terms = _kl_terms(p, log_q)
        else:
            log_q, p = jnp.where(p != 0, log_q, 0), jnp.where(p != 0, p, 1)
            terms = xlogy(p, p) - p * log_q
        return terms if reduction == "none" else terms.sum(-1)

    losses = _on_rows(formula, log_predictions, targets, where, policy)
    if reduction == "none":
        return losses
    if reduction in ("mean", "batchmean"):
        return losses.sum() / max(targets.size if reduction == "mean" else len(targets), 1)
    return reduce_rows(losses, where, reduction)


def log_softmax(logits: jax.Array, temperature: Any) -> jax.Array:
    masked = logits == -jnp.inf
    scale = references.reciprocal(references.wide(temperature))
    # A masked class's slope in the temperature would be 0·inf.
    scaled = jnp.where(masked, logits * lax.stop_gradient(scale), jnp.where(masked, 0, logits) * scale)
    return references.log_softmax(scaled)


def _kl(p_logits: jax.Array, q_logits: jax.Array, temperature: Any) -> jax.Array:
    """An infinite KL gives p and the temperature no gradient."""
    mass = jnp.exp(log_softmax(p_logits, temperature)) != 0
    infinite = jnp.any(mass & (q_logits == -jnp.inf), -1, keepdims=True)
    p_logits, temperature = (jnp.where(infinite, lax.stop_gradient(x), x) for x in (p_logits, temperature))
    return _kl_terms(log_softmax(p_logits, temperature), log_softmax(q_logits, temperature)).sum(-1)


def divergence(student: jax.Array, teacher: jax.Array, beta: float, temperature: Any) -> jax.Array:
    """The loss of each row of logits."""
    if beta in (0, 1):
        return _kl(student, teacher, temperature) if beta else _kl(teacher, student, temperature)
    log_q, log_p = (jnp.maximum(log_softmax(x, temperature), -1e4) for x in (student, teacher))
    larger = references.exact(jnp.maximum(log_p, log_q))
    log_m = larger + references.log(beta * jnp.exp(log_p - larger) + (1 - beta) * jnp.exp(log_q - larger))
    # The log-ratios' gradients cancel, as β·dp + (1−β)·dq = dm. Their errors would not, and would blunt the check.
    p_ratio, q_ratio = lax.stop_gradient((log_p - log_m, log_q - log_m))
    return (beta * jnp.exp(log_p) * p_ratio + (1 - beta) * jnp.exp(log_q) * q_ratio).sum(-1)


def jsd(
    student_logits: Any,
    teacher_logits: Any,
    *,
    beta: float = 0.5,
    temperature: Any = 1.0,
    where: Any = None,
    reduction: Any = "rows",
    policy: PrecisionPolicy | None = None,
) -> jax.Array:
    losses = _on_rows(lambda s, t: divergence(s, t, beta, temperature), student_logits, teacher_logits, where, policy)
    return reduce_rows(losses, where, reduction)


def kl_div_with_logits(
    student_logits: Any, teacher_logits: Any, *, reverse: bool = False, **keywords: Any
) -> jax.Array:
    return jsd(student_logits, teacher_logits, beta=float(reverse), **keywords)
