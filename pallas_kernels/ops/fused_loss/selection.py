"""What one tile adds to a `Selection`, and its gradient. Plain cross-entropy needs no other maths.

The listed classes are left out of the softmax's sum. So 1 − p of a confident label, and the mass outside a top k, are
sums of small terms and never the difference of two large ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.numerics import softmax
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.numerics.softmax import LAST_AXIS, Scale, Softmax, scaled
from pallas_kernels.ops.fused_loss import lists
from pallas_kernels.ops.fused_loss.lists import Ranking
from pallas_kernels.ops.fused_loss.plan import Plan, Selected
from pallas_kernels.ops.fused_loss.walk import Start, Tile
from pallas_kernels.pallas import tiling

Column = Float[Array, "tokens 1"]
Picked = Float[Array, "tokens k"] | Ranking  # The state: the listed classes' logits so far.


class Given(NamedTuple):
    indices: Int[Array, "tokens k"] | None
    scale: Scale | None


class Part(NamedTuple):
    """Of one tile."""

    others: Softmax
    total: Column | None


class Visit(NamedTuple):
    part: Part
    picked: Picked
    terms: Float[Array, "tokens width"]  # Those of the softmax's sum.


def start(plan: Plan, given: Given) -> Start | Ranking:
    if given.indices is not None:
        return Start(0, given.indices.shape[1])
    length = tiling.round_up(plan.top_k, plan.kernels.lists.multiple)
    return Ranking(Start(-jnp.inf, length), Start(-1, length, "int32"))  # type: ignore[arg-type]


def visit(plan: Plan, tile: Tile, given: Given, picked: Picked) -> Visit:
    z = others = tile.logits[0]
    if isinstance(picked, Ranking):
        picked = plan.kernels.lists.rank(picked, z, tile.first, plan.top_k)
    else:
        assert given.indices is not None
        values, others = plan.kernels.lists.take(z, tile.columns(given.indices))
        picked += values
    of_others, terms = softmax.of_tile(others, given.scale, plan.with_moment)
    total = LAST_AXIS.sum(jnp.where(z == -jnp.inf, 0, z)) if plan.with_total else None
    return Visit(Part(of_others, total), picked, terms)


class Weights(NamedTuple):
    """With d = z − top, a logit's gradient is exp(d/T)·(`mass` + `moment`·d) + `total`, or else what is `listed`."""

    indices: Int[Array, "tokens k"]
    scale: Scale | None
    top: Column
    listed: Float[Array, "tokens k"]
    mass: Column
    moment: Column | None
    total: Column | None

    @classmethod
    def of(cls, given: Given, top: Column, cotangent: Selected) -> "Weights":
        assert given.indices is not None
        _, of_sum, of_moment = cotangent.others
        mass = scaled(of_sum if of_moment is None else of_sum + of_moment, given.scale)
        moment = None if of_moment is None else scaled(scaled(of_moment, given.scale), given.scale)
        return cls(given.indices, given.scale, top, cotangent.logits, mass, moment, cotangent.total)


class Gradient(NamedTuple):
    logits: Float[Array, "tokens width"]
    scale_total: Column | None  # What `softmax.scale_gradient` takes.


def gradient(plan: Plan, tile: Tile, weights: Weights, with_scale: bool) -> Gradient:
    z = tile.logits[0]
    shifted = z - weights.top
    terms = softmax.exp(shifted, weights.scale)
    if weights.moment is None:
        of_softmax = terms * weights.mass
    else:
        of_softmax = masked_product(terms, weights.mass + weights.moment * shifted)

    is_listed, listed = lists.place(plan.kernels.lists, weights.listed, tile.columns(weights.indices), z.shape[1])
    if plan.top_k:  # Its classes were in the sum as well.
        listed = listed + of_softmax
    dz = jnp.where(is_listed, listed, of_softmax)
    if weights.total is not None:
        dz += jnp.where(z == -jnp.inf, 0, weights.total)

    if not with_scale:
        return Gradient(dz, None)
    in_sum = of_softmax if plan.top_k else jnp.where(is_listed, 0, of_softmax)
    return Gradient(dz, LAST_AXIS.sum(masked_product(in_sum, shifted)))
