"""The maths of one head's tile of scores, which the TPU kernels and XLA share.

Tiles are transposed from the FlashAttention paper's: they are [keys, queries]. A statistic of the queries is then one
row that fills a register's lanes, and sums over keys never cross lanes. The accumulators of the output and of dQ are
transposed to match.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from pallas_kernels.core.precision import FP32, round_to
from pallas_kernels.core.types import Shape
from pallas_kernels.numerics import elementary, mxu
from pallas_kernels.numerics.softmax import LOWEST
from pallas_kernels.ops.attention.plan import Gradients, Plan

LOG2_E = math.log2(math.e)


class Tile(NamedTuple):
    """Some queries, some keys, and their scores."""

    query: Float[Array, "q H"]
    key: Float[Array, "k H"]
    value: Float[Array, "k V"]
    scores: Float[Array, "k q"]  # −inf where masked. They lack `Plan.deferred_scale`.
    tanh: Float[Array, "k q"] | None  # The soft cap's, if there is one.


class Softmax(NamedTuple):
    """The state of the online softmax, after some of the keys."""

    m: Float[Array, "1 q"]  # The largest score so far.
    l: Float[Array, "1 q"]  # Σ exp(score − m)
    acc: Float[Array, "V q"]  # Σ exp(score − m) · value


class Statistics(NamedTuple):
    """What the backward pass needs to know of each query, as [B, N, T] or as a tile's [1, q]."""

    m: jax.Array  # The forward pass's last `Softmax.m`,
    log2_l: jax.Array  # and log₂ of its last `Softmax.l`.
    delta: jax.Array  # dO·O, which is the paper's D, less the cotangent of the log-sum-exp.

    def packed(self) -> Float[Array, "B N 3 T"]:
        """The rows of one array, which a kernel loads in one copy."""
        return jnp.stack(self, axis=2)

    @classmethod
    def unpack(cls, rows: Float[Array, "3 q"]) -> "Statistics":
        """A tile's statistics, from its part of `packed`."""
        return cls(m=rows[0:1], log2_l=rows[1:2], delta=rows[2:3])


class Tangents(NamedTuple):
    """The directions in which a tile's operands move."""

    query: Float[Array, "q H"]
    key: Float[Array, "k H"]
    value: Float[Array, "k V"]
    bias: Float[Array, "k q"] | None


class TangentSums(NamedTuple):
    """Sums over keys, from which the outputs' tangents follow. p are the probabilities, and ds the scores' tangent."""

    acc: jax.Array  # Σ p·(ds·V + dV)
    d_log_l: jax.Array  # Σ p·ds


def score_tile(
    plan: Plan,
    query: Float[Array, "q H"],
    key: Float[Array, "k H"],
    value: Float[Array, "k V"],
    bias: Float[Array, "k q"] | None,
    mask: Bool[Array, "k q"] | None,
) -> Tile:
    """K·Qᵀ scaled, capped, biased and masked, in that order."""
    return Tile(query, key, value, *scores_of(plan, _dot(plan, key, query, mxu.NT), bias, mask))


def scores_of(
    plan: Plan, scores: jax.Array, bias: jax.Array | None, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """`Tile.scores` and `Tile.tanh`, from the products of keys and queries."""
    tanh = None
    if plan.soft_cap is not None:
        scores, tanh = elementary.soft_cap(scores, plan.soft_cap, plan.backend.ulps, plan.scale)
    elif plan.deferred_scale != plan.scale:
        scores *= plan.scale
    if bias is not None:
        scores += bias
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf)
    return scores, tanh


