"""The passes that take a divergence between softmaxes, and its gradients. `classes.py` has the notation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import elementary
from pallas_kernels.chips import Chip
from pallas_kernels.divergence.classes import LOWEST, Classes, CloseClasses, exact_difference, shifted
from pallas_kernels.divergence.sweep import MAX, Out, Program, Row, Sweep, anywhere

# The plain sums are off by about as much as exp is, 1.4e-5 on the worst TPU, however small the divergence.
# So that this stays under 1e-4 of it, rows with a smaller KL than this are summed again with care.
NEAR = 0.25

# What the forward pass keeps of each row.
SAVED = ("q_max", "p_max", "q_log_sum", "p_log_sum", "offset", "near", "p_kl", "q_kl")


def loss(row: Row, beta: float) -> jax.Array:
    return beta * row["p_kl"] + (1 - beta) * row["q_kl"] if beta else row["p_kl"]


def _plain(sweep: Sweep, row: Row, beta: float, chip: Chip) -> Row:
    """Normalises both rows and sums the plain formula: two passes for KL, three for JSD."""
    q_max, p_max = sweep(lambda _, q, p: Out((q, p)), {}, 2, MAX).totals
    row = {**row, "q_max": jnp.maximum(q_max, LOWEST), "p_max": p_max}

    def exponentials(row: Row, q_logits: jax.Array, p_logits: jax.Array) -> Out:
        log_q, log_p = shifted(q_logits, row, "q"), shifted(p_logits, row, "p")
        q, p = jnp.exp(log_q), jnp.exp(log_p)
        return Out((q, p) if beta else (q, p, jnp.where(p > 0, p * (log_p - log_q), 0)))

    def kls(row: Row, *logits: jax.Array) -> Out:
        c = Classes(row, logits[0], logits[1], beta, chip)
        return Out((c.p * c.p_ratio, c.q * c.q_ratio))

    q_sum, p_sum, *cross = sweep(exponentials, row, 2 if beta else 3).totals
    # A q with every class masked has no mass: its log-probabilities stay −inf.
    row |= {
        "q_log_sum": elementary.log(jnp.maximum(q_sum, 1), chip),
        "p_log_sum": elementary.log(p_sum, chip),
    }
    if beta:
        p_kl, q_kl = sweep(kls, row, 2).totals
    else:
        p_kl = cross[0] * elementary.reciprocal(p_sum) - (row["p_log_sum"] - row["q_log_sum"])
        q_kl = jnp.zeros_like(p_kl)
    return row | {"p_kl": p_kl, "q_kl": q_kl}


def _careful(sweep: Sweep, row: Row, beta: float, chip: Chip) -> Row:
    """Sums the near rows again, in one pass. The other rows keep their values."""

    def terms(row: Row, *logits: jax.Array) -> Out:
        c = CloseClasses(row, logits[0], logits[1], beta, chip)
        return Out((c.gap, c.p_term, c.q_term) if beta else (c.gap, c.p_term))

    used = {name: value for name, value in row.items() if not name.endswith("_kl")}
    gap, *sums = sweep(terms, used, 3 if beta else 2).totals
    # p and q have equal mass, so Σ(m − p) shows how far rounding has moved every u. An error of ε in all the
    # log-ratios has added ε²/2 to a KL.
    drift = -gap / (1 - beta)
    better = {"offset": row["offset"] + drift}
    for name, total, share in zip(("p_kl", "q_kl"), sums, (1 - beta, beta), strict=False):
        better[name] = jnp.maximum(total - share**2 / 2 * drift * drift, 0)
    return row | {name: jnp.where(row["near"] > 0, value, row[name]) for name, value in better.items()}


def forward(beta: float, chip: Chip) -> Program:
    """Returns the `SAVED` columns. The row may hold `scale`, which is 1/T."""

    def run(sweep: Sweep, row: Row) -> Out:
        row = _plain(sweep, row, beta, chip)
        shift, low = exact_difference(row["p_max"], row["q_max"])
        offset = low * row.get("scale", 1) + (row["p_log_sum"] - row["q_log_sum"])
        near = loss(row, beta) < NEAR * (beta * (1 - beta) or 1)
        row |= {"shift": shift, "offset": offset, "near": near.astype(jnp.float32)}
        row = lax.cond(anywhere(row["near"]), lambda: _careful(sweep, row, beta, chip), lambda: row)
        return Out(tuple(row[name] for name in SAVED))

    name, cost = ("jsd_forward", (30, 6)) if beta else ("kl_logits_forward", (13, 2))
    return Program(name, run, len(SAVED), one_pass=False, cost=cost)


def backward_row(row: Row, cotangent: jax.Array, beta: float) -> Row:
    """Adds each gradient's factor to the saved columns.

    An infinite KL stays infinite when p or T moves, so it gives them no gradient. q gets the usual q − p.
    """
    weight = jnp.where(cotangent == 0, 0, cotangent * row.get("scale", 1))
    finite = jnp.where(jnp.isinf(row["p_kl"]), 0, weight)
    shift = row["p_max"] - row["q_max"]
    return row | {"shift": shift, "q_weight": (1 - beta) * weight, "p_weight": (beta or 1) * finite}


def backward(beta: float, chip: Chip, q_dtype: Any, p_dtype: Any, scale: bool) -> Program:
    """Stores the gradient of each side that is given a dtype, and sums that of log(1/T) if `scale`."""
    sides = {side: dtype for side, dtype in (("q", q_dtype), ("p", p_dtype)) if dtype is not None}

    def gradients(kind: type[Classes], row: Row, q_logits: jax.Array, p_logits: jax.Array) -> Out:
        c = kind(row, q_logits, p_logits, beta, chip)
        weights = ((row[f"{side}_weight"], getattr(c, f"{side}_gradient")) for side in sides)
        arrays = tuple(jnp.where(weight == 0, 0, weight * gradient) for weight, gradient in weights)
        return Out((c.scale_gradient(),) if scale else (), arrays)

    def run(sweep: Sweep, row: Row) -> Out:
        return lax.cond(
            anywhere(row["near"]),
            lambda: sweep(functools.partial(gradients, CloseClasses), row, int(scale)),
            lambda: sweep(functools.partial(gradients, Classes), row, int(scale)),
        )

    name, cost = ("jsd_backward", (20, 3)) if beta else ("kl_logits_backward", (10, 2))
    return Program(name, run, int(scale), tuple(sides.values()), cost=cost)
