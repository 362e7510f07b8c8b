"""The backward pass, for packed tokens: one more walk over the logits, or none if the forward pass did its work."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.numerics import divergence_gradient, softmax
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.numerics.softmax import LAST_AXIS
from pallas_kernels.ops.fused_loss import forward, projection, selection
from pallas_kernels.ops.fused_loss.forward import Found, Given
from pallas_kernels.ops.fused_loss.plan import Head, Plan, Summary
from pallas_kernels.ops.fused_loss.walk import Batch, Job, Start, Tile, Visited


class Weights(NamedTuple):
    """What each token's gradient is made from. A term that has no cotangent is None."""

    selections: Sequence[selection.Weights | None]
    divergence: divergence_gradient.Row | None

    @classmethod
    def of(cls, plan: Plan, given: Given, found: Found, cotangent: Summary) -> "Weights":
        each = zip(given.selections, found.selections, cotangent.selections, strict=True)
        selections = [None if x is None else selection.Weights.of(own, seen.others.top, x) for own, seen, x in each]
        if found.divergence is None or cotangent.divergence is None:
            return cls(selections, None)
        return cls(
            selections, divergence_gradient.Row.of(found.divergence, given.scale, cotangent.divergence, plan.beta)
        )


class Wanted(NamedTuple):
    """Which gradients of a tile to make."""

    logits: Sequence[bool]  # For each head.
    scales: Sequence[bool]  # For each selection, and last for the divergence.
    is_rounded: bool = False  # Whether they are only used in bfloat16.


class TileGradients(NamedTuple):
    logits: list[jax.Array | None]  # After any soft cap.
    scale_totals: list[jax.Array | None]  # In the order of `Wanted.scales`. `softmax.scale_gradient` takes them.


def tile_gradients(plan: Plan, tile: Tile, weights: Weights, wanted: Wanted) -> TileGradients:
    """Each is None if it is not wanted, and zeros if it is wanted but has no term."""
    terms: list[list[jax.Array]] = [[] for _ in plan.heads]
    totals: list[jax.Array | None] = [None] * len(wanted.scales)
    for i, own in enumerate(weights.selections):
        if own is not None and (wanted.logits[0] or wanted.scales[i]):
            dz, totals[i] = selection.gradient(plan, tile, own, wanted.scales[i])
            terms[0].append(dz)
    if weights.divergence is not None:
        q_logits, p_logits = plan.q_and_p(*tile.logits)
        sides = divergence_gradient.Gradients(weights.divergence, q_logits, p_logits, plan.method, wanted.is_rounded)
        for of_head, side, is_wanted in zip(terms, plan.q_and_p(sides.q, sides.p), wanted.logits, strict=True):
            if is_wanted:
                of_head.append(side())
        if wanted.scales[-1]:
            totals[-1] = LAST_AXIS.sum(sides.scale_terms())

    def total(terms: list[jax.Array]) -> jax.Array:
        return sum(terms[1:], start=terms[0]) if terms else jnp.zeros_like(tile.logits[0])

    return TileGradients([total(x) if on else None for x, on in zip(terms, wanted.logits, strict=True)], totals)


class Gradients(NamedTuple):
    heads: tuple[Head, ...]  # The hidden states' is float32.
    scale_totals: list[jax.Array | None]  # Columns, as in `TileGradients`.


def by_walking(
    plan: Plan, batch: Batch, found: Found, weights: Weights, dtypes: tuple[Head, ...], scales: Sequence[bool]
) -> Gradients:
    """The gradients that are given `dtypes`, and those of the `scales` that are wanted."""
    scales = [on and x is not None for on, x in zip(scales, [*weights.selections, weights.divergence], strict=True)]
    is_rounded = plan.policy.dot == "bf16" and not any(scales) and all(x.bias is None for x in dtypes)
    wanted = Wanted([any(x is not None for x in head) for head in dtypes], scales, is_rounded)

    def visit(tile: Tile, weights: Weights, scale_totals: list[jax.Array | None]) -> Visited:
        own = tile_gradients(plan, tile, weights, wanted)
        each = zip(plan.heads, tile.logits, own.logits, strict=True)
        dz = [None if x is None else projection.through_cap(options, z, x) for options, z, x in each]
        return Visited(state=jax.tree.map(jnp.add, scale_totals, own.scale_totals), dz=dz)

    start = [Start(0) if on else None for on in scales]
    job = Job("fused_loss_backward", visit, weights, start, dtypes, found.saved, is_backward=True)
    walked = forward.walk(plan, job, batch)
    heads = tuple(x if x.hidden is None else x._replace(hidden=x.hidden.sum(0)) for x in walked.gradients)
    return Gradients(heads, jax.tree.map(lambda x: x.sum(0), walked.states))


def from_weight_sums(plan: Plan, head: Head, found: Found, weights: selection.Weights) -> jax.Array:
    """The hidden states' gradient with no product: the other classes' columns of the kernel, and the label's."""
    assert found.weight_sums is not None
    (options,) = plan.heads
    rows = len(weights.top)
    top, sums = (x[:, :rows] for x in found.weight_sums)
    of_others = (weights.mass * softmax.exp(top - weights.top, weights.scale) * sums).sum(0)

    labels = weights.indices[:, 0]
    own = jnp.take(head.kernel, labels, axis=options.class_dimension, mode="clip").astype(jnp.float32)
    slope = projection.through_cap(options, found.selections[0].logits, weights.listed)
    return of_others + masked_product(jnp.where(weights.indices < 0, 0, slope), own if options.tied else own.T)