def initial_m_and_l(plan: Plan, sinks: jax.Array | None, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """`Softmax.m` and `Softmax.l` before any key. A sink counts as a first key whose value is 0.

    m is never −inf, so that a masked score minus m is −inf and not NaN.
    """
    if sinks is None:
        return jnp.full(shape, LOWEST, jnp.float32), jnp.zeros(shape, jnp.float32)
    m = jnp.maximum(sinks * (1 / plan.deferred_scale), LOWEST)
    l = jnp.where(sinks == -jnp.inf, jnp.float32(0), jnp.float32(1))
    return m, l


def update_softmax(plan: Plan, state: Softmax, tile: Tile) -> Softmax:
    """One step of the online softmax."""
    m_next, l_next, alpha, p = exponentials(plan, state, tile.scores, axis=0)
    return Softmax(m_next, l_next, alpha * state.acc + _dot(plan, tile.value.T, p))


def exponentials(
    plan: Plan, state: Softmax, scores: jax.Array, axis: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The next m and l, the factor alpha for the earlier sums, and p. The keys lie along `axis`."""
    m_prev, l_prev, _ = state
    to_log2 = plan.deferred_scale * LOG2_E
    m_next = jnp.maximum(m_prev, scores.max(axis, keepdims=True))
    alpha = jnp.exp2((m_prev - m_next) * to_log2)  # Earlier terms were taken against the old maximum.
    if plan.is_invariant:  # A tile that a query does not see must change nothing, however inexact exp2 is.
        alpha = jnp.where(m_next == m_prev, 1, alpha)
    p = jnp.exp2((scores - m_next) * to_log2)
    return m_next, alpha * l_prev + p.sum(axis, keepdims=True), alpha, p


def normalized(l: jax.Array, acc: jax.Array) -> jax.Array:
    """acc / l, after the last key. A query that saw no key gives 0."""
    return acc * elementary.reciprocal(jnp.where(l == 0, 1, l))


def output(l: Float[Array, "1 q"], acc: Float[Array, "V q"]) -> Float[Array, "q V"]:
    """A tile's output, transposed back."""
    return normalized(l, acc).T


def score_gradient(
    plan: Plan, tile: Tile, statistics: Statistics, d_out: Float[Array, "q V"]
) -> tuple[Float[Array, "k q"], Float[Array, "k q"]]:
    """The probabilities p, and the gradient ds of the softmax's input, which is also the bias's."""
    p = _probabilities(plan, tile, statistics.m, statistics.log2_l)
    dp = _dot(plan, tile.value, d_out, mxu.NT)
    ds = p * (dp - statistics.delta)
    return p, ds


def gradients(
    plan: Plan, tile: Tile, p: Float[Array, "k q"], ds: Float[Array, "k q"], d_out: Float[Array, "q V"]
) -> Gradients[jax.Array]:
    """The tile's share of dQᵀ [H, q], dK [k, H] and dV [k, V]. The first two lack `Plan.scale` until summed."""
    ds = _times_cap_slope(tile, ds)
    if plan.policy.dot == "bf16":
        ds = ds.astype(jnp.bfloat16)  # Cast once for both products.
    return Gradients(dq=_dot(plan, tile.key.T, ds), dk=_dot(plan, ds, tile.query), dv=_dot(plan, p, d_out))


def tangent_sums(
    plan: Plan, tile: Tile, m: Float[Array, "1 q"], log2_l: Float[Array, "1 q"], tangents: Tangents
) -> TangentSums:
    """The tile's share of the sums, as [V, q] and [1, q]. `m` and `log2_l` are as in `Statistics`."""
    ds = (_dot(plan, tangents.key, tile.query, mxu.NT) + _dot(plan, tile.key, tangents.query, mxu.NT)) * plan.scale
    ds = _times_cap_slope(tile, ds)
    if tangents.bias is not None:
        ds += tangents.bias
    p = _probabilities(plan, tile, m, log2_l)
    p_ds = jnp.where(p == 0, 0, p * ds)
    acc = _dot(plan, tile.value.T, p_ds) + _dot(plan, tangents.value.T, p)
    return TangentSums(acc, d_log_l=p_ds.sum(axis=0, keepdims=True))


def _probabilities(plan: Plan, tile: Tile, m: Float[Array, "1 q"], log2_l: Float[Array, "1 q"]) -> Float[Array, "k q"]:
    """exp(score − m) / l."""
    return jnp.exp2((tile.scores - m) * (plan.deferred_scale * LOG2_E) - log2_l)


def _times_cap_slope(tile: Tile, ds: Float[Array, "k q"]) -> Float[Array, "k q"]:
    return ds if tile.tanh is None else ds * (1 - tile.tanh * tile.tanh)


def _dot(plan: Plan, a: jax.Array, b: jax.Array, dimensions: lax.DotDimensionNumbers = mxu.NN) -> jax.Array:
    if plan.float32_dots:
        a = round_to(a.astype(jnp.float32), jnp.bfloat16)
        b = round_to(b.astype(jnp.float32), jnp.bfloat16)
        return mxu.dot(a, b, FP32, dimensions)
    return mxu.dot(a, b, plan.policy, dimensions)
